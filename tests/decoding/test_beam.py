"""Comparison of beam search with exhaustive search, greedy decoding and a list-based reference implementation."""

import itertools
from unittest import mock

import numpy as np
import pytest
import torch

from ndg_rl.decoding import beam
from ndg_rl.decoding.beam import SearchConfig, run_beam_search
from ndg_rl.decoding.hypotheses import Objective
from ndg_rl.decoding.sampling import GREEDY, sample_utterances
from ndg_rl.kernels.layers import configure_layers
from ndg_rl.models.streams import seeded
from ndg_rl.models.tokenizer import END_TOKEN_ID, compute_lengths, pad_rows
from tests.models.test_oracle import (
    HISTORY,
    KINDS,
    ROW_COUNT,
    SPEAKER_IDS,
    WIDTH,
    build_test_network,
    encode_history,
)

# These token ids are in different vocabulary blocks.
ALLOWED_TOKEN_IDS = [5, 68]


def build_network_and_condition(architecture, allowed_token_ids=None, end_bias=2.0):
    network = build_test_network(architecture, is_frozen=True)
    network.decoder.gain.data *= 0.3
    bias = network.decoder.head.bias.data
    bias[END_TOKEN_ID] += end_bias
    if allowed_token_ids:
        bias[np.setdiff1d(np.arange(len(bias)), [END_TOKEN_ID, *allowed_token_ids])] = -torch.inf
    configure_layers(network, "fp32", is_frozen=True)
    return network, network.build_forward_condition(
        network.build_observation(encode_history(network, HISTORY), SPEAKER_IDS)
    )


def compute_reference_scores(network, condition, row, sequences, threshold):
    """Return log p(T|S) of `sequences`, and log p of their first `threshold` tokens. They may be incomplete."""
    tokens = pad_rows(sequences, WIDTH)
    token_mask = np.arange(WIDTH) < np.array([len(sequence) for sequence in sequences])[:, None]
    forward_scores, lm_scores = (
        network.decoder.compute_log_probs(initial_condition, tokens, np.full(len(tokens), index)).numpy()
        * token_mask
        for initial_condition, index in ((condition, row), (network.get_language_model_condition(), 0))
    )
    return forward_scores.sum(1), lm_scores[:, :threshold].sum(1)


def get_scores_by_sequence(hypotheses, row):
    """Return a dict from each token sequence for message `row` to its log p(T|S)."""
    rows = np.flatnonzero(hypotheses.message_indices == row)
    sequence_lengths = compute_lengths(hypotheses.tokens)
    return {
        tuple(hypotheses.tokens[index, : sequence_lengths[index]].tolist()): hypotheses.terms["forward"][
            index
        ]
        for index in rows
    }


@pytest.mark.parametrize(
    "config", [SearchConfig(256, 256), SearchConfig(256, 256, 0.5, 0.6, 2)], ids=["plain", "antilm"]
)
@pytest.mark.parametrize("architecture", KINDS)
def test_wide_beam_matches_exhaustive_search(architecture, config):
    network, condition = build_network_and_condition(architecture, ALLOWED_TOKEN_IDS)
    all_sequences = [
        (*prefix, END_TOKEN_ID)[:WIDTH]
        for length in range(WIDTH + 1)
        for prefix in itertools.product(ALLOWED_TOKEN_IDS, repeat=length)
    ]
    hypotheses = run_beam_search(network, network.decoder, condition, config)
    for row in range(ROW_COUNT):
        forward_scores, lm_scores = compute_reference_scores(
            network, condition, row, all_sequences, config.antilm_threshold
        )
        assert get_scores_by_sequence(hypotheses, row) == pytest.approx(
            dict(zip(all_sequences, forward_scores, strict=True)), abs=1e-3
        )
        assert np.exp(forward_scores).sum() == pytest.approx(1, abs=1e-4)
        if config.antilm_weight:
            actual_lm_scores = hypotheses.terms["language_model"][hypotheses.message_indices == row]
            np.testing.assert_allclose(np.sort(actual_lm_scores), np.sort(lm_scores), atol=1e-3)


def run_reference_beam_search(network, condition, row, config):
    parents, finished_scores = [()], {}
    for position in range(WIDTH):
        children = [(*parent, token) for parent in parents for token in range(70)]
        forward_scores, lm_scores = compute_reference_scores(
            network, condition, row, children, config.antilm_threshold
        )
        scores = forward_scores - config.antilm_weight * lm_scores
        ranks = (-scores).reshape(-1, 70).argsort(1).argsort(1).ravel()
        selected_indices = np.argsort(config.sibling_penalty * ranks - scores)[: config.width]
        active_indices = [
            index
            for index in selected_indices
            if children[index][-1] != END_TOKEN_ID and position < WIDTH - 1
        ]
        finished_scores |= {
            children[index]: (scores[index], forward_scores[index])
            for index in selected_indices
            if index not in active_indices
        }
        can_stop = (
            len(finished_scores) >= config.min_finished_count and position + 1 >= config.antilm_threshold
        )
        if not active_indices or (
            can_stop and scores[active_indices].max() <= max(finished_scores.values())[0]
        ):
            break
        parents = [children[index] for index in active_indices]
    return {sequence: forward_score for sequence, (_, forward_score) in finished_scores.items()}


@pytest.mark.usefixtures("kernel_backend")
@pytest.mark.parametrize("seed", range(6))
def test_narrow_beam_matches_reference_implementation(seed):
    rng = np.random.default_rng(seed)
    beam_width = [1, 2, 3, 5, 9, 75][seed]
    antilm_options = (rng.uniform(0.2, 0.9), int(rng.integers(1, 5))) if seed % 3 != 1 else (0.0, 0)
    config = SearchConfig(
        beam_width, int(rng.integers(1, beam_width + 1)), rng.uniform(0.1, 1) * (seed % 2), *antilm_options
    )
    network, condition = build_network_and_condition(["addressee", "both"][seed // 2 % 2])
    hypotheses = run_beam_search(network, network.decoder, condition, config)
    for row in range(ROW_COUNT):
        assert get_scores_by_sequence(hypotheses, row) == pytest.approx(
            run_reference_beam_search(network, condition, row, config), abs=1e-3
        )


@pytest.mark.usefixtures("kernel_backend")
@pytest.mark.parametrize("seed", range(8))
def test_pruning_preserves_best_hypothesis(seed):
    rng = np.random.default_rng(seed)
    antilm_options = (rng.uniform(0.2, 0.9), int(rng.integers(1, 4))) if seed % 2 else (0.0, 0)
    config = SearchConfig(int(rng.integers(2, 60)), 1, 0.7 * (seed >= 6), *antilm_options)
    network, condition = build_network_and_condition(
        ["recurrent", "both"][seed // 2 % 2], [3, 5, 40, 68], end_bias=rng.uniform(-3, 0)
    )
    objective = Objective(*antilm_options)
    best_tokens, active_counts = [], []
    for best_only in (False, True):
        with mock.patch.object(beam, "_compact_beams", wraps=beam._compact_beams) as spy:
            hypotheses = run_beam_search(
                network, network.decoder, condition, config._replace(best_only=best_only)
            )
        best_tokens.append(hypotheses.select_best_tokens(objective(hypotheses)))
        active_counts.append(sum(int(call.args[0].isfinite().sum()) for call in spy.call_args_list))
    np.testing.assert_array_equal(*best_tokens)
    assert (
        active_counts[1] == active_counts[0]
        if config.sibling_penalty
        else active_counts[1] < active_counts[0]
    )


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("architecture", KINDS)
def test_width_one_matches_greedy_with_tied_logits(architecture, precision):
    network, _ = build_network_and_condition(architecture, end_bias=-5.0)
    head = network.decoder.head
    # Every token except the end token gets duplicates, in the same vocabulary block and in the next.
    for weights in (head.embedding.data, head.bias.data):
        weights[1:] = weights[1:4].clone()[np.arange(69) % 3]
    configure_layers(network, precision, is_frozen=True)
    condition = network.build_forward_condition(
        network.build_observation(encode_history(network, HISTORY), SPEAKER_IDS)
    )
    greedy_tokens = sample_utterances(
        network.decoder, condition, seeded(0, np.arange(ROW_COUNT)), GREEDY
    ).tokens
    hypotheses = run_beam_search(network, network.decoder, condition, SearchConfig(1, 1, sibling_penalty=1.0))
    assert greedy_tokens.any()
    np.testing.assert_array_equal(hypotheses.tokens[np.argsort(hypotheses.message_indices)], greedy_tokens)


def test_sibling_penalty_selects_children_of_different_parents():
    children = torch.tensor([[3.0, 2.9, 2.8], [1.0, 2.0, 0.0]])
    parents = beam._Beams(torch.tensor([[0, 1]]), torch.zeros(1, 2, dtype=torch.float64))
    # The second-best child of the first parent has 2.9 - penalty, and the best child of the second has 2.0.
    assert sorted(beam._select_diverse_children(children, parents, 2, 0.8).indices[0].tolist()) == [0, 1]
    assert sorted(beam._select_diverse_children(children, parents, 2, 1.0).indices[0].tolist()) == [0, 4]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("architecture", ["recurrent", "both"])
def test_gpu_search_matches_cpu_search(architecture):
    network, condition = build_network_and_condition(architecture)
    config = SearchConfig(5, 5, 0.0, 0.5, 2)
    expected = run_beam_search(network, network.decoder, condition, config)
    configure_layers(network.cuda(), "fp32", is_frozen=True)
    condition = network.build_forward_condition(
        network.build_observation(encode_history(network, HISTORY), SPEAKER_IDS)
    )
    hypotheses = run_beam_search(network, network.decoder, condition, config)
    for row in range(ROW_COUNT):
        assert get_scores_by_sequence(hypotheses, row) == pytest.approx(
            get_scores_by_sequence(expected, row), abs=1e-2
        )
