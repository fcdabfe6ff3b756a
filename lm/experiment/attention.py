"""The attention maps of any stored network, and their heat maps."""

from collections.abc import Sequence
from typing import Any

from lm import storage
from lm.errors import require
from lm.inference.attention_maps import AttentionMap
from lm.saved.attention import stored_maps
from lm.saved.loading import open_placed
from lm.saved.placement import MeshLike, Placement
from lm.ui.figures import new_figure

_INCHES_PER_TOKEN, _LARGEST_INCHES = 0.15, 80


def attention_maps(
    model: storage.PathLike,
    text: str,
    target: str | None = None,
    trust_code: bool = False,
    dtype: str = "auto",
    mesh: MeshLike = None,
) -> list[AttentionMap]:
    """Each layer's maps for `text`. A translator reads it as a source, and cross maps are first."""
    require(text.strip(), "The text is blank. Give a sentence.")
    stored = open_placed(model, trust_code, Placement.of(dtype, mesh))
    require(stored.fitted is None, f"{model} is not a neural network, so it has no attention.")
    maps = stored_maps(stored, text, target)
    require(maps, f"{model} has no attention over tokens to show. Try a Transformer.")
    return maps


def plot_attention(
    maps: Sequence[AttentionMap], path: storage.PathLike, heads: Sequence[int] | None = None
) -> None:
    """A row for each map, and a column for each of `heads`: all if None, or their mean if empty."""
    count = min(len(each.weights) for each in maps)
    heads = range(count) if heads is None else heads
    columns, tokens = max(len(heads), 1), maps[0].weights.shape[1:]
    height, width = (_INCHES_PER_TOKEN * size + 0.4 for size in tokens)
    size = len(maps) * height + 1.5, columns * width + 2
    require(
        max(size) <= _LARGEST_INCHES,
        "The figure would be too large to read. Choose fewer layers or heads, or a shorter text.",
    )
    with new_figure(path, *size) as figure:
        grid = figure.subplots(len(maps), columns, squeeze=False)
        for row, each in zip(grid, maps, strict=True):
            panels = {f"head {head}": each.weights[head] for head in heads}
            for axes, (name, weights) in zip(
                row, (panels or {"mean of heads": each.weights.mean(0)}).items(), strict=True
            ):
                image = axes.imshow(weights, cmap="Blues", vmin=0, vmax=1)
                axes.set_title(f"{each.kind}, layer {each.layer}, {name}", fontsize=8)
                _label(axes.xaxis, each.keys if axes in grid[-1] else [], rotation=90)
                _label(axes.yaxis, each.queries if axes is row[0] else [])
        figure.colorbar(image, ax=grid, shrink=min(3 / size[0], 0.8), label="attention weight")


def _label(axis: Any, pieces: Sequence[str], **style: Any) -> None:
    axis.set_ticks(range(len(pieces)), pieces, fontsize=7, parse_math=False, **style)
