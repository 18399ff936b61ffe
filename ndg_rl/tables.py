"""A result table that renders as terminal text, HTML, Markdown, LaTeX or CSV, with its cells escaped in each."""

import csv
import html
import io
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ndg_rl.terminal import printable, render_table

# The characters that tabulate leaves unescaped in LaTeX. After a row's `\\`, `[` and `*` would be its arguments.
_LATEX_ESCAPES = str.maketrans({"|": r"\textbar{}", "[": "{[}", "]": "{]}", "*": "{*}", "±": r"$\pm$"})
# tabulate does not escape Markdown.
_MARKDOWN_ESCAPES = str.maketrans({character: f"\\{character}" for character in "\\`*_<>[]|$&~"})


@dataclass(frozen=True, repr=False)
class Table:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[object]]

    def _render_text(self, table_format: str, escapes: Mapping[int, str]) -> str:
        """Return the table in tabulate's `table_format`, after translating each cell with `escapes`."""
        from tabulate import tabulate  # Lazy import: most commands print only terminal tables.

        header, *rows = (
            [printable(str(cell)).translate(escapes) for cell in row] for row in (self.header, *self.rows)
        )
        alignments = ["left", *["right"] * (len(header) - 1)]
        return tabulate(rows, header, table_format, disable_numparse=True, colalign=rows and alignments)

    def __repr__(self) -> str:
        return render_table(self.title, self.header, self.rows)

    def _repr_html_(self) -> str:
        caption = f"<caption>{html.escape(printable(self.title))}</caption>"
        # The tex2jax_ignore class prevents a notebook from parsing dollar signs as math delimiters.
        return self._render_text("html", {}).replace("<table>", f'<table class="tex2jax_ignore">{caption}', 1)

    def to_markdown(self) -> str:
        return self._render_text("pipe", _MARKDOWN_ESCAPES) + "\n"

    def to_latex(self) -> str:
        """Return the table as a LaTeX `tabular` environment, which requires the booktabs package."""
        return self._render_text("latex_booktabs", {}).translate(_LATEX_ESCAPES) + "\n"

    def to_csv(self) -> str:
        """Return the table as CSV.

        A string cell that a spreadsheet would evaluate as a formula is prefixed with an apostrophe. Numeric cells
        are written unchanged.
        """
        writer = csv.writer(buffer := io.StringIO(), lineterminator="\n")
        for row in (self.header, *self.rows):
            writer.writerow(
                re.sub(r"^(?=\s*[=+\-@])", "'", printable(cell)) if isinstance(cell, str) else cell
                for cell in row
            )
        return buffer.getvalue()
