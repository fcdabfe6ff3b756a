"""An encoder, and a decoder that reads its output."""

import dataclasses
from typing import Any, TypeVar

import jax.numpy as jnp
from flax import linen as nn
from jax import Array

from lm.layers import CrossAttention, Learned, Positions
from lm.layers.context import fresh
from lm.layers.positions import position_encoding
from lm.layers.weights import Matrix, accepts_weights
from lm.models.networks import Decoder, Encoder, Vectors, _Network

Half = TypeVar("Half", Encoder, Decoder)


@accepts_weights
class EncoderDecoder(_Network):
    """The next target token's logits, given a source (Vaswani et al., 2017).

    Both halves have the same settings, but for the `encoder_` ones that are set. The parameters are
    an `Encoder`'s under "encoder" and a `Decoder`'s under "decoder", which holds a shared table.
    """

    cross: nn.Module | None = CrossAttention()  # None if the mixer reads the memory itself.
    tied: bool = True
    output_bias: bool = False
    logit_scale: float = 1.0
    encoder_layers: int = 0
    encoder_mixer: nn.Module | None = None
    encoder_positions: str | Positions = ""
    source_vocab_size: int | None = None  # With one, the encoder has a table of its own.

    @nn.nowrap
    def encoder(self) -> Encoder:
        mixer = vars(self)["encoder_mixer"]
        return self._half(
            Encoder,
            vocab_size=self.source_vocab_size or self.vocab_size,
            layers=self.encoder_layers or self.layers,
            positions=self.encoder_positions or self.positions,
            **({} if mixer is None else {"mixer": mixer, "pattern": ""}),
        )

    @nn.nowrap
    def decoder(self) -> Decoder:
        return self._half(Decoder)

    @nn.nowrap
    def stretched(self, context: int) -> "EncoderDecoder":
        """The same model with room for `context` tokens, unless a table of positions limits it."""
        encodings = (position_encoding(h.positions, True) for h in (self.encoder(), self.decoder()))
        is_limited = any(isinstance(encoding, Learned) for encoding in encodings)
        return self if is_limited else self.clone(context=max(context, self.context))

    @nn.compact
    def __call__(
        self,
        source: Array,
        source_positions: Array,
        tokens: Array,
        positions: Array,
        train: bool = False,
    ) -> Array:
        """`[B, S]` twice and `[B, T]` twice, one pair to a row -> float32 `[B, T, V]`."""
        memory, mask = self.encode(source, source_positions, train)
        decoder = self.decoder().clone(parent=self, name="decoder")
        x, *_ = decoder.read(tokens, positions, train=train, memory=memory, memory_mask=mask)
        return decoder.logits(x)

    @nn.compact
    def encode(self, source: Array, positions: Array, train: bool = False) -> tuple[Array, Array]:
        """`[B, S]` twice -> the memory `[B, S, D]` and its mask `[B, S]`."""
        encoder = self.encoder().clone(parent=self, name="encoder")
        memory, positions, *_ = encoder.read(source, positions, train=train, table=self._table())
        return memory, positions >= 0

    @nn.nowrap
    def _table(self) -> Matrix | None:
        if self.source_vocab_size:
            return None
        if self.is_initializing():  # The decoder has yet to make it, and only its shape matters.
            return jnp.zeros((self.vocab_size, self.width))
        table: Matrix = self.get_variable("params", "decoder")["embedding"]
        return table

    @nn.nowrap
    def _half(self, kind: type[Half], **changes: Any) -> Half:
        names = {field.name for field in dataclasses.fields(kind) if field.init}
        # Not getattr: on a bound module that would adopt the nested templates.
        settings = {name: vars(self)[name] for name in names & vars(self).keys()}
        settings.update(changes, parent=None, name=None)
        return fresh(kind(**settings))


@accepts_weights
class Rereader(EncoderDecoder):
    """An encoder-decoder under a head, as in BART's classifiers: both halves read the same text."""

    start_id: int = 0  # The decoder reads this first, and so is one token behind.

    @nn.compact
    def read(self, tokens: Array, positions: Array, *, train: bool = False) -> Vectors:
        """`[B, T]` twice, one text to a row -> the decoder's vectors."""
        memory, mask = self.encode(tokens, positions, train)
        behind = jnp.where(positions == 0, self.start_id, jnp.roll(tokens, 1, 1))
        decoder = self.decoder().clone(parent=self, name="decoder")
        return decoder.read(behind, positions, train=train, memory=memory, memory_mask=mask)
