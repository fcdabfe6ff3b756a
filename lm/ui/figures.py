"""Figures in files. They need the `plots` extra."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from lm import storage
from lm.errors import import_extra, require, require_choice
from lm.inference.vectors import unit_length

FORMATS = (".png", ".svg", ".pdf")

_MAKER = "lm, with matplotlib"
# It stands near the start of a PNG or an SVG, and last in a PDF. A paper may hold such a figure.
_OURS = rf".{{0,1024}}{_MAKER}|%PDF.*{_MAKER}[^>]*>>\sendobj\sxref".encode()

METHODS = {"pca": "PCA", "tsne": "t-SNE"}


def check_plot(path: storage.PathLike) -> None:
    """Refuses a figure that could not be written, before any time is spent on its numbers."""
    target = storage.as_path(path)
    require(
        target.suffix.lower() in FORMATS and not target.is_dir(),
        f"Cannot write a figure to {path}. Name a file that ends in {', '.join(FORMATS)}.",
    )
    storage.new_file(path, "name", _OURS)
    import_extra("matplotlib", "plots")


@contextlib.contextmanager
def new_figure(path: storage.PathLike, height: float, width: float = 6) -> Iterator[Any]:
    """A figure that is written to `path` when the block ends."""
    check_plot(path)
    # Not pyplot, which would look for a display and keep the figure alive.
    figures = import_extra("matplotlib.figure", "plots")
    figure = figures.Figure((width, height), layout="constrained")
    yield figure
    format = storage.as_path(path).suffix[1:].lower()
    metadata = {"Software" if format == "png" else "Creator": _MAKER}
    with storage.output_file(path, "name", _OURS) as file:
        figure.savefig(file, format=format, dpi=150, metadata=metadata)


def project(vectors: np.ndarray, method: str = "pca", seed: int = 0) -> np.ndarray:
    """`[N, D]` -> `[N, 2]`. Only their directions count, as in a cosine."""
    require_choice("method", method, METHODS)
    require(
        len(vectors) >= 3 and vectors.shape[1] >= 2,
        "A plot needs at least 3 vectors of at least 2 numbers. Give more words or texts.",
    )
    if method == "pca":
        model = import_extra("sklearn.decomposition", "analysis").PCA(2, random_state=seed)
    else:
        perplexity = min(30, (len(vectors) - 1) / 3)
        tsne = import_extra("sklearn.manifold", "analysis").TSNE
        model = tsne(perplexity=perplexity, random_state=seed)
    return np.asarray(model.fit_transform(unit_length(vectors)))
