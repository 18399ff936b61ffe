"""Assign dialogues to splits and drop duplicates. Only hashes are held in memory, not text."""

import hashlib
import itertools
import json
import string
from array import array
from collections.abc import Iterable

import numpy as np
import regex

from ndg_rl.corpus.dialogue import Record, chunk_turns
from ndg_rl.corpus.settings import SPLITS, PrepareSettings
from ndg_rl.corpus.summary import Summary

TRAIN, VALID, TEST, UNSPLIT, DROPPED = range(5)
# Above this fraction of near-duplicates the corpus is formulaic, and dropping them would leave an unrepresentative
# split.
_MAX_NEAR_DUPLICATE_FRACTION = 0.8
# Below this fraction of two-turn dialogues, a reply matches another dialogue's prompt only by chance.
_MIN_TWO_TURN_FRACTION = 0.2
_IGNORED_ASCII_BYTES = (string.punctuation + " ").encode()
_PUNCTUATION = regex.compile(r"\p{P}+")


def normalize_texts(texts: Iterable[str]) -> bytes:
    """Return the single-line `texts` joined by newlines, case-folded and without spaces or punctuation."""
    lines = [text if text.isascii() else _PUNCTUATION.sub("", text) for text in texts]
    return "\n".join(lines).casefold().encode().translate(None, _IGNORED_ASCII_BYTES)


class Splitter:
    """Accumulates the hashes of dialogues with at least two turns, then assigns each dialogue to a split."""

    def __init__(self, settings: PrepareSettings, summary: Summary) -> None:
        self._settings, self._summary = settings, summary
        self._salt = f"{settings.seed}\n".encode()
        # Per dialogue: the content hash, the hash that determines its split, the number of adjacent turn pairs, and
        # the split that the corpus assigns.
        self._digests, self._split_hashes, self._pair_counts, self._official_labels = (
            array("Q"),
            array("Q"),
            array("q"),
            array("b"),
        )
        self._pair_hashes = array("q")
        # The indices of the dialogues that have a scenario.
        self._task_indices = array("q")
        # Per two-turn dialogue: its index, its prompt's hash and its reply's hash.
        self._two_turn_dialogues = array("q")
        # Index pairs of two-turn dialogues in which the first's reply is the second's prompt. Shape: [L, 2].
        self._linked_index_pairs: np.ndarray = np.zeros((0, 2), int)

    def add_record(self, record: Record) -> None:
        normalized_text = normalize_texts([text for _, text in record.turns])
        task_bytes = json.dumps(record.task, sort_keys=True).encode() if record.task else b""
        self._digests.append(digest := self._compute_digest(normalized_text + task_bytes))
        group_key = record.group_key
        if record.task:
            group_key = group_key or json.dumps(record.task["scenario"], sort_keys=True)
            self._task_indices.append(len(self._split_hashes))
        self._split_hashes.append(
            digest if group_key is None else self._compute_digest(ascii(group_key).encode())
        )
        # The built-in `hash` differs between processes, but pair hashes are only compared for equality.
        pair_hashes = map(hash, itertools.pairwise(normalized_text.split(b"\n")))
        # Task turns are formulaic, so their pair hashes include `digest` and never match another dialogue's.
        self._pair_hashes.extend(
            (hash((digest, pair_hash)) for pair_hash in pair_hashes) if task_bytes else pair_hashes
        )
        self._pair_counts.append(len(record.turns) - 1)
        has_official_split = record.split and not self._settings.resplit
        self._official_labels.append(SPLITS.index(record.split) if has_official_split else UNSPLIT)
        if len(record.turns) == 2 and not (task_bytes or record.group_key):
            self._two_turn_dialogues.extend(
                (len(self._pair_counts) - 1, *map(hash, normalized_text.split(b"\n")))
            )

    def assign_splits(self) -> np.ndarray:
        """Return each dialogue's index into `SPLITS`, or `DROPPED`, and record the counts in the summary."""
        digests, pair_counts = np.asarray(self._digests), np.asarray(self._pair_counts)
        split_indices = self._resolve_official_splits()
        self._drop_duplicates(split_indices, digests)
        split_fractions = {TEST: self._settings.test, VALID: self._settings.valid}
        official_splits = {split for split in split_fractions if (split_indices == split).any()}
        requested_splits = [split for split in (VALID, TEST) if split_fractions[split]]
        self._ungroup_few_scenarios(split_indices, 1 + len({*requested_splits} - official_splits))
        if len(self._two_turn_dialogues) / 3 > _MIN_TWO_TURN_FRACTION * len(split_indices):
            self._group_chained_pairs(split_indices)
        uniform_draws, lower_bound = np.asarray(self._split_hashes) / 2.0**64, 0.0
        for split, fraction in split_fractions.items():
            is_eligible = (
                split_indices == UNSPLIT
                if split in official_splits
                else np.isin(split_indices, (TRAIN, UNSPLIT))
            )
            split_indices[
                is_eligible & (lower_bound <= uniform_draws) & (uniform_draws < lower_bound + fraction)
            ] = split
            lower_bound += fraction
        split_indices[split_indices == UNSPLIT] = TRAIN
        self._fill_empty_splits(split_indices, [TRAIN, *requested_splits], official_splits)
        self._drop_near_duplicates(split_indices)
        for split, split_name in enumerate(SPLITS):
            self._summary.dialogues[split_name] = int((split_indices == split).sum())
            self._summary.turns[split_name] = int((pair_counts[split_indices == split] + 1).sum())
        return split_indices

    def _compute_digest(self, content: bytes) -> int:
        return int.from_bytes(hashlib.blake2b(self._salt + content, digest_size=8).digest())

    def _resolve_official_splits(self) -> np.ndarray:
        split_indices = np.array(self._official_labels)
        is_held_out = np.isin(split_indices, (VALID, TEST))
        if is_held_out.all():
            self._summary.add_note("The input has no training split, so all splits were reassigned.")
            split_indices[:] = UNSPLIT
        elif is_held_out.any():
            self._summary.add_note("The corpus's predefined splits were kept. Pass --resplit to ignore them.")
            has_train = (split_indices == TRAIN).any()
            self._inherit_scenario_splits(split_indices)
            if not has_train:
                split_indices[split_indices == UNSPLIT] = TRAIN
        return split_indices

    def _inherit_scenario_splits(self, split_indices: np.ndarray) -> None:
        """Set each `UNSPLIT` entry of `split_indices` to the first of `SPLITS` that contains its scenario."""
        task_indices = np.asarray(self._task_indices)
        _, scenario_indices = np.unique(np.asarray(self._split_hashes)[task_indices], return_inverse=True)
        scenario_splits = np.full(len(task_indices), UNSPLIT, split_indices.dtype)
        np.minimum.at(scenario_splits, scenario_indices, split_indices[task_indices])
        split_indices[task_indices] = np.where(
            split_indices[task_indices] == UNSPLIT,
            scenario_splits[scenario_indices],
            split_indices[task_indices],
        )

    def _ungroup_few_scenarios(self, split_indices: np.ndarray, split_count: int) -> None:
        """Stop grouping dialogues by scenario if there are fewer scenarios than `split_count`."""
        split_hashes, is_eligible = np.asarray(self._split_hashes), np.isin(split_indices, (TRAIN, UNSPLIT))
        if not self._task_indices:
            return
        if (scenario_count := len(np.unique(split_hashes[is_eligible]))) < min(
            split_count, int(is_eligible.sum())
        ):
            split_hashes[:] = np.asarray(self._digests)
            self._summary.add_note(
                f"{scenario_count} scenario(s) cannot fill {split_count} splits, so the splits share them."
            )

    def _drop_duplicates(self, split_indices: np.ndarray, digests: np.ndarray) -> None:
        """Mark duplicates as `DROPPED` in `split_indices`, retaining the first copy in train, else test, else valid."""
        precedence = np.array([0, 2, 1, 3], np.int8)[split_indices]
        sorted_indices = np.lexsort((precedence, digests))
        _, group_starts, copy_counts = np.unique(
            digests[sorted_indices], return_index=True, return_counts=True
        )
        original_indices = np.empty_like(sorted_indices)
        original_indices[sorted_indices] = np.repeat(sorted_indices[group_starts], copy_counts)
        is_duplicate = original_indices != np.arange(len(split_indices))
        is_leaked = (split_indices != split_indices[original_indices]) & (split_indices != UNSPLIT)
        self._drop_dialogues(split_indices, is_duplicate & ~is_leaked, "duplicate")
        self._drop_dialogues(split_indices, is_leaked, "held out, but also in another split")

    def _group_chained_pairs(self, split_indices: np.ndarray) -> None:
        """Give consecutive two-turn dialogues of a transcript one split hash, in chunks of up to `piece_turns`."""
        two_turn_dialogues = np.asarray(self._two_turn_dialogues).reshape(-1, 3)
        dialogue_indices, prompt_hashes, reply_hashes = two_turn_dialogues[
            np.isin(split_indices[two_turn_dialogues[:, 0]], (TRAIN, UNSPLIT))
        ].T
        # A text that occurs in several dialogues, such as "Yes.", does not link them.
        unique_results = [
            np.unique(text_hashes, return_index=True, return_counts=True)
            for text_hashes in (reply_hashes, prompt_hashes)
        ]
        _, *match_indices = np.intersect1d(
            *(text_hashes[occurrence_counts == 1] for text_hashes, _, occurrence_counts in unique_results),
            return_indices=True,
        )
        linked_indices = [
            dialogue_indices[first_indices[occurrence_counts == 1][matches]]
            for (_, first_indices, occurrence_counts), matches in zip(
                unique_results, match_indices, strict=True
            )
        ]
        self._linked_index_pairs = np.stack(linked_indices, axis=1)
        successor_by_index = dict(self._linked_index_pairs.tolist())
        for start_index in successor_by_index.keys() - successor_by_index.values():
            chain_indices = [start_index]
            while chain_indices[-1] in successor_by_index:
                chain_indices.append(successor_by_index[chain_indices[-1]])
            for chunk_indices in chunk_turns(
                chain_indices, max(2, min(self._settings.piece_turns, len(split_indices) // 4))
            ):
                np.asarray(self._split_hashes)[chunk_indices] = self._split_hashes[chunk_indices[0]]

    def _fill_empty_splits(
        self, split_indices: np.ndarray, requested_splits: list[int], official_splits: set[int]
    ) -> None:
        """Move the dialogue with the least overlap into each of `requested_splits` that would be empty."""
        for split in requested_splits:
            if (
                (split_indices == split) & ~self._find_near_duplicates(split_indices, split)
            ).any() or split in official_splits:
                continue
            split_sizes = np.bincount(split_indices, minlength=DROPPED + 1)
            source_splits = [
                source_split
                for source_split in requested_splits
                if source_split not in official_splits and split_sizes[source_split] > 1
            ]
            # Taking dialogues from a split that has only one group would divide that group.
            multi_group_splits = [
                source_split
                for source_split in source_splits
                if np.ptp(np.asarray(self._split_hashes)[split_indices == source_split])
            ]
            is_movable = np.isin(split_indices, multi_group_splits or source_splits)
            if not is_movable.any():
                if not split_sizes[split]:
                    self._summary.add_note(f"There are too few dialogues to fill the {SPLITS[split]} split.")
                continue
            candidate_indices = np.flatnonzero(is_candidate := is_movable | (split_indices == split))
            pair_hashes = np.asarray(self._pair_hashes)
            unique_hashes, occurrence_counts = np.unique(
                pair_hashes[np.repeat(split_indices != DROPPED, self._pair_counts)], return_counts=True
            )
            overlap_fractions = self._compute_overlap_fractions(
                unique_hashes[occurrence_counts > 1], is_candidate
            )
            best_index = np.lexsort(
                (np.asarray(self._digests)[candidate_indices], overlap_fractions[candidate_indices])
            )[0]
            is_in_group = is_candidate & (
                np.asarray(self._split_hashes) == self._split_hashes[candidate_indices[best_index]]
            )
            split_indices[
                is_in_group
                if is_in_group.sum() < split_sizes[split_indices[candidate_indices[best_index]]]
                else candidate_indices[best_index]
            ] = split

    def _drop_near_duplicates(self, split_indices: np.ndarray) -> None:
        for split in (TEST, VALID):
            is_near_duplicate = self._find_near_duplicates(split_indices, split)
            if is_near_duplicate.sum() > _MAX_NEAR_DUPLICATE_FRACTION * (split_indices == split).sum():
                self._summary.add_note(
                    f"Nearly every {SPLITS[split]} dialogue is a near-duplicate of one in another split. "
                    "They were kept as typical of this corpus, but metrics on them will be optimistic."
                )
            else:
                self._drop_dialogues(
                    split_indices, is_near_duplicate, "held out, but mostly repeats another split"
                )

    def _find_near_duplicates(self, split_indices: np.ndarray, split: int) -> np.ndarray:
        """Return a mask of the dialogues in `split` that overlap train or, for the valid split, test.

        A dialogue overlaps those splits if it is linked to one of their dialogues, or if more than half of its turn
        pairs occur in them.
        """
        if split == TRAIN:
            return np.zeros(len(split_indices), bool)
        is_reference = np.isin(split_indices, (TRAIN, TEST)) & (split_indices != split)
        reference_hashes = np.asarray(self._pair_hashes)[np.repeat(is_reference, self._pair_counts)]
        reference_hashes.sort()
        is_near_duplicate = self._compute_overlap_fractions(reference_hashes, split_indices == split) > 0.5
        for dialogue_indices, linked_indices in (
            self._linked_index_pairs.T,
            self._linked_index_pairs.T[::-1],
        ):
            is_near_duplicate[
                dialogue_indices[(split_indices[dialogue_indices] == split) & is_reference[linked_indices]]
            ] = True
        return is_near_duplicate

    def _compute_overlap_fractions(self, reference_hashes: np.ndarray, is_selected: np.ndarray) -> np.ndarray:
        """Return the fraction of each dialogue's turn pairs that occur in the sorted `reference_hashes`.

        The fraction is 0 where `is_selected` is false.
        """
        overlap_fractions = np.zeros(len(is_selected))
        if len(reference_hashes) and is_selected.any():
            pair_hashes = np.asarray(self._pair_hashes)[np.repeat(is_selected, self._pair_counts)]
            pair_counts = np.asarray(self._pair_counts)[is_selected]
            is_match = (
                reference_hashes.take(np.searchsorted(reference_hashes, pair_hashes), mode="clip")
                == pair_hashes
            )
            overlap_fractions[is_selected] = (
                np.add.reduceat(is_match, pair_counts.cumsum() - pair_counts, dtype=np.int64) / pair_counts
            )
        return overlap_fractions

    def _drop_dialogues(self, split_indices: np.ndarray, is_selected: np.ndarray, reason: str) -> None:
        if is_selected.any():
            split_indices[is_selected] = DROPPED
            self._summary.dropped_dialogues[reason] += int(is_selected.sum())
