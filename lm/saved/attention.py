"""The attention maps of a network that is open."""

import numpy as np

from lm.errors import require
from lm.inference.attention_maps import AttentionMap, self_attention_maps, translator_maps
from lm.models import Decoder, Encoder, EncoderDecoder
from lm.saved.stored import Stored


def stored_maps(stored: Stored, text: str, target: str | None = None) -> list[AttentionMap]:
    """As `attention_maps`, for a network that is open. One with no attention has none."""
    if not stored.is_network:  # Such as word vectors, which are a table alone.
        return []
    network, tokenizer, maps = stored.network(), stored.tokenizer, []
    assert tokenizer is not None, "a network has a tokenizer"
    if isinstance(network, EncoderDecoder) and stored.config["head"] is None:
        translator = stored.load()
        maps = translator_maps(translator, text, target)
    elif type(network) in (Encoder, Decoder):
        require(target is None, f"{stored.name} is not a translator. Leave out the target.")
        ids = tokenizer.framed(text)
        if network.causal and stored.config["head"] is None:  # As a language model scores it.
            ids = np.array([tokenizer.bos_id, *tokenizer.encode(text)])
        params = stored.device_params()
        maps = self_attention_maps(network, params.get("body", params), tokenizer, ids)
    return maps
