"""Write rating sheets of the fluent replies that the reward model scores highest, which are its hardest negatives."""

import random
from pathlib import Path

import torch
import tyro

from ndg_rl.models.reward_model import load_reward_model, select_turns
from ndg_rl.models.reward_network import HISTORY_TURN_COUNT, WIDTH
from ndg_rl.words import words
from recipes.reward_model.data import iterate_examples, read_corpus_dialogues, read_written_dialogues
from recipes.reward_model.label import write_sheets

NEIGHBOR_COUNT = 100


@torch.inference_mode()
def write_retrieval_sheets(data_directory: Path, output_directory: Path, /, item_count: int = 7000) -> None:
    """Rerank each history's nearest short written replies, and write the best three and two more of the best ten."""
    model, rng = load_reward_model("cpu"), random.Random(0)
    corpus = read_corpus_dialogues(data_directory)
    written_dialogues = read_written_dialogues(corpus)
    pool = sorted(
        {turn for dialogue in written_dialogues for turn in dialogue[1:] if 3 <= len(words(turn)) <= 8}
    )
    reply_codes = model.head.encode_replies(model.encode_turns(pool))
    histories = [
        history
        for dialogues in (corpus, written_dialogues)
        for history, _ in rng.sample([*iterate_examples(dialogues)], item_count // 2)
    ]
    vectors = model.encode_turns([turn for history in histories for turn in select_turns(history, "")[:-1]])
    history_codes = model.head.encode_histories(vectors.unflatten(0, (-1, HISTORY_TURN_COUNT)))
    items = []
    for history, code in zip(histories, history_codes, strict=True):
        neighbors = (reply_codes[:, :WIDTH] @ code[:WIDTH]).topk(NEIGHBOR_COUNT).indices
        logits = model.head.classify_pairs(code.expand(NEIGHBOR_COUNT, -1), reply_codes[neighbors])
        scores = logits.sigmoid().prod(1)
        best_replies = [pool[index] for index in neighbors[scores.topk(10).indices]]
        items.append((history, sorted(best_replies[:3] + rng.sample(best_replies[3:], 2))))
    write_sheets(rng.sample(items, len(items)), output_directory)


if __name__ == "__main__":
    tyro.cli(write_retrieval_sheets)
