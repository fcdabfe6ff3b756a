"""A weighted average of the predictions of models that share a vocabulary."""

from collections.abc import Sequence

import numpy as np

from lm.errors import require
from lm.inference.protocol import Array, LanguageModel, State, extensible, for_generation
from lm.inference.sliding import Composite, longest_prompt, score_sequences, unlimited
from lm.inference.text_model import TextModel
from lm.text.tokenizer import renumbering, vocabulary_difference

_TOLERANCE = 1e-7  # Nats per token that better weights could still save.
_MAX_ITERATIONS = 10_000


class Mixture(Composite):
    """`p(token) = sum(weight * p_component(token))`, with the same weights at every position.

    `ids[k][i]` is component `k`'s number for token `i`. By default all number them alike.
    """

    vocab_size: int = 0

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

    @property
    def window(self) -> int | None:
        return min(filter(None, map(longest_prompt, self.components)), default=None)

    def empty(self, rows: int, capacity: int) -> State:
        return tuple(extensible(component).empty(rows, capacity) for component in self.components)

    def extend(
        self, state: State, tokens: Array, mask: Array, each: bool = False
    ) -> tuple[np.ndarray, State]:
        tokens, predictions, states = np.where(mask, tokens, 0), [], []
        for component, ids, own in zip(self.components, self.ids, state, strict=True):
            logprobs, own = extensible(component).extend(own, ids[tokens], mask, each)
            predictions.append(np.asarray(logprobs)[..., ids])
            states.append(own)
        return mix_logprobs(np.stack(predictions), self.weights), tuple(states)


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
