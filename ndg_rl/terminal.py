"""Terminal output. User-supplied text is never interpreted as markup or as escape codes."""

import json
import re
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from ndg_rl.storage import replace_non_finite

if TYPE_CHECKING:
    from rich.progress import Progress

# Control codes, line separators, bidirectional overrides and lone surrogates.
_UNPRINTABLE_PATTERN = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Return `text` on one line, with each control character replaced by its backslash escape."""
    return _UNPRINTABLE_PATTERN.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def log_message(message: str) -> None:
    """Print a progress or warning `message` to stderr, so that stdout contains only results."""
    print("\n".join(map(printable, message.split("\n"))), file=sys.stderr, flush=True)


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(render_table(title, header, rows))


def render_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Return `header` and `rows` as a text table. Cells are wrapped only if stdout is a terminal."""
    from rich import box
    from rich.console import Console
    from rich.table import Table

    table = Table(*map(printable, header), title=printable(title), title_justify="left", box=box.SIMPLE_HEAD)
    for column in table.columns:
        column.overflow = "fold"
    for row in rows:
        table.add_row(*(printable(str(cell)) for cell in row))
    width = None if sys.stdout.isatty() else 1000
    console = Console(markup=False, emoji=False, highlight=False, width=width, force_jupyter=False)
    with console.capture() as capture:
        console.print(table)
    return capture.get().rstrip("\n")


def print_json(value: object) -> None:
    print(json.dumps(replace_non_finite(value), indent=2))


def create_progress_bar(is_enabled: bool = True) -> Progress:
    """Return a transient progress bar on stderr. It is shown only if `is_enabled` and stderr is a terminal."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        disable=not (is_enabled and sys.stderr.isatty()),
    )
