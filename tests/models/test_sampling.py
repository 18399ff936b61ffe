import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import ndg_rl
from ndg_rl.decoding.sampling import GREEDY, Sampler, sample_utterances
from ndg_rl.kernels.logits import GREEDY_SENTINEL, sample_tokens
from ndg_rl.models.streams import draw_uniforms, seeded
from tests.models.test_oracle import needs_int16
from tests.plain import PlainNetwork

pytestmark = pytest.mark.usefixtures("packed_weights")

SAMPLE_COUNT = 20_000


def matches_distribution(counts, probabilities):
    """Return whether `counts` passes a chi-squared test against `probabilities`, with rare outcomes pooled."""
    expected = probabilities / probabilities.sum() * counts.sum()
    is_common = expected >= 10
    observed_counts, expected = (
        np.append(values[is_common], values[~is_common].sum()) for values in (counts, expected)
    )
    assert observed_counts[expected == 0].sum() == 0
    return stats.chisquare(observed_counts[expected > 0], expected[expected > 0]).pvalue > 1e-3


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_sample_tokens_matches_weights(dtype):
    weights = torch.rand(192, generator=torch.Generator().manual_seed(0)) ** 4
    weights[64:128] = weights[0] = weights[-1] = 0
    uniforms = torch.from_numpy(draw_uniforms(seeded(0, np.arange(SAMPLE_COUNT)), 2))
    counts = np.bincount(
        sample_tokens(weights.log().to(dtype).expand(SAMPLE_COUNT, -1), uniforms)[0], minlength=192
    )
    assert matches_distribution(counts, weights.double().numpy())
    assert not matches_distribution(counts, weights.double().numpy() ** 0.9)


@given(
    st.sampled_from([0.0, 1 - 2**-23]),
    st.sampled_from([0.0, 1 - 2**-23]),
    st.sets(st.integers(0, 127), min_size=1),
)
def test_sample_tokens_excludes_zero_probability_tokens_at_extreme_uniforms(
    block_draw, token_draw, possible_tokens
):
    weights = torch.zeros(1, 128)
    weights[0, list(possible_tokens)] = 0.37
    assert sample_tokens(weights.log(), torch.tensor([[block_draw, token_draw]]))[0].item() in possible_tokens


def test_greedy_sampling_returns_first_argmax():
    scores = torch.randint(9, (50, 256), generator=torch.Generator().manual_seed(0)).float()
    assert (
        sample_tokens(scores, torch.full((50, 2), GREEDY_SENTINEL))[0].tolist()
        == scores.numpy().argmax(1).tolist()
    )


@pytest.mark.parametrize(
    ("precision", "sampler"),
    [("fp32", Sampler()), ("bf16", Sampler()), ("fp32", Sampler(1.5, top_k=6)), ("fp32", Sampler(top_p=0.7))],
)
def test_first_token_distribution_matches_reference(tiny_model, precision, sampler):
    model = ndg_rl.load_model(tiny_model, "cpu", precision)
    observation, plain_network = model.build_observation([["Do you like tea?"]]), PlainNetwork(model.network)
    logits, _ = plain_network.compute_logits(
        torch.zeros(1, 1, dtype=torch.long), *plain_network.apply_bridge(observation.state.float())
    )
    expected = (logits[0, 0].detach().double() / sampler.temperature).softmax(-1).numpy()
    sorted_ids = np.argsort(-expected)
    expected[sorted_ids[sampler.top_k or len(sorted_ids) :]] = 0
    expected[sorted_ids[np.cumsum(expected[sorted_ids]) - expected[sorted_ids] >= (sampler.top_p or 2)]] = 0
    condition = model.network.build_forward_condition(observation).select_rows(
        torch.zeros(4000, dtype=torch.long)
    )
    tokens = sample_utterances(model.network.decoder, condition, seeded(1, np.arange(4000)), sampler).tokens
    assert matches_distribution(np.bincount(tokens[:, 0], minlength=len(expected)), expected)


def test_utterance_distribution_matches_reference(tiny_model):
    model = ndg_rl.load_model(tiny_model, "cpu", "fp32")
    observation = model.build_observation([["Do you like tea?"]])
    condition = model.network.build_forward_condition(observation).select_rows(
        torch.zeros(SAMPLE_COUNT, dtype=torch.long)
    )
    tokens = sample_utterances(
        model.network.decoder, condition, seeded(2, np.arange(SAMPLE_COUNT)), Sampler()
    ).tokens
    rows, counts = np.unique(tokens, axis=0, return_counts=True)
    log_probs = PlainNetwork(model.network).compute_log_probs(
        observation.state.expand(len(rows), -1), torch.from_numpy(rows)
    )
    expected = log_probs.detach().double().sum(1).exp().numpy()
    is_likely = expected > 1e-3
    assert is_likely.sum() > 5
    assert matches_distribution(
        np.append(counts[is_likely], counts[~is_likely].sum()),
        np.append(expected[is_likely], 1 - expected[is_likely].sum()),
    )


def test_samples_are_independent_of_batch(tiny_model):
    model = ndg_rl.load_model(tiny_model, "cpu", "fp32")
    condition = model.network.build_forward_condition(
        model.build_observation([["Hi"], ["What about cats?"], []])
    )
    keys, decoder = seeded(3, np.arange(3)), model.network.decoder
    for sampler in (Sampler(), GREEDY):
        batched_tokens = sample_utterances(decoder, condition, keys, sampler).tokens
        assert (
            sample_utterances(
                decoder, condition.select_rows(torch.tensor([2, 0])), keys[[2, 0]], sampler
            ).tokens
            == batched_tokens[[2, 0]]
        ).all()


@pytest.mark.parametrize(
    ("precision", "max_tolerance", "mean_tolerance"),
    [
        ("fp32", 1e-4, 1e-5),
        ("bf16", 0.15, 0.02),
        pytest.param("int16", 0.02, 0.002, marks=needs_int16),
        ("auto", 0.3, 0.04),
    ],
)
def test_bundled_log_probs_are_within_documented_tolerance(precision, max_tolerance, mean_tolerance):
    model = ndg_rl.load_model(precision=precision)
    transcripts = ndg_rl.envs.simulate(count=64, model=model, max_turns=3, reward="question", stop=False)
    histories = [[*transcript.opener, *transcript.texts[:2]] for transcript in transcripts]
    tokens = model.encode([transcript.texts[2] for transcript in transcripts])
    actual = model.get_fast_decoder().compute_log_probs(
        model.network.build_forward_condition(model.build_observation(histories)), tokens
    )
    plain_network = PlainNetwork(model.network).cpu()
    history = torch.from_numpy(np.stack([model.encode(turns) for turns in histories]))
    state, _ = plain_network.build_observation(history, torch.zeros(64, 2, dtype=torch.long))
    expected = plain_network.compute_log_probs(state, torch.from_numpy(tokens)).detach()
    absolute_errors = (actual.cpu() - expected).abs()[expected != 0]
    assert absolute_errors.max() < max_tolerance
    assert absolute_errors.mean() < mean_tolerance
