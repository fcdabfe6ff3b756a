import jax
import numpy as np
import pytest

from lm.inference.attention_maps import self_attention_maps
from lm.layers import Attention, LocalAttention
from lm.models import Decoder, Encoder
from lm.text import ByteTokenizer


@pytest.mark.parametrize("kind", [Decoder, Encoder])
def test_a_local_map_is_the_full_one_cut_to_its_window(kind):
    tokenizer, rng = ByteTokenizer(), np.random.default_rng(0)
    ids, sizes = tokenizer.encode("a cat sat"), {"width": 8, "layers": 1, "mlp": None}
    full, local = (
        kind(tokenizer.vocab_size, 16, mixer=mixer, positions="none", **sizes)
        for mixer in (Attention(heads=2), LocalAttention(heads=2, window=3))
    )
    shapes = jax.eval_shape(full.init, jax.random.key(0), ids[None], ids[None])["params"]
    params = jax.tree.map(lambda leaf: rng.normal(0, 0.5, leaf.shape).astype(np.float32), shapes)
    [whole], [near] = (self_attention_maps(n, params, tokenizer, ids) for n in (full, local))

    distance = np.subtract.outer(np.arange(9), np.arange(9))
    assert (whole.kind, whole.keys[:3]) == (kind.__name__.lower(), ["a", "▁", "c"])
    assert (whole.weights[:, distance < 0].sum() == 0) == (kind is Decoder)
    cut = whole.weights * (abs(distance) < 3)
    np.testing.assert_allclose(near.weights, cut / cut.sum(-1, keepdims=True), atol=1e-5)
