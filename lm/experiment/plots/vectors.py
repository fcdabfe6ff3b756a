"""Vectors drawn in a plane. This needs the `plots` and `analysis` extras."""

import itertools
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from lm import storage
from lm.readable import excerpt, one_line
from lm.ui.figures import METHODS, new_figure, project

LABEL_CHARACTERS = 40

_PLACES = list(itertools.product((2, 10, 20), (1, -1), (1, -1)))  # Points away, across and up.


def plot_vectors(
    labels: Sequence[str],
    vectors: np.ndarray,
    path: storage.PathLike,
    method: str = "pca",
    seed: int = 0,
) -> None:
    """A point for each vector. Where labels would cover each other, the earlier one is shown."""
    points = project(vectors, method, seed)
    with warnings.catch_warnings(), new_figure(path, height=7, width=9) as figure:
        warnings.filterwarnings("once", "Glyph .* missing")
        axes = figure.subplots()
        axes.scatter(*points.T, s=10)
        axes.set(xticks=[], yticks=[], title=METHODS[method])
        axes.margins(0.1)
        figure.draw_without_rendering()  # Settles the layout, so that labels can be measured.
        taken: list[Any] = []
        for label, point in zip(labels, points, strict=True):
            taken += _label(axes, label, point, taken)
        if len(taken) < len(labels):
            axes.set_xlabel(f"{len(labels) - len(taken):,} labels had no room")


def _label(axes: Any, label: str, point: np.ndarray, taken: list[Any]) -> list[Any]:
    """Writes `label` in a free place near its point, and gives its box if there was one."""
    shown = one_line(excerpt(label, LABEL_CHARACTERS))
    line = {"arrowstyle": "-", "color": "grey", "linewidth": 0.5, "shrinkA": 0}
    style = {"fontsize": 8, "parse_math": False, "in_layout": False, "textcoords": "offset points"}
    for away, across, up in _PLACES:
        corner = {"ha": "left" if across > 0 else "right", "va": "bottom" if up > 0 else "top"}
        place = shown, point, (away * across, away * up)
        text = axes.annotate(*place, **style, **corner)
        box = text.get_window_extent()
        text.remove()
        if not box.count_overlaps(taken) and axes.bbox.x0 <= box.x0 and box.x1 <= axes.bbox.x1:
            axes.annotate(*place, **style, **corner, arrowprops=line if away > 2 else None)
            return [box]
    return []
