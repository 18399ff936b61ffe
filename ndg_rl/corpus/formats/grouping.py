"""Group the rows of each dialogue, including non-adjacent rows, without loading the file into memory."""

import contextlib
import itertools
import marshal
import operator
import sqlite3
from collections.abc import Iterable, Iterator
from typing import Any

from ndg_rl.corpus import limits
from ndg_rl.corpus.source import Source

_get_key = operator.itemgetter(0)


def group_rows(source: Source, rows: Iterable[Any]) -> Iterator[list[Any]]:
    """Yield lists of the `rows` that share a key, in file order.

    Each row is a plain tuple whose first two elements are its key and its line number.
    """

    def collect_group(matching_rows: Iterable[Any]) -> list[Any]:
        row_group = list(itertools.islice(matching_rows, limits.MAX_DIALOGUE_TURNS + 1))
        if len(row_group) > limits.MAX_DIALOGUE_TURNS:
            raise source.make_error(row_group[0][1], limits.TOO_MANY_TURNS_MESSAGE)
        return row_group

    serialized_runs = (
        (ascii(key), marshal.dumps(collect_group(row_run)))
        for key, row_run in itertools.groupby(rows, _get_key)
    )
    # SQLite stores a database with an empty name in a temporary file.
    with contextlib.closing(sqlite3.connect("", check_same_thread=False)) as database:
        database.execute("CREATE TABLE runs (key, rows)")
        database.executemany("INSERT INTO runs VALUES (?, ?)", serialized_runs)
        query = "SELECT key, rows FROM runs ORDER BY min(rowid) OVER (PARTITION BY key), rowid"
        for _, matching_runs in itertools.groupby(database.execute(query), _get_key):
            yield collect_group(row for _, row_run in matching_runs for row in marshal.loads(row_run))
