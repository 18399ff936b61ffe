"""Labels and image files of the figures that show a model's internals."""

import io
import os
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

from matplotlib.figure import Figure

from ndg_rl import storage
from ndg_rl.errors import make_unknown_name_error
from ndg_rl.terminal import printable

_IMAGE_SUFFIXES = (".png", ".svg", ".pdf")


def format_labels(texts: Sequence[str], max_length: int = 60) -> list[str]:
    return [
        text if len(text) <= max_length else text[: max_length - 1] + "…" for text in map(printable, texts)
    ]


def write_figure(build_figure: Callable[[], Figure], path: str | os.PathLike[str], overwrite: bool) -> None:
    """Write the result of `build_figure` to `path`, as PNG, SVG or PDF according to its suffix."""
    path, buffer = Path(path), io.BytesIO()
    if path.suffix.lower() not in _IMAGE_SUFFIXES:
        raise make_unknown_name_error("image format", path.suffix, _IMAGE_SUFFIXES)
    storage.check_output_file(path, overwrite)
    with warnings.catch_warnings():
        # A missing glyph is visibly rendered as a box, so the warning is redundant.
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        build_figure().savefig(buffer, format=path.suffix.lower()[1:], dpi=110)
    with storage.open_output_path(path, overwrite) as temporary_path:
        temporary_path.write_bytes(buffer.getvalue())
