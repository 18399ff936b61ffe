"""Tests of the reward model's training data and loss."""

import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ndg_rl import storage
from ndg_rl.models.reward_model import load_reward_model
from ndg_rl.models.reward_network import WIDTH, RatingHead
from recipes.reward_model import data, train
from recipes.reward_model.batches import Batch, Sources, sample_batch

EXAMPLES = [([f"message {index}"], f"this is a long reply to {index}") for index in range(30)]


def create_sources():
    item = data.LabelledItem(["message 0"], ["yes", "no"], [1, 0])
    groups = {"corpus": [EXAMPLES[:15]], "written": [EXAMPLES[15:]]}
    return Sources(groups, [item], [(["message 1"], "long reply reply a")], ["Oh wow."])


@settings(max_examples=10)
@given(st.integers(), st.integers(1, 6))
def test_real_pair_is_never_a_negative(seed, block_size):
    batch = sample_batch(create_sources(), block_size, random.Random(seed))
    texts = [*batch.text_indices]
    is_real = [([texts[message]], texts[reply]) in EXAMPLES for _, message, reply in batch.rows]
    assert [index for index, value in enumerate(is_real) if value] == batch.real_row_indices
    assert len(batch.real_row_indices) == 12 * block_size
    assert all(batch.targets[index][0] > 0.9 for index in batch.real_row_indices)


def test_training_loss_equals_cross_entropy_of_ratings():
    model, batch = load_reward_model(torch.device("cpu"), "fp32"), Batch()
    item = data.LabelledItem(["I lost my keys."], ["Where did you last see them?", "I like soup."], [2, 0])
    batch.add_labelled([item])
    # With one real row, the contrastive loss is 0.
    batch.real_row_indices.append(0)
    sensible, specific, _ = model.rate_replies([item.history] * 2, item.replies)
    # The label 2 has the targets "sensible" and "specific", and the label 0 only the first.
    expected = -torch.tensor([sensible[0], specific[0], 1 - sensible[1]]).log().mean()
    loss = train.compute_rating_loss(model.head, batch, model.encode_turns([*batch.text_indices]))
    assert loss.item() == pytest.approx(expected.item(), abs=1e-4)


def test_fitted_head_matches_each_message_with_its_reply():
    torch.manual_seed(0)
    head, vectors = RatingHead(), {}

    def encode_turns(texts):
        vectors.update({text: torch.randn(2 * WIDTH) * WIDTH**-0.5 for text in texts if text not in vectors})
        return torch.stack([vectors[text] for text in texts])

    train.fit_head(head, create_sources(), encode_turns, 8, 2e-3)
    history_codes = head.encode_histories(train.encode_histories(EXAMPLES, encode_turns))
    reply_codes = head.encode_replies(encode_turns([reply for _, reply in EXAMPLES]))
    best_indices = (history_codes[:, :WIDTH] @ reply_codes[:, :WIDTH].T).argmax(1)
    # Chance is 1 of 30.
    assert (best_indices == torch.arange(30)).sum() > 20
    assert head.reference_embeddings.norm(dim=1).min() > 0


def test_hashed_turn_is_resolved_or_skipped(tmp_path):
    known_turn, missing_turn = ({"corpus": storage.compute_fingerprint(text)} for text in ("Tea?", "Soup?"))
    records = [
        {"history": [known_turn], "replies": ["Yes.", missing_turn], "labels": [1, 0]},
        {"history": [missing_turn], "replies": ["No."], "labels": [1]},
    ]
    data.write_records(tmp_path / "labels.gz", records)
    assert data.resolve_items([tmp_path / "labels.gz"], [["Tea?"]]) == {
        "labels.gz": [(["Tea?"], ("Yes.",), (1,))]
    }
