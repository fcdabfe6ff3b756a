"""The attention maps of any stored network."""

from lm import storage
from lm.errors import require
from lm.inference.attention_maps import AttentionMap
from lm.saved.attention import stored_maps
from lm.saved.loading import open_placed
from lm.saved.placement import MeshLike, Placement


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
