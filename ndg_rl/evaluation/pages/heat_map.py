"""The report's heat maps of a cross-play matrix."""

import math
from typing import NamedTuple

from ndg_rl.evaluation.comparison.cross_play import CrossPlay, CrossPlayRow
from ndg_rl.evaluation.metrics.definitions import Metric, get_metric

_MAX_LIGHTNESS, _MIN_LIGHTNESS = 97, 25
# At this CIELAB lightness, black text and white text both have a contrast ratio above 4.5.
_TEXT_THRESHOLD_LIGHTNESS = 49.5


class HeatMap(NamedTuple):
    metric: Metric
    partners: list[str]
    rows: dict[str, CrossPlayRow]
    min_value: float
    max_value: float

    def get_cell_style(self, value: float) -> str:
        """Return the CSS colors of a cell. Lightness falls linearly with `value`, so grayscale keeps the order."""
        fraction = (value - self.min_value) / (self.max_value - self.min_value or 1)
        lightness = _MAX_LIGHTNESS + fraction * (_MIN_LIGHTNESS - _MAX_LIGHTNESS)
        text_color = "#000" if lightness > _TEXT_THRESHOLD_LIGHTNESS else "#fff"
        return f"background: lch({lightness:.1f} {5 + 35 * fraction:.0f} 260); color: {text_color}"


def build_heat_maps(cross_play: CrossPlay) -> list[HeatMap]:
    """Return a heat map for each main metric of `cross_play`."""
    heat_maps = []
    for key in cross_play.select_keys():
        rows = cross_play.compute_rows(key)
        values = [
            cell.value for row in rows.values() for cell in row.cells.values() if math.isfinite(cell.value)
        ]
        partners = [*cross_play.partner_weights]
        heat_maps.append(
            HeatMap(get_metric(key), partners, rows, min(values, default=0), max(values, default=0))
        )
    return heat_maps
