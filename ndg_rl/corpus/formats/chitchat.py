"""Reader for BYU Chit-Chat (Myers et al. 2020): one JSON object of chats, where a turn is a list of messages."""

import itertools
import operator
import re
from collections.abc import Iterator

from ndg_rl.corpus.dialogue import Record
from ndg_rl.corpus.formats.json_values import read_json_sequence
from ndg_rl.corpus.source import Source


def matches_format(source: Source, head_lines: list[str]) -> bool:
    return bool(re.match(r'\{\s*"[^"]*"\s*:\s*\{.*"messages"\s*:\s*\[\s*\[\s*\{', "".join(head_lines)))


def read_records(source: Source) -> Iterator[Record]:
    # The object is streamed as alternating keys and values, and only the values are chats.
    for line_number, chat in itertools.islice(read_json_sequence(source, "{}"), 1, None, 2):
        try:
            turns = [
                (str(sender), " ".join(message["text"] for message in messages))
                for turn in chat["messages"]
                for sender, messages in itertools.groupby(turn, operator.itemgetter("sender"))
            ]
        except KeyError, TypeError:
            raise source.make_error(
                line_number, 'expected a chat whose "messages" are lists of {"sender", "text"} objects.'
            ) from None
        if len({sender for sender, _ in turns}) == 2:
            yield Record(turns, line_number)
        else:
            source.summary.dropped_dialogues["not between two people"] += 1
