"""A bad setting is a `UserError` that names it."""

import math

import pytest
from flax import linen as nn
from layers.harness import count, shapes

from lm.errors import UserError
from lm.layers import (
    LSTM,
    MLP,
    Attention,
    Bidirectional,
    Buckets,
    Convolution,
    Downsample,
    LocalAttention,
    Rotary,
    Shaw,
    StridedAttention,
    TopKBlockAttention,
    Window,
)
from lm.models import Decoder, Encoder

TWO = {"lstm": LSTM(), "local": LocalAttention()}


class HiddenHeads(nn.Module):
    def init_state(self, *sizes):
        return Attention(parent=None).init_state(*sizes)

    @nn.compact
    def __call__(self, x, state, ctx):
        return Attention()(x, state, ctx)


BAD = [
    ({"vocab_size": 0}, "vocab_size must be at least 1, not 0"),
    ({"context": -1}, "context must be at least 1, not -1"),
    ({"width": -16}, "width must be at least 1, not -16"),
    ({"layers": -1}, "layers must be 0 or more, not -1"),
    ({"embedding_std": math.nan}, "embedding_std must be above 0"),
    ({"dtype": "bf16"}, "Did you mean bfloat16"),
    ({"norm": "rmsnorm"}, "Unknown norm"),
    ({"positions": "rotery"}, "Did you mean rotary"),
    ({"positions": Rotary(base=0.0)}, "base .* at least 1"),
    ({"positions": Shaw(clip=-1)}, "clip must be at least 1"),
    ({"positions": Buckets(buckets=1)}, "1 buckets do not suit"),
    ({"positions": Buckets(max_distance=16)}, "max_distance of 16"),
    ({"positions": "buckets", "mixer": HiddenHeads()}, "a setting `heads`"),
    ({"width": 12}, "even width per head, not 3"),
    ({"dropout": 1.0}, "below 1, not 1.0"),
    ({"word_dropout": -0.1}, "at least 0 and below 1"),
    ({"mlp": MLP(ratio=0)}, "ratio must be above 0"),
    ({"mlp": MLP(ratio=math.nan)}, "ratio must be above 0"),
    ({"mlp": MLP(activation="gleu")}, "Did you mean gelu"),
    ({"mixer": "lstm"}, r"spec\(LSTM\) in a config"),
    ({"mixer": LSTM}, "must be a Linen module"),
    ({"mixer": {}}, "mapping of mixers is empty"),
    ({"mixer": TWO}, "need a pattern"),
    ({"mixer": TWO, "pattern": "lstm,locl"}, "Did you mean local"),
    ({"pattern": "lstm"}, "needs several mixers"),
    ({"mixer": Attention(heads=0)}, "heads must be at least 1"),
    ({"mixer": Attention(heads=3)}, "3 heads do not divide the width of 16"),
    ({"mixer": Attention(kv_heads=3)}, "kv_heads=3"),
    ({"mixer": Attention(kv_heads=-2)}, "kv_heads=-2"),
    ({"mixer": LocalAttention(window=0)}, "window must be at least 1"),
    ({"mixer": StridedAttention(stride=0)}, "stride must be at least 1"),
    ({"mixer": TopKBlockAttention(block=0)}, "block size must be at least 1"),
    ({"mixer": TopKBlockAttention(top_k=0)}, "top_k must be at least 1"),
    ({"mixer": LSTM(hidden=-1)}, "hidden size cannot be negative"),
    ({"mixer": LSTM(weight_dropout=2.0)}, "below 1, not 2.0"),
    ({"mixer": Window(hidden=-1)}, "hidden size cannot be negative"),
    ({"mixer": Window(size=0)}, "size must be at least 1"),
    ({"mixer": Convolution(dilation=0)}, "dilation must be at least 1"),
    ({"mixer": Bidirectional()}, "Use it in an Encoder"),
    ({"mixer": Downsample()}, "Use it in an Encoder"),
]


def build(kind, **settings):
    sizes = {"vocab_size": 11, "context": 4, "width": 16, "layers": 1}
    shapes(kind(**sizes | settings), count(1, 4), count(1, 4))


@pytest.mark.parametrize(("settings", "message"), BAD, ids=[message for _, message in BAD])
def test_decoder(settings, message):
    with pytest.raises(UserError, match=message):
        build(Decoder, **settings)


@pytest.mark.parametrize("stage", [Downsample(factor=0), Downsample(documents=0)])
def test_encoder(stage):
    with pytest.raises(UserError, match="at least 1"):
        build(Encoder, mixer=stage)
