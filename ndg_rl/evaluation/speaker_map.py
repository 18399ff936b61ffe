"""The map of speaker embeddings from Li's 2016 talk: their projection onto two principal components."""

import os
from dataclasses import dataclass

import numpy as np
from matplotlib.figure import Figure
from matplotlib.transforms import Bbox
from numpy.typing import NDArray

from ndg_rl.evaluation.consistency import get_named_speakers, get_unit_vectors
from ndg_rl.evaluation.figures import format_labels, write_figure
from ndg_rl.models.model import Model

_MAX_LABEL_LENGTH = 24
_MAX_LABEL_COUNT = 500


@dataclass(frozen=True, eq=False)
class SpeakerMap:
    """The positions of S speakers in a plane."""

    speakers: list[str]
    coordinates: NDArray[np.float64]
    """`[S, 2]`"""
    variance_fractions: NDArray[np.float64]
    """`[2]`: the fraction of the embeddings' variance along each axis."""

    def build_figure(self) -> Figure:
        """Return a scatter plot of the speakers. A label that would overlap that of an earlier speaker is omitted."""
        figure = Figure(figsize=(8, 6.5), layout="constrained")
        axes = figure.subplots()
        axes.scatter(self.coordinates[:, 0], self.coordinates[:, 1], s=14, alpha=0.6, linewidths=0)
        x_label, y_label = (
            f"principal component {number} ({fraction:.0%} of the variance)"
            for number, fraction in enumerate(self.variance_fractions, start=1)
        )
        axes.set(title=f"Embeddings of {len(self.speakers):,} speakers", xlabel=x_label, ylabel=y_label)
        axes.margins(0.1)
        axes.spines[["top", "right"]].set_visible(False)
        figure.draw_without_rendering()
        label_boxes: list[Bbox] = []
        texts = format_labels(self.speakers[:_MAX_LABEL_COUNT], _MAX_LABEL_LENGTH)
        for text, (x, y) in zip(texts, self.coordinates, strict=False):
            label = axes.annotate(
                text, (x, y), (0, 3), textcoords="offset points", ha="center", fontsize=8, parse_math=False
            )
            if (box := label.get_window_extent().padded(1)).count_overlaps(label_boxes):
                label.remove()
            else:
                label_boxes.append(box)
        return figure

    def plot(self, path: str | os.PathLike[str], overwrite: bool = False) -> None:
        """Write the figure to `path`, as PNG, SVG or PDF according to its suffix."""
        write_figure(self.build_figure, path, overwrite)


def compute_speaker_map(model: Model) -> SpeakerMap:
    """Project the unit-length embeddings of the named speakers of `model`, so that distances reflect cosines."""
    speakers = get_named_speakers(model)
    vectors = get_unit_vectors(model, speakers).astype(np.float64)
    left_vectors, singular_values, _ = np.linalg.svd(vectors - vectors.mean(0), full_matrices=False)
    # With one speaker or one dimension there is only one component.
    coordinates = np.pad(left_vectors * singular_values, ((0, 0), (0, 1)))[:, :2]
    total_variance = max(np.square(singular_values).sum(), 1e-12)
    return SpeakerMap(speakers, coordinates, np.square(coordinates).sum(0) / total_variance)
