"""Tests of the bootstrap intervals, BLEU, and the fluency and relevance judges."""

import numpy as np
import pytest
import sacrebleu
import scipy.stats
import torch

from ndg_rl.errors import InputError
from ndg_rl.evaluation.metrics.bleu import compute_bleu_from_sums, compute_bleu_statistics, estimate_bleu
from ndg_rl.evaluation.metrics.intervals import (
    Interval,
    estimate_mean,
    estimate_ratio,
    estimate_statistic,
    format_number,
)
from ndg_rl.evaluation.metrics.judges import FluencyJudge, RelevanceJudge
from ndg_rl.evaluation.metrics.text import estimate_most_common_fraction

VALUES = np.random.default_rng(0).normal(3, 2, 400)


def test_mean_interval_matches_student_t_interval():
    expected = scipy.stats.ttest_1samp(VALUES, 0).confidence_interval()
    assert estimate_mean(VALUES).interval == pytest.approx((VALUES.mean(), *expected), abs=0.02)


def test_resamples_are_determined_by_seed():
    assert (
        estimate_mean(VALUES, seed=-1).interval
        == estimate_mean(VALUES, seed=-1).interval
        != estimate_mean(VALUES).interval
    )


def test_estimates_over_same_rows_are_paired():
    assert (estimate_mean(VALUES + 0.01) - estimate_mean(VALUES)).interval == pytest.approx((0.01,) * 3)
    assert f"{estimate_mean(1.1 * VALUES) / estimate_mean(VALUES) - 1:+.0%}" == "+10% [+10%, +10%]"


def test_ratio_divides_sums_and_skips_undefined_resamples():
    assert estimate_ratio([1, 9], [1, 3]).interval == (2.5, 1, 3)
    assert estimate_ratio([0, 6], [0, 3]).map(np.square).interval == (4, 4, 4)
    with pytest.raises(InputError):
        estimate_mean([])


@pytest.mark.parametrize("row_count", [2, 20, 500])
@pytest.mark.parametrize("is_success", [False, True])
def test_proportion_of_0_or_1_uses_wilson_interval(row_count, is_success):
    low, high = scipy.stats.binomtest(row_count * is_success, row_count).proportion_ci(method="wilson")
    expected = pytest.approx((float(is_success), low, high), abs=1e-3)
    assert estimate_mean([is_success] * row_count).interval == expected
    # A row is one trial whatever its denominator, and a row with a denominator of 0 is not a trial.
    assert (
        estimate_ratio([3 * is_success] * row_count + [0] * 7, [3] * row_count + [0] * 7).interval == expected
    )


def test_wilson_interval_applies_to_other_statistics_and_differences():
    assert estimate_most_common_fraction([["Yes."]] * 20).interval == estimate_mean([True] * 20).interval
    assert (estimate_mean([True] * 2) - estimate_mean([False] * 2)).interval.low < 0
    assert (estimate_mean([True] * 20) - estimate_mean([False] * 20)).interval.low > 0.5


def test_formatted_numbers_have_bounded_width_and_no_negative_zero():
    assert f"{Interval(-1e-5, -0.25, 6e18):.3f}" == "0.000 [-0.250, 6.0e+18]"
    assert [format_number(-1e-5, spec) for spec in ("+.2f", ".0%", "g")] == ["+0.00", "0%", "-1e-05"]
    assert format_number(2_500_000, ",") == "2,500,000"


def test_bias_removal_keeps_distinct_count_inside_interval():
    def count_distinct(indices):
        return len(set(indices))

    assert estimate_statistic(count_distinct, 100).interval.high < 100
    value, low, high = estimate_statistic(count_distinct, 100, remove_bias=True).interval
    assert low < value == 100 < high
    assert (
        estimate_statistic(
            lambda indices: np.bincount(indices).max(), 1000, remove_bias=True
        ).resampled_values.min()
        == 0
    )


def test_bleu_matches_sacrebleu_on_corpus_and_subset():
    rng = np.random.default_rng(0)
    replies, references = (
        [" ".join(rng.choice(list("aAbc."), rng.integers(9))) for _ in range(30)] for _ in "ab"
    )
    assert estimate_bleu(replies, references).value == pytest.approx(
        sacrebleu.corpus_bleu(replies, [references], lowercase=True).score
    )
    subset_score = sacrebleu.corpus_bleu(replies[:3], [references[:3]], lowercase=True).score
    assert compute_bleu_from_sums(compute_bleu_statistics(replies, references)[:3].sum(0)) == pytest.approx(
        subset_score
    )


def load_judge_or_skip(judge_factory):
    try:
        return judge_factory(device="cpu")
    except InputError as error:
        pytest.skip(str(error))


def test_fluency_matches_language_model_loss():
    judge = load_judge_or_skip(lambda device: FluencyJudge(device=device, precision="fp32"))
    texts = ["cats like I the.", "", "I like the cats, and they like me.", "cats like I the."]
    losses, token_counts = judge(texts)
    token_ids = torch.tensor(
        [[judge.language_model.tokenizer.bos_token_id, *judge.language_model.tokenizer.encode(texts[0])]]
    )
    assert losses[0] / token_counts[0] == pytest.approx(
        judge.language_model.network(token_ids, labels=token_ids).loss.item(), abs=1e-3
    )
    assert (losses[1], token_counts[1], losses[3]) == (0, 0, losses[0])
    assert losses[2] / token_counts[2] < losses[0] / token_counts[0]
    assert load_judge_or_skip(FluencyJudge)(texts).losses.sum() == pytest.approx(
        losses.sum(), abs=0.01 * token_counts.sum()
    )


def test_relevance_is_zero_for_constant_reply():
    judge, openers = (
        load_judge_or_skip(RelevanceJudge),
        ["Do you have a dog?", "Seen any good films?", "Is it raining?"],
    )
    assert judge(openers, ["Yes."] * 3).mean() == pytest.approx(0, abs=1e-6)
    assert (judge(openers, ["I have a puppy.", "I watched a great movie.", "Take an umbrella."]) > 0.1).all()
