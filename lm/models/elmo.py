"""Embeddings from language models (Peters et al., 2018)."""

from typing import ClassVar

import jax.numpy as jnp
from flax import linen as nn
from jax import Array

from lm.layers import LSTM, Context
from lm.layers.context import fresh
from lm.layers.recurrent import from_the_end
from lm.layers.weights import Matrix, accepts_weights, matrix
from lm.models.networks import Decoder, Vectors
from lm.roles import Role


@accepts_weights
class ELMo(nn.Module):
    """A forward and a backward language model with one table. It reads as an `Encoder` does."""

    causal: ClassVar[bool] = False

    vocab_size: int
    context: int
    width: int = 128  # Of each direction.
    layers: int = 2
    mixer: nn.Module = LSTM()
    dropout: float = 0.1
    embedding_std: float = 0.05
    dtype: str = "auto"

    def __call__(self, tokens: Array, positions: Array, train: bool = False) -> tuple[Array, Array]:
        """`[B, T]` twice -> vectors `[B, T, 2 * width]` and their positions."""
        return self.read(tokens, positions, train=train)[:2]

    @nn.compact
    def read(self, tokens: Array, positions: Array, *, train: bool = False) -> Vectors:
        """Each layer is both directions' side by side, and `final` is their learned mix."""
        table, (forward, backward) = self._table(), self._directions()
        ahead = forward.read(tokens, positions, train=train, table=table)
        behind = backward.read(*_reversed(tokens, positions), train=train, table=table)
        layers = tuple(
            jnp.concatenate([one, other[:, ::-1]], -1)
            for one, other in zip(ahead.layers, behind.layers, strict=True)
        )
        shares = nn.softmax(self.param("mix", nn.initializers.zeros, (len(layers),)))
        scale = self.param("mix_scale", nn.initializers.ones, ())
        # The layers differ in size, which would otherwise decide the mix.
        mixed = jnp.tensordot(scale * shares, nn.standardize(jnp.stack(layers).astype(float)), 1)
        return Vectors(mixed.astype(layers[0].dtype), positions, layers, ())

    @nn.compact
    def logits(
        self, inputs: Array, targets: Array, positions: Array, train: bool = False
    ) -> tuple[Array, Array]:
        """`targets` are the tokens after `inputs`. Gives the logits of each from the other."""
        table, (forward, backward) = self._table(), self._directions()
        ahead = forward.read(inputs, positions, train=train, table=table).final
        behind = backward.read(*_reversed(targets, positions), train=train, table=table).final
        return forward.logits(ahead, table), backward.logits(behind[:, ::-1], table)

    @nn.nowrap
    def direction(self) -> Decoder:
        """Either language model. Its weights are that direction's, with the shared table."""
        return Decoder(
            self.vocab_size,
            self.context,
            self.width,
            self.layers,
            mixer=fresh(vars(self)["mixer"]),
            mlp=None,
            positions="none",
            dropout=self.dropout,
            dtype=self.dtype,
            output_bias=True,
            parent=None,
        )

    @nn.nowrap
    def _directions(self) -> list[Decoder]:
        return [self.direction().clone(parent=self, name=name) for name in ("forward", "backward")]

    @nn.nowrap
    def _table(self) -> Matrix:
        init = nn.initializers.normal(self.embedding_std)
        return matrix(self, "embedding", init, (self.vocab_size, self.width), Role.EMBEDDING)


def _reversed(tokens: Array, positions: Array) -> tuple[Array, Array]:
    return tokens[:, ::-1], from_the_end(Context(positions))[:, ::-1]
