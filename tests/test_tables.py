"""Tests that the text of a cell is not interpreted as markup in an exported table."""

import html
import re

from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from ndg_rl.tables import Table
from ndg_rl.terminal import printable

MARKUP_FRAGMENTS = [*"\\`*_<>[]|$&~!#-:{}%^\n\x01", "~~", "&lt;", "<table>", "(a)", "1e5", "007", "True"]
CELL_TEXTS = st.lists(st.sampled_from(MARKUP_FRAGMENTS), max_size=5).map("".join)


@settings(max_examples=50, derandomize=True, deadline=None)
@given(CELL_TEXTS, CELL_TEXTS)
def test_markdown_and_html_display_cells_verbatim(header_text, cell_text):
    table = Table("", ["", header_text], [[cell_text, "0.10"]])
    expected = ["", printable(header_text), printable(cell_text), "0.10"]
    for rendered_html in (
        MarkdownIt("js-default", {"html": True}).render(table.to_markdown()),
        table._repr_html_(),
    ):
        cells = re.findall(r"<t[hd]\b[^>]*>([^<]*)</t[hd]>", rendered_html)
        assert [html.unescape(cell).strip() for cell in cells] == expected


def test_latex_escapes_characters_that_tabulate_does_not():
    latex = Table("", ["", "x"], [["[1cm]", "a|b"], ["*", "0.10"]]).to_latex()
    assert " ".join(latex.split()) == (
        r"\begin{tabular}{lr} \toprule & x \\ \midrule {[}1cm{]} & a\textbar{}b \\ {*} & 0.10 \\ "
        r"\bottomrule \end{tabular}"
    )
