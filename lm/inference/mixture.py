"""A weighted average of the predictions of models that share a vocabulary."""

from collections.abc import Iterable, Sequence

import numpy as np

from lm.errors import require
from lm.inference.protocol import Array, LanguageModel, State, for_generation
from lm.inference.sliding import Composite, score_sequences, unlimited
from lm.inference.text_model import TextModel
from lm.inference.vocabulary import renumbering, vocabulary_difference

_TOLERANCE = 1e-7  # Nats per token that better weights could still save.
_MAX_ITERATIONS = 10_000


class Mixture(Composite):
    """`p(token) = sum(weight * p_component(token))`, with the same weights at every position.

    `ids[k][i]` is component `k`'s number for token `i`. By default all number them alike.
    """

    def __init__(
        self,
        components: Sequence[LanguageModel],
        weights: Sequence[float] | np.ndarray,
        ids: Sequence[np.ndarray] | None = None,
    ):
        self.components = tuple(map(unlimited, components))
        self.weights = np.asarray(weights, np.float64)
        require(
            self.weights.shape == (len(components),)
            and (self.weights >= 0).all()
            and abs(self.weights.sum() - 1) < 1e-6,
            f"A mixture needs one weight for each of its {len(components)} models, none below 0 "
            f"and summing to 1, not {self.weights.tolist()}.",
        )
        self.vocab_size = components[0].vocab_size
        require(
            all(component.vocab_size == self.vocab_size for component in components),
            "These models have vocabularies of different sizes. Train them with one tokenizer.",
        )
        self.ids = ids or [np.arange(self.vocab_size, dtype=np.int32)] * len(components)

    def strided(self, stride: int) -> "Mixture":
        return Mixture([unlimited(c, stride) for c in self.components], self.weights, self.ids)

    def for_generation(self) -> "Mixture":
        return Mixture(list(map(for_generation, self.components)), self.weights, self.ids)

    def score_components(self, sequences: Sequence[np.ndarray]) -> list[np.ndarray]:
        """For each sequence `[T]`, every component's own scores, `[K, T - 1]`."""
        scores = [
            score_sequences(component, [ids[sequence] for sequence in sequences])
            for component, ids in zip(self.components, self.ids, strict=True)
        ]
        return [np.stack(rows) for rows in zip(*scores, strict=True)]

    def score_each(self, sequences: Sequence[np.ndarray]) -> list[np.ndarray]:
        return [mix_logprobs(scores, self.weights) for scores in self.score_components(sequences)]

    def start(self, prompt: Array, mask: Array, capacity: int) -> tuple[np.ndarray, State]:
        tokens, parts = np.where(mask, prompt, 0), zip(self.components, self.ids, strict=True)
        return self._join(component.start(ids[tokens], mask, capacity) for component, ids in parts)

    def step(self, state: State, token: Array) -> tuple[np.ndarray, State]:
        tokens, parts = np.asarray(token), zip(self.components, self.ids, state, strict=True)
        return self._join(component.step(own, ids[tokens]) for component, ids, own in parts)

    def _join(self, results: Iterable[tuple[Array, State]]) -> tuple[np.ndarray, State]:
        logprobs, states = zip(*results, strict=True)
        renumbered = [np.asarray(own)[:, ids] for own, ids in zip(logprobs, self.ids, strict=True)]
        return mix_logprobs(np.stack(renumbered), self.weights), states


def mixture_of(models: Sequence[TextModel], weights: Sequence[float] | np.ndarray) -> Mixture:
    """A mixture that numbers tokens as the first model does. Other vocabularies are refused."""
    first = models[0]
    for other in models[1:]:
        difference = vocabulary_difference(first.tokenizer, other.tokenizer)
        require(
            not difference,
            f"{first.name} and {other.name} have different vocabularies ({difference}), so they "
            "cannot be mixed. Train both on the same text with the same tokenizer settings.",
        )
    ids = [renumbering(first.tokenizer, model.tokenizer) for model in models]
    return Mixture([model.model for model in models], weights, ids)


def mix_logprobs(logprobs: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """`[K, ...]` and `[K]` -> the logarithm of the weighted mean probability, `[...]`."""
    with np.errstate(divide="ignore"):
        return np.logaddexp.reduce((logprobs.T + np.log(weights)).T, axis=0)


def fit_mixture_weights(logprobs: np.ndarray) -> np.ndarray:
    """The weights `[K]` that make `N` tokens likeliest, by EM on the components' `[K, N]`."""
    logprobs = logprobs[:, np.isfinite(logprobs.max(0))]  # No weights help a token that none allow.
    require(logprobs.size, "No model gives any token of this text a probability. Use other text.")
    probabilities = np.exp(logprobs - logprobs.max(0))
    weights = np.full(len(logprobs), 1 / len(logprobs))
    for _ in range(_MAX_ITERATIONS):
        gradient = probabilities @ (1 / (weights @ probabilities)) / logprobs.shape[1]
        weights *= gradient
        if gradient.max() - 1 < _TOLERANCE:  # By concavity, this bounds what is left to gain.
            break
    return weights / weights.sum()
