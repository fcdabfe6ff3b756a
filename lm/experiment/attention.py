"""The attention maps of any stored network."""

import numpy as np

from lm import storage
from lm.errors import require
from lm.experiment.loading import open_placed
from lm.experiment.placement import MeshLike, Placement
from lm.experiment.stored import Stored, is_neural
from lm.inference.attention_maps import AttentionMap, self_attention_maps, translator_maps
from lm.models import Decoder, Encoder, EncoderDecoder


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


def stored_maps(stored: Stored, text: str, target: str | None = None) -> list[AttentionMap]:
    """As `attention_maps`, for a network that is open. One with no attention has none."""
    if not is_neural(stored.config):  # Such as word vectors, which are a table alone.
        return []
    network, tokenizer, maps = stored.network(), stored.tokenizer, []
    assert tokenizer is not None, "a network has a tokenizer"
    if isinstance(network, EncoderDecoder):
        translator = stored.restore()
        maps = translator_maps(translator, text, target)
    elif type(network) in (Encoder, Decoder):
        require(target is None, f"{stored.name} is not a translator. Leave out the target.")
        ids = tokenizer.framed(text)
        if network.causal and stored.config["head"] is None:  # As a language model scores it.
            ids = np.array([tokenizer.bos_id, *tokenizer.encode(text)])
        params = stored.device_params()
        maps = self_attention_maps(network, params.get("body", params), tokenizer, ids)
    return maps
