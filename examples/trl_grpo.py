"""TRL's GRPOTrainer on multi-turn dialogues with the env's partner. Requires the trl extra and a download.

python examples/trl_grpo.py [STEPS] [MODEL]
"""

import sys

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import GenerationConfig
from trl import GRPOConfig, GRPOTrainer

from ndg_rl.envs import TextEnv

STEP_COUNT = int(sys.argv[1]) if sys.argv[1:] else 20
MODEL_NAME = sys.argv[2] if sys.argv[2:] else "HuggingFaceTB/SmolLM2-135M-Instruct"
OPENERS = ["I went hiking today.", "Seen any good films?", "My cat is sick.", "What music do you like?"]
MAX_REPLY_TOKENS = 24

env = TextEnv(reward="information_flow * lm_ease_of_answering", max_turns=5)


def run_episode(prompt: list[dict], trainer: GRPOTrainer) -> dict:
    """Run a dialogue from `prompt` and return it as one completion, with `env_mask` 0 on the partner's tokens."""
    tokenizer, model = trainer.processing_class, trainer.model

    def apply_template(messages: list[dict]) -> str:
        return tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)

    messages, _ = env.reset(options={"history": [prompt[-1]["content"]]})
    prompt_ids = tokenizer.encode(apply_template(messages), add_special_tokens=False)
    completion_ids, env_mask, episode_return = [], [], 0.0
    while True:
        input_ids = torch.tensor([prompt_ids + completion_ids], device=model.device)
        output_ids = model.generate(
            input_ids, max_new_tokens=MAX_REPLY_TOKENS, temperature=trainer.args.temperature
        )
        reply_ids = output_ids[0, input_ids.shape[1] :].tolist()
        completion_ids, env_mask = completion_ids + reply_ids, env_mask + [1] * len(reply_ids)
        messages, reward, terminated, truncated, _ = env.step(
            tokenizer.decode(reply_ids, skip_special_tokens=True)
        )
        episode_return += reward
        if terminated or truncated:
            return {
                "prompt_ids": prompt_ids,
                "completion_ids": completion_ids,
                "env_mask": env_mask,
                "returns": episode_return,
            }
        # Encode only the template text between two replies, so that sampled tokens are never retokenized.
        messages = [*prompt, {"role": "assistant", "content": "\0"}, messages[-1]]
        separator_ids = tokenizer.encode(
            apply_template(messages).partition("\0")[2], add_special_tokens=False
        )
        separator_ids = separator_ids[reply_ids[-1] == separator_ids[0] :]
        completion_ids, env_mask = completion_ids + separator_ids, env_mask + [0] * len(separator_ids)


def collect_rollouts(prompts: list[list[dict]], trainer: GRPOTrainer) -> dict:
    episodes = [run_episode(prompt, trainer) for prompt in prompts]
    return {"logprobs": None} | {name: [episode[name] for episode in episodes] for name in episodes[0]}


def get_episode_returns(returns: list[float], **_: object) -> list[float]:
    return returns


trainer = GRPOTrainer(
    MODEL_NAME,
    # For single turns, no rollout function is needed: reward_funcs=ndg_rl.trl_reward("lm_default").
    reward_funcs=get_episode_returns,
    rollout_func=collect_rollouts,
    train_dataset=Dataset.from_list([{"prompt": [{"role": "user", "content": text}]} for text in OPENERS]),
    peft_config=LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"),
    args=GRPOConfig(
        "runs/trl",
        max_steps=STEP_COUNT,
        per_device_train_batch_size=4,
        num_generations=4,
        learning_rate=3e-4,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        use_cpu=not torch.cuda.is_available(),
        bf16=False,
        disable_dropout=True,
        activation_checkpointing=False,
    ),
)
# TRL computes log-probabilities of the unmodified distribution, so disable the checkpoint's top-p and penalties.
network = trainer.model.get_base_model()
network.generation_config = GenerationConfig(
    do_sample=True,
    top_k=0,
    eos_token_id=network.generation_config.eos_token_id,
    pad_token_id=trainer.processing_class.pad_token_id,
)
trainer.train()
