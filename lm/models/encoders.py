"""Two more networks that read as an `Encoder` does: ELMo, and one that sees how words are spelt."""

from collections.abc import Sequence
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jax import Array

from lm.errors import require
from lm.layers import LSTM, Context, Window
from lm.layers.context import fresh
from lm.layers.pointwise import dense
from lm.layers.recurrent import from_the_end
from lm.layers.weights import Matrix, accepts_weights, matrix
from lm.models.networks import Decoder, Encoder, Vectors
from lm.roles import Role

# Code points share rows modulo this prime, so there is no alphabet to store or to fall outside.
ALPHABET = 2039


@accepts_weights
class ELMo(nn.Module):
    """A forward and a backward language model with one table (Peters et al., 2018)."""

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


@accepts_weights
class SpellingEncoder(Encoder):
    """Adds to a token's embedding what a small encoder makes of its word's characters.

    Its tokens are `[B, T, 1 + characters]`: an id, and then the word as `spell` writes it.
    """

    characters: int = 12  # A longer word gives its first third of these, and the rest from its end.
    character_width: int = 64
    character_mixer: nn.Module = Window()

    @nn.nowrap
    def spell(self, words: Sequence[str]) -> np.ndarray:
        """`[N, characters]`, with 0 after a word's end."""
        require(self.characters > 0, f"model.characters must be above 0, not {self.characters}.")
        spelt, front = np.zeros((len(words), self.characters), np.int32), self.characters // 3
        for row, word in zip(spelt, words, strict=True):
            kept = word[:front] + word[front:][front - self.characters :]
            row[: len(kept)] = [1 + ord(character) % ALPHABET for character in kept]
        return spelt

    @nn.compact
    def read(self, tokens: Array, positions: Array, *, train: bool = False, **more: Any) -> Vectors:
        require(
            tokens.ndim == 3,
            "This model reads each word's characters, as only taggers and parsers do.",
        )
        letters = tokens[..., 1:].reshape(-1, self.characters)
        speller = Encoder(
            ALPHABET + 1,
            self.characters,
            self.character_width,
            layers=1,
            mixer=fresh(vars(self)["character_mixer"]),
            mlp=None,
            positions="none",
            embedding_std=self.embedding_std,
            dtype=self.dtype,
            name="spelling",
        )
        x, _ = speller(letters, jnp.where(letters > 0, jnp.arange(self.characters), -1), train)
        pooled = jnp.where(letters[..., None] > 0, x, 0).max(1).reshape(*positions.shape, -1)
        extra = self.embedding_std * dense(pooled, self.width, "spelling_out", role=Role.OUTPUT)
        return super().read(tokens[..., 0], positions, train=train, extra=extra, **more)
