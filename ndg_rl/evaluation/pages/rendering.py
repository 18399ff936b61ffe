"""Rendering of self-contained HTML pages from templates. All user-supplied text is escaped."""

import json
import math
import re
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from ndg_rl import storage
from ndg_rl.evaluation.metrics.intervals import format_number
from ndg_rl.terminal import printable


def write_page(path: Path, overwrite: bool, template_name: str, **values: Any) -> None:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("ndg_rl.evaluation.pages"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        # Autoescaping handles tags. This also escapes bidirectional control characters and lone surrogates.
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    environment.filters |= {
        "format_value": _format_value,
        "insert_word_breaks": _insert_word_breaks,
        "to_text": _to_text,
    }
    environment.tests["finite"] = math.isfinite
    page_html = environment.get_template(template_name).render(values)
    with storage.open_output_path(path, overwrite) as temporary_path:
        temporary_path.write_text(page_html, encoding="utf-8")


def _format_value(value: Any, format_spec: str) -> str:
    return format_number(value, format_spec) if isinstance(value, int | float) else format(value, format_spec)


def _insert_word_breaks(name: str) -> Markup:
    """Return `name`, such as runs/grpo_seed0, with a `<wbr>` after each `/` and `_` so that it can wrap."""
    return Markup("<wbr>").join(re.split(r"(?<=[/_])", printable(name)))


def _to_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
