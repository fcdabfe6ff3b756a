"""Our mixers keep the laws, and `check_mixer` names the law that a faulty mixer breaks."""

import jax
import jax.numpy as jnp
import pytest
from flax import linen as nn

from lm.layers import (
    LSTM,
    RNN,
    Attention,
    Buckets,
    Convolution,
    LocalAttention,
    Shaw,
    StridedAttention,
    TopKBlockAttention,
    Window,
)
from lm.models import Decoder
from lm.testing import BrokenLaw, check_decoder, check_mixer

CASES = {
    "attention": (Attention(kv_heads=2, zero_init=True), "rotary"),
    "local": (LocalAttention(window=4), Buckets(8, 13)),
    "strided": (StridedAttention(stride=3), Shaw(5)),
    "top-k": (TopKBlockAttention(block=3), "learned"),
    "rnn": (RNN(), "none"),
    "lstm": (LSTM(hidden=8), "sinusoidal"),
    "convolution": (Convolution(size=3, dilation=2), "none"),
    "window": (Window(), "none"),
}


@pytest.mark.parametrize(("mixer", "positions"), CASES.values(), ids=CASES)
def test_every_causal_mixer_keeps_the_laws(mixer, positions):
    check_mixer(mixer, positions=positions)


def test_a_wide_window_keeps_the_laws_in_tiles(monkeypatch):
    monkeypatch.setattr("lm.layers.tiles.ON_A_CPU", (3, 2))
    monkeypatch.setattr("lm.layers.sparse.WIDEST_BAND", 0)
    check_mixer(LocalAttention(window=4, kv_heads=2), positions="rotary")


class RunningSum(nn.Module):
    """Keeps the laws, unless it is given a fault. Its zero gain hides every fault at first."""

    fault: str = ""

    def init_state(self, batch, width, capacity, dtype):
        return jnp.zeros((width, batch) if self.fault == "batch last" else (batch, width), dtype)

    @nn.compact
    def __call__(self, x, state, ctx):
        def step(old, inputs):
            x_t, starts, real = inputs
            new = x_t + (old if self.fault == "remembers" else jnp.where(starts, 0, old))
            return new if self.fault == "reads padding" else jnp.where(real, new, old), new

        # Rows in reverse look batch first, but gather wrongly.
        rows = slice(None, None, -1 if self.fault == "reverses rows" else 1)
        inputs = x.swapaxes(0, 1), ctx.starts.T[..., None], ctx.real.T[..., None]
        last, y = jax.lax.scan(step, state[rows], inputs)
        y = y.swapaxes(0, 1)
        match self.fault:
            case "peeks":
                y += 0.01 * jnp.pad(x[:, 1:], ((0, 0), (0, 1), (0, 0)))
            case "drops its state":
                last = state
            case "narrows its state":
                last = last.astype(jnp.float16)
            case "keeps padding in its state":
                last = y[:, -1]
            case "nan":
                y *= jnp.nan
        return y * self.param("gain", nn.initializers.zeros, x.shape[-1:]), last[rows]


class Centred(nn.Module):
    """An MLP that subtracts a mean, as a careless norm does."""

    fault: str

    @nn.compact
    def __call__(self, x, ctx):
        means = {
            "causal": x.mean(1, keepdims=True),
            "rows": x[:, :1].mean(0),
            "padding": 0.1 * ctx.real.mean(),
            "documents": x[:, :1],
        }
        return (x - means.get(self.fault, 0)) * self.param("gain", nn.initializers.zeros, (4,))


@pytest.mark.parametrize("law", ["causal", "rows", "padding", "documents"])
def test_a_law_that_any_part_of_a_decoder_breaks_is_named(law):
    with pytest.raises(BrokenLaw, match=f'law "{law}"'):
        check_decoder(Decoder(50, 8, 4, 1, mixer=RunningSum(), mlp=Centred(law)))


def test_documents_do_not_matter_in_rows_that_hold_one():
    check_decoder(Decoder(50, 8, 4, 1, mixer=RunningSum(), mlp=Centred("documents")), packed=False)


def test_a_users_sound_mixer_passes():
    check_mixer(RunningSum(), length=8, width=3)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("peeks", 'law "causal"'),
        ("drops its state", 'law "chunks": reading'),
        ("narrows its state", 'law "chunks": the state'),
        ("batch last", 'law "batch first": a leaf'),
        ("reverses rows", 'law "batch first": gathering'),
        ("reads padding", 'law "padding": padding, in one pass'),
        ("keeps padding in its state", 'law "padding": padding, read'),
        ("remembers", 'law "documents"'),
        ("nan", "not finite"),
    ],
)
def test_a_broken_law_is_named(fault, message):
    with pytest.raises(AssertionError, match=message):
        check_mixer(RunningSum(fault))
