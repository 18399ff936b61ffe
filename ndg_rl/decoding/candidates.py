"""N-best lists of decoded texts, and their reranking."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ndg_rl.decoding.hypotheses import Hypotheses, Objective
from ndg_rl.errors import PluginError

Histories = Sequence[Sequence[str]]


class Candidate(NamedTuple):
    text: str
    score: float
    terms: dict[str, float]
    """The unweighted terms of `score`: see `Hypotheses.terms`."""


def rank_candidates(
    hypotheses: Hypotheses, texts: Sequence[str], objective: Objective, max_candidate_count: int | None = None
) -> list[list[Candidate]]:
    """Return the `max_candidate_count` best candidates of each message under `objective`.

    `texts` holds the decoded text of each hypothesis. A duplicate text appears once, with its highest score.
    """
    scores, nbest_lists = objective(hypotheses), []
    for row_indices in hypotheses.rank_rows(scores):
        best_row_by_text: dict[str, int] = {}
        for row in row_indices.tolist():
            best_row_by_text.setdefault(texts[row], row)
        nbest_lists.append(
            [
                Candidate(
                    text,
                    float(scores[row]),
                    {name: float(values[row]) for name, values in hypotheses.terms.items()},
                )
                for text, row in list(best_row_by_text.items())[:max_candidate_count]
            ]
        )
    return nbest_lists


def rerank_by(
    score: Callable[[Histories, Sequence[str]], ArrayLike],
    histories: Histories,
    nbest_lists: Iterable[Sequence[Candidate]],
) -> list[list[Candidate]]:
    """Sort `nbest_lists` by `score`, a function of histories and replies such as `ndg_rl.score`.

    The function's value becomes each candidate's score and its "reward" term. The sort is stable.
    """
    nbest_lists = list(nbest_lists)
    history_reply_pairs = [
        (history, candidate.text)
        for history, candidates in zip(histories, nbest_lists, strict=True)
        for candidate in candidates
    ]
    reward_array = np.asarray(
        score([history for history, _ in history_reply_pairs], [text for _, text in history_reply_pairs]),
        np.float64,
    )
    if reward_array.shape != (len(history_reply_pairs),) or not np.isfinite(reward_array).all():
        raise PluginError(
            f"`score` must return one finite number for each of {len(history_reply_pairs)} replies; "
            f"got {reward_array.tolist()!r:.80}."
        )
    reward_iterator = iter(reward_array.tolist())
    rescored_lists = (
        [
            Candidate(candidate.text, reward := next(reward_iterator), {**candidate.terms, "reward": reward})
            for candidate in candidates
        ]
        for candidates in nbest_lists
    )
    return [sorted(candidates, key=lambda candidate: -candidate.score) for candidates in rescored_lists]
