"""Text cleaning that applies to every turn, in every input format."""

import itertools
import re
import unicodedata
from collections.abc import Sequence
from typing import Any

from ndg_rl.corpus.dialogue import Record
from ndg_rl.corpus.scrubbing import Pseudonyms, scrub_text
from ndg_rl.corpus.source import Source

# Matches ANSI color sequences, control characters other than whitespace, and lone surrogates.
_NON_TEXT_CHARACTERS = re.compile(r"\x1b\[[\d;]*m|[\x00-\x08\x0e-\x1b\x7f-\x84\x86-\x9f\ud800-\udfff]")
# Matches the placeholders that files use for a missing message. Dialogues passed from Python are not filtered, since
# the caller controls them.
_PLACEHOLDER = re.compile(r"(?i)[\[<_]+(silence|deleted|removed|media omitted)[\]>_]+")


def clean_record(record: Record, source: Source, pseudonyms: Pseudonyms, keep_empty: bool) -> Record:
    """Return `record` with each turn normalized to one line, and scrubbed and joined as `source.settings` specifies.

    Empty turns are dropped unless `keep_empty` is true.
    """
    settings, summary, cleaned_turns, dropped_indices = source.settings, source.summary, [], set()
    for index, (speaker, text) in enumerate(record.turns):
        text, drop_reason = _normalize_text(text), "empty"
        if source.display_name and _PLACEHOLDER.fullmatch(text):
            text, drop_reason = "", "placeholder, such as [deleted]"
        if settings.scrub:
            text = scrub_text(text, summary.scrubbed)
        if text or keep_empty:
            speaker = speaker if speaker.isalnum() else _normalize_text(speaker)
            cleaned_turns.append((pseudonyms[speaker] if settings.scrub else speaker, text))
        else:
            summary.dropped_turns[drop_reason] += 1
            dropped_indices.add(index)
    result_fields = record.results
    rewards = [
        reward
        for index, reward in enumerate(result_fields.get("rewards", ()) if result_fields else ())
        if index not in dropped_indices
    ]
    if settings.join_turns:
        speaker_groups = itertools.groupby(
            range(len(cleaned_turns)), lambda index: cleaned_turns[index][0] or index
        )
        speaker_runs = [[*indices] for _, indices in speaker_groups]
        rewards = (
            [_sum_rewards([rewards[index] for index in run_indices]) for run_indices in speaker_runs]
            if rewards
            else []
        )
        cleaned_turns = [
            (cleaned_turns[run_indices[0]][0], " ".join(cleaned_turns[index][1] for index in run_indices))
            for run_indices in speaker_runs
        ]
    if result_fields and "rewards" in result_fields:
        result_fields = result_fields | {"rewards": rewards}
    return Record(
        cleaned_turns,
        record.line_number,
        record.split,
        record.group_key,
        record.task,
        record.is_plain_lines,
        result_fields,
    )


def _sum_rewards(rewards: Sequence[Any]) -> Any:
    """Return the component-wise sum of `rewards`, or a list of the non-None ones if they cannot be summed."""
    non_null_rewards = [reward for reward in rewards if reward is not None]
    if len(non_null_rewards) < 2:
        return next(iter(non_null_rewards), None)
    try:
        component_names = dict.fromkeys(name for reward in non_null_rewards for name in reward.keys())  # noqa: SIM118
        return {name: sum(reward.get(name, 0) for reward in non_null_rewards) for name in component_names}
    except AttributeError, TypeError:
        return non_null_rewards


def _normalize_text(text: str) -> str:
    if not text.isprintable():
        text = " ".join(_NON_TEXT_CHARACTERS.sub("", text).split())
    elif "  " in text:
        text = " ".join(text.split())
    return unicodedata.normalize("NFC", text.strip())
