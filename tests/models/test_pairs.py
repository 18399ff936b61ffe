"""A corpus of prompt-response pairs trains the forward, backward and language models on both turns."""

import itertools
import math

import ndg_rl
from ndg_rl.models.config import ModelConfig, PretrainSettings
from ndg_rl.rewards.batches import iterate_turn_batches

TOPICS = ("tea", "cats", "maps", "rain")


def test_backward_and_language_models_train_on_openers(tmp_path):
    pairs = [f'["Do you like {topic}?", "I love {topic}."]\n' for topic in TOPICS]
    (tmp_path / "train.jsonl").write_text("".join(pairs * 50))
    (tmp_path / "valid.jsonl").write_text("".join(pairs))
    config = ModelConfig(vocab_size=400, embedding_size=16, hidden_size=24, max_tokens=12)
    settings = PretrainSettings(steps=150, batch_tokens=400, learning_rate=0.03, dropout=0)
    ndg_rl.pretrain(tmp_path, tmp_path / "model", config, settings, precision="fp32")
    prompt_topics, reply_topics = zip(*itertools.product(TOPICS, TOPICS), strict=True)
    (turns,) = iterate_turn_batches(
        ndg_rl.load_model(tmp_path / "model", precision="fp32"),
        [[f"Do you like {topic}?"] for topic in prompt_topics],
        [f"I love {topic}." for topic in reply_topics],
    )
    backward_log_probs = turns.backward.sum(1).reshape(4, 4)
    # A response determines its prompt. Unconditionally, a prompt is one of 8 utterances.
    assert backward_log_probs.argmax(0).tolist() == [0, 1, 2, 3]
    assert backward_log_probs.diagonal().min() > math.log(1 / 2)
    assert turns.message_language_model.sum(1).min() > math.log(1 / 32)
