"""An encoder that reads how each word is spelt, and so can place one that it has never seen."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jax import Array

from lm.errors import require
from lm.layers import Window
from lm.layers.context import fresh
from lm.layers.pointwise import dense
from lm.layers.weights import accepts_weights
from lm.models.networks import Encoder, Vectors
from lm.roles import Role

# Code points share rows modulo this prime, so there is no alphabet to store or to fall outside.
ALPHABET = 2039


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
        require(tokens.ndim == 3, "This model reads each word's characters, as only taggers do.")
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
