"""The speed benchmark for ParlAI. It runs in the peers' environment, with the interface of `protocol.py`.

Settings:
- No attention, with `attention_time` "pre", which makes the decoder one `nn.LSTM` call, not one per token.
- Full dynamic batching, which beat sorted batches of 32 to 128 pairs and unsorted ones of 64 in short runs on
  one thread. Its size, 16, gives about 430 target tokens per step.
- Adam at 0.005, which converged faster than 0.002 and 0.01 in those runs.
- Sampling is from the top 40 tokens, which favours ParlAI, because full sampling sorts the vocabulary.
- Beams have no length penalty. Reduced precision is only offered on a GPU.
- Self-chat runs one dialogue at a time, because ParlAI rejects larger batches. Its agents see two turns and pass token
  ids to each other, so their time excludes subword encoding.

How its model differs from ndg_rl's:
- One encoder LSTM rereads the two previous turns for each reply. There is no context LSTM.
- It has four more tokens, runs in fp32, keeps no running average of its weights, and learns no backward model
  and no language model. Its embeddings are tied, as in ndg_rl.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from parlai.core.agents import create_agent, create_agent_from_model_file
from parlai.core.worlds import create_task
from parlai.scripts import self_chat, train_model
from protocol import EMBEDDING_SIZE, END_TOKEN, HIDDEN_SIZE, ScoredReplies, TimeBudget, Workspace, main

CHECKPOINT_FILE = "parlai.model"
TRAINING_OPTIONS = {
    "model": "seq2seq",
    "numlayers": 1,
    "embeddingsize": EMBEDDING_SIZE,
    "hiddensize": HIDDEN_SIZE,
    "lookuptable": "all",
    "attention": "none",
    "attention_time": "pre",
    "dropout": 0.1,
    "optimizer": "adam",
    "learningrate": 0.005,
    "lr_scheduler": "none",
    "gradient_clip": 1.0,
    "batchsize": 16,
    "dynamic_batching": "full",
    "datatype": "train:stream",
    "dict_tokenizer": "space",
    "skip_generation": True,
    "no_cuda": True,
}
SAMPLING_OPTIONS = {"inference": "topk", "topk": 40, "beam_size": 1}
DECODING_BATCH_SIZE = 256
SCORING_BATCH_SIZE = 128
SELF_CHAT_MAX_TURNS = 16


def run_training(workspace: Workspace, budget: TimeBudget) -> tuple[float, int]:
    """Step the world of `parlai train_model` until `budget` is exhausted, without logging or validation."""
    # ParlAI would resume from an earlier model.
    for stale_path in workspace.directory.glob(f"{CHECKPOINT_FILE}*"):
        stale_path.unlink()
    torch.manual_seed(1)
    options = train_model.setup_args().parse_kwargs(
        **TRAINING_OPTIONS,
        task="fromfile",
        fromfile_datapath=workspace.get_path("parlai"),
        fromfile_datatype_extension=True,
        datapath=str(workspace.directory),
        model_file=workspace.get_path(CHECKPOINT_FILE),
        dict_file=workspace.get_path("vocab.txt"),
        text_truncate=2 * workspace.max_tokens,
        label_truncate=workspace.max_tokens,
    )
    loop = train_model.TrainLoop(options)

    def get_token_count() -> int:
        # The numerator of the mean label tokens per batch is their total.
        return int(loop.agent.global_metrics.report()["ltpb"]._numer)

    for _ in budget.limit_batches(itertools.count(), get_token_count):
        loop.world.parley()
    loop.agent.save()
    [validation_world] = train_model.load_eval_worlds(loop.agent, options, "valid")
    while not validation_world.epoch_done():
        validation_world.parley()
    loss = validation_world.report()["loss"]
    return loss._numer, int(loss._denom)


def get_generation_options(workspace: Workspace) -> dict[str, Any]:
    return {"datapath": str(workspace.directory), "skip_generation": False, "beam_length_penalty": 0.0}


class Decoder:
    def __init__(self, workspace: Workspace, method: str, beam_width: int, use_reranking: bool) -> None:
        search_options = (
            SAMPLING_OPTIONS if method == "sample" else {"inference": "beam", "beam_size": beam_width}
        )
        self._agent = create_agent_from_model_file(
            workspace.get_path(CHECKPOINT_FILE), get_generation_options(workspace) | search_options
        )
        self._batch_size = max(DECODING_BATCH_SIZE // beam_width, 1)
        self._agent_clones = [self._agent.clone() for _ in range(max(self._batch_size, SCORING_BATCH_SIZE))]
        self._nbest_size = beam_width if use_reranking else 1
        torch.manual_seed(1)

    def _run_agent(self, messages: list[dict[str, Any]], batch_size: int) -> list[Any]:
        """Return the agent's act for each of `messages`. As in ParlAI's batch worlds, one clone observes each row."""
        # Batching rows of similar length reduces padding.
        lengths = [message.get("eval_labels", [message["text"]])[0].count(" ") for message in messages]
        order = sorted(range(len(messages)), key=lengths.__getitem__)
        acts = {}
        for start in range(0, len(order), batch_size):
            rows, observations = order[start : start + batch_size], []
            for row, agent_clone in zip(rows, self._agent_clones, strict=False):
                observations.append(agent_clone.observe(messages[row] | {"episode_done": True}))
                agent_clone.self_observe(None)
            acts.update(zip(rows, self._agent.batch_act(observations), strict=True))
        return [acts[row] for row in range(len(messages))]

    def generate_replies(self, sources: list[str]) -> list[ScoredReplies]:
        self._agent.skip_generation = False
        acts = self._run_agent([{"text": source} for source in sources], self._batch_size)
        return [act["beam_texts"][: self._nbest_size] for act in acts]

    def score_pairs(self, sources: list[str], targets: list[str]) -> list[float]:
        self._agent.skip_generation = True
        pairs = zip(sources, targets, strict=True)
        acts = self._run_agent(
            [{"text": source, "eval_labels": [target]} for source, target in pairs], SCORING_BATCH_SIZE
        )
        return [-act["metrics"]["loss"]._numer for act in acts]


def run_self_chat(workspace: Workspace) -> Iterator[str]:
    """Step the world of `parlai self_chat` without logging, and yield the generated lines."""
    openers_path = workspace.directory / "parlai_openers.txt"
    openers_path.write_text("".join(f"{workspace.encode(message)}\n" for message in workspace.messages))
    options = self_chat.setup_args().parse_kwargs(
        **get_generation_options(workspace),
        **SAMPLING_OPTIONS,
        model_file=workspace.get_path(CHECKPOINT_FILE),
        history_size=2,
        delimiter=END_TOKEN,
        seed_messages_from_file=str(openers_path),
        selfchat_max_turns=SELF_CHAT_MAX_TURNS,
    )
    agent = create_agent(options, requireModelExists=True)
    world = create_task(options, user_agents=[agent, agent.clone()])
    torch.manual_seed(1)
    while True:
        world.parley()
        # Openers are acts too, but were not generated.
        yield from [act["text"] for act in world.get_acts() if "beam_texts" in act]


if __name__ == "__main__":
    main(run_training, Decoder, run_self_chat)
