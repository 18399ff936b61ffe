"""Corpus BLEU-4 by sacrebleu: lower-cased, with one reference per reply, on a scale of 0 to 100.

Scripts without spaces are first segmented into words. In any language, a corpus with no 4-gram scores 0.
"""

import functools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from sacrebleu.metrics import BLEU

from ndg_rl.errors import InputError
from ndg_rl.evaluation.metrics.intervals import Estimate, estimate_from_sums
from ndg_rl.words import segment_words

_MAX_NGRAM_ORDER = 4
_SENTENCE_SCORER = BLEU(lowercase=True, effective_order=True)


@functools.lru_cache(maxsize=2**16)
def _count_ngrams(reply: str, reference: str) -> tuple[int, ...]:
    score = _SENTENCE_SCORER.sentence_score(segment_words(reply), [segment_words(reference)])
    return score.sys_len, score.ref_len, *score.counts, *score.totals


def compute_bleu_statistics(replies: Sequence[str], references: Sequence[str]) -> NDArray[np.int64]:
    """Return `[N, 10]`: the reply and reference lengths, then the matched and the total n-gram counts by order."""
    if len(replies) != len(references):
        raise InputError(
            f"`references` has {len(references)} items; expected one for each of {len(replies)} replies."
        )
    return np.array(list(map(_count_ngrams, replies, references, strict=True)), np.int64).reshape(
        -1, 2 + 2 * _MAX_NGRAM_ORDER
    )


def compute_bleu_from_sums(sums: NDArray[np.number]) -> float:
    """Return the corpus score for `sums`, the column sums of `compute_bleu_statistics`."""
    reply_length, reference_length, *ngram_counts = map(int, sums)
    match_counts, total_counts = ngram_counts[:_MAX_NGRAM_ORDER], ngram_counts[_MAX_NGRAM_ORDER:]
    return float(BLEU.compute_bleu(match_counts, total_counts, reply_length, reference_length, "exp").score)


def estimate_bleu(replies: Sequence[str], references: Sequence[str]) -> Estimate:
    """Return the corpus score, bootstrapped over `replies`."""
    return estimate_from_sums(compute_bleu_from_sums, compute_bleu_statistics(replies, references))


def compute_corpus_bleu(replies: Sequence[str], references: Sequence[str]) -> float:
    """Return the corpus score of `replies`, without a confidence interval."""
    return compute_bleu_from_sums(compute_bleu_statistics(replies, references).sum(0))
