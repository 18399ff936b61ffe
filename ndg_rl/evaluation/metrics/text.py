"""Count-based metrics of dialogue text. All are bootstrapped over dialogues, so their estimates are paired."""

from collections.abc import Sequence

import numpy as np

from ndg_rl.evaluation.metrics.intervals import (
    Estimate,
    IndexArray,
    estimate_mean,
    estimate_ratio,
    estimate_statistic,
)
from ndg_rl.rewards.dull_replies import DullReplies
from ndg_rl.words import count_repeated_bigrams, is_repetition, words


def _assign_item_ids(groups: Sequence[Sequence[object]]) -> tuple[IndexArray, IndexArray]:
    """Return the group index and the integer ID of every item in `groups`. Equal items share an ID."""
    ids_by_item: dict[object, int] = {}
    item_ids = [ids_by_item.setdefault(item, len(ids_by_item)) for group in groups for item in group]
    return np.repeat(np.arange(len(groups)), [len(group) for group in groups]), np.array(item_ids, np.int64)


def estimate_distinct_n(texts: Sequence[str], n: int) -> Estimate:
    word_lists = [words(text) for text in texts]
    word_counts = np.array([len(word_list) for word_list in word_lists])
    text_indices, ngram_ids = _assign_item_ids(
        [
            [word_list[start : start + n] for start in range(len(word_list) - n + 1)]
            for word_list in word_lists
        ]
    )

    def compute_distinct_fraction(indices: IndexArray) -> float:
        is_sampled = np.bincount(indices, minlength=len(texts)) > 0
        distinct_count = np.count_nonzero(np.bincount(ngram_ids[is_sampled[text_indices]]))
        return distinct_count / max(word_counts[is_sampled].sum(), 1)

    return estimate_statistic(compute_distinct_fraction, len(texts), remove_bias=True)


def estimate_most_common_fraction(dialogues: Sequence[Sequence[str]]) -> Estimate:
    """Estimate the fraction of all turns in `dialogues` that equal the most common turn."""
    dialogue_indices, reply_ids = _assign_item_ids([[words(text) for text in texts] for texts in dialogues])

    def compute_max_fraction(indices: IndexArray) -> float:
        reply_counts = np.bincount(
            reply_ids, np.bincount(indices, minlength=len(dialogues))[dialogue_indices]
        )
        return float(reply_counts.max() / max(reply_counts.sum(), 1))

    return estimate_statistic(compute_max_fraction, len(dialogues), remove_bias=True)


def has_loop(opener: Sequence[str], texts: Sequence[str]) -> bool:
    """Return whether a turn in `texts` repeats one that is at least two turns earlier, `opener` included."""
    turns = [*opener, *texts]
    return any(
        is_repetition(turns[index], earlier_turn)
        for index in range(len(opener), len(turns))
        for earlier_turn in turns[: max(index - 1, 0)]
    )


def compute_text_metrics(
    openers: Sequence[Sequence[str]], dialogues: Sequence[Sequence[str]], dull_replies: DullReplies
) -> dict[str, Estimate]:
    """Return the count-based metrics of `dialogues`, which hold the turns after each of `openers`."""
    first_replies, turn_counts = [texts[0] for texts in dialogues], [len(texts) for texts in dialogues]
    tokenized_dialogues = [[words(text) for text in texts] for texts in dialogues]
    return {
        "distinct_1": estimate_distinct_n(first_replies, 1),
        "distinct_2": estimate_distinct_n(first_replies, 2),
        "commonest": estimate_most_common_fraction(dialogues),
        "dull": estimate_ratio(
            [sum(text in dull_replies for text in texts) for texts in dialogues], turn_counts
        ),
        "loops": estimate_mean(
            [has_loop(opener, texts) for opener, texts in zip(openers, dialogues, strict=True)]
        ),
        "stutter": estimate_ratio(
            [sum(count_repeated_bigrams(turn) > 0 for turn in turns) for turns in tokenized_dialogues],
            turn_counts,
        ),
        "words": estimate_ratio([sum(map(len, turns)) for turns in tokenized_dialogues], turn_counts),
    }
