"""Reader for plain text with one turn per line, optionally prefixed by a timestamp and "Name:".

Blank lines and scene headings separate dialogues.
"""

import itertools
import re
from collections.abc import Iterator

from ndg_rl.corpus import limits
from ndg_rl.corpus.dialogue import RawTurn, Record, SpeakerNameCache, chunk_turns
from ndg_rl.corpus.source import Source
from ndg_rl.corpus.summary import Summary

_SPEAKER_NAME = r"[^\s:(\[\"][^:\uff1a(\[\",?!]{0,29}?"
# Matches a speaker name, an optional stage direction such as "(yawning)", a colon and the utterance.
_LABELLED_LINE = re.compile(rf"({_SPEAKER_NAME}) ?(?:[(\[][^:]{{0,60}}[)\]] ?)?(?::(?!//|\d\d)|\uff1a)(.*)")
_TIMESTAMP = re.compile(
    r"(?i)\W{0,2}((\d+[./-] ?){2}\d+\.?,?[ T])?\d\d?([:.]\d\d)+(\s?[ap]\.?\s?m\.?)?\]? (- )?"
)
_HEADING = re.compile(r"(?i)[\[(]?((scene|act|dialogue|conversation)( ?:| \d| [ivx]+\W*$)|(int|ext)\. )")
_STAGE_DIRECTION = re.compile(r"\[[^\]]*\]|\([^)]*\)")


def matches_format(source: Source, head_lines: list[str]) -> bool:
    return source.suffix == ".txt"


def read_records(source: Source) -> Iterator[Record]:
    head_lines, speaker_names, summary, chunk_size = (
        source.read_head(),
        SpeakerNameCache(),
        source.summary,
        source.settings.piece_turns,
    )
    timestamped_lines = [
        line[timestamp_match.end() :] for line in head_lines if (timestamp_match := _TIMESTAMP.match(line))
    ]
    is_chat_log = len(timestamped_lines) >= max(2, len(head_lines) / 4)
    has_labels = has_speaker_labels(
        timestamped_lines if is_chat_log else [line for line in head_lines if not _HEADING.match(line)]
    )
    if is_chat_log and not has_labels:
        raise source.make_error(
            1, 'the lines have timestamps but no "Name:" labels. Save the chat as a table.'
        )
    has_blank_separators = not is_chat_log and _has_blank_separators(source)
    indexed_lines = _index_lines_by_dialogue(source, has_blank_separators, has_labels and not is_chat_log)
    for dialogue_index, dialogue_lines in itertools.groupby(
        indexed_lines, lambda indexed_line: indexed_line[0]
    ):
        for line_block in chunk_turns(dialogue_lines, limits.MAX_DIALOGUE_TURNS + 1):
            lines = [line for _, _, line in line_block]
            turns = (
                parse_labelled_turns(lines, summary, is_chat_log)
                if has_labels
                else [("", line) for line in lines]
            )
            turns = [(speaker_names.canonicalize_name(speaker), text) for speaker, text in turns]
            if is_chunked := not (has_blank_separators or dialogue_index):
                summary.add_note(f"Text without dialogue boundaries was split every {chunk_size} turns.")
            for chunk in chunk_turns(turns, chunk_size) if is_chunked else [turns]:
                yield Record(chunk, line_block[0][1], is_plain_lines=True)


def has_speaker_labels(lines: list[str]) -> bool:
    """Return whether most `lines` start with "Name:" and the number of distinct names is small."""
    utterance_lines = [
        line for line in map(str.strip, lines) if line and not _STAGE_DIRECTION.fullmatch(line)
    ]
    speaker_names = [match[1].casefold() for line in utterance_lines if (match := _LABELLED_LINE.match(line))]
    max_name_count = max(8 if len(speaker_names) == len(utterance_lines) else 0, 0.75 * len(speaker_names))
    return (
        len(speaker_names) >= max(2, 0.6 * len(utterance_lines)) and len(set(speaker_names)) <= max_name_count
    )


def parse_labelled_turns(lines: list[str], summary: Summary, is_chat_log: bool = False) -> list[RawTurn]:
    """Parse `lines` into turns. A speaker label starts a turn, and an unlabelled line continues the previous one.

    If `is_chat_log` is true, a label must follow a timestamp.
    """
    turns: list[list[str]] = []
    for line in lines:
        timestamp_match = _TIMESTAMP.match(line) if is_chat_log else None
        label_match = (
            _LABELLED_LINE.match(line, timestamp_match.end() if timestamp_match else 0)
            if timestamp_match or not is_chat_log
            else None
        )
        # WhatsApp for iPhone exports a notice with a speaker label followed by a left-to-right mark.
        if label_match and not (timestamp_match and label_match[2].startswith(" \u200e")):
            turns.append([*label_match.groups()])
        elif timestamp_match or (not is_chat_log and _STAGE_DIRECTION.fullmatch(line)):
            summary.dropped_turns["notice" if timestamp_match else "scene direction"] += 1
        elif turns and turns[-1][0]:
            turns[-1].append(line)
        else:
            turns.append(["", line])
    return [(speaker, " ".join(texts)) for speaker, *texts in turns]


def _index_lines_by_dialogue(
    source: Source, has_blank_separators: bool, has_headings: bool
) -> Iterator[tuple[int, int, str]]:
    """Yield (dialogue index, line number, line) for each line of `source` that is not a heading."""
    dialogue_index = previous_line_number = 0
    for line_number, line in source.read_lines():
        is_heading = has_headings and bool(_HEADING.match(line))
        dialogue_index, previous_line_number = (
            dialogue_index
            + (is_heading or (has_blank_separators and line_number > previous_line_number + 1)),
            line_number,
        )
        if is_heading:
            source.summary.dropped_turns["scene direction"] += 1
        else:
            yield dialogue_index, line_number, line


def _has_blank_separators(source: Source) -> bool:
    """Return whether blank lines separate some, but not all, lines of `source`. Double spacing separates all."""
    gap_flags = (
        current_number - previous_number > 1
        for (previous_number, _), (current_number, _) in itertools.pairwise(source.read_lines())
    )
    return any(has_gap != has_next_gap for has_gap, has_next_gap in itertools.pairwise(gap_flags))
