"""A weight for each n-gram and label."""

import collections
import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np
from etils import epath

from lm.classical.archive import load_arrays, save_arrays
from lm.classical.classifiers.features import Features, NGramIndex
from lm.classical.classifiers.newton import scores_of

FORMAT = 1
ARRAYS_FILE = "linear.npz"
MAX_WEIGHTS = 1 << 23  # For each kind of n-gram. Fitting holds about ten arrays of their size.


@dataclasses.dataclass(frozen=True)
class Linear:
    labels: Sequence[str]
    features: Features
    weights: np.ndarray  # float32 [F + 1, K]. The last row is the bias.
    chosen: Mapping[str, float] = dataclasses.field(default_factory=dict)

    @property
    def parameters(self) -> int:
        return self.weights.size

    def logits(self, texts: Sequence[str]) -> np.ndarray:
        return scores_of(self.features.matrix(texts)[0], self.weights)

    def evidence(self, texts: Sequence[str], pairs: np.ndarray) -> list[dict[str, float]]:
        """How much each word or phrase of a text favours the first of its `pairs`, `[N, 2]`.

        With the difference of the two biases, they add up to that of the two logits.
        """
        x, words = self.features.matrix(texts)
        of_ngrams, of_characters = np.split(self.weights[:-1], [x.ngrams.shape[1]])
        used, vocabulary = np.unique(x.ngrams.indices), self.features.vocabulary
        spelt = (" ".join(vocabulary[i] for i in ids) for ids in self.features.words.symbols(used))
        phrases = dict(zip(used.tolist(), spelt, strict=True))
        found: list[dict[str, float]] = [collections.defaultdict(float) for _ in texts]
        for counts, weights, name in (
            (x.ngrams.tocoo(), of_ngrams, phrases.__getitem__),
            (x.words.tocoo(), x.spellings @ of_characters, words.__getitem__),
        ):
            first, second = (weights[counts.col, side[counts.row]] for side in pairs.T)
            parts = counts.row, counts.col, counts.data * (first - second)
            for row, column, share in zip(*(part.tolist() for part in parts), strict=True):
                found[row][name(column)] += share
        return found

    def save(self, directory: epath.Path) -> None:
        features = self.features
        vocabulary = np.frombuffer("\n".join(features.vocabulary).encode(), np.uint8)
        arrays = {"weights": self.weights, "vocabulary": vocabulary}
        for kind, index in {"words": features.words, "characters": features.characters}.items():
            arrays[f"rarity_{kind}"] = index.rarity
            arrays |= {f"{kind}_{n}": keys for n, keys in enumerate(index.keys, 1)}
        description = {"format": FORMAT, "labels": self.labels, "tfidf": features.tfidf}
        save_arrays(directory / ARRAYS_FILE, arrays, description)

    @classmethod
    def load(cls, directory: epath.Path) -> "Linear":
        arrays, description = load_arrays(directory / ARRAYS_FILE, FORMAT)

        def index(kind: str) -> NGramIndex:
            keys = [array for name, array in arrays.items() if name.startswith(kind)]
            return NGramIndex(keys, arrays[f"rarity_{kind}"])

        vocabulary = arrays["vocabulary"].tobytes().decode().split("\n")
        features = Features(vocabulary, index("words"), index("characters"), description["tfidf"])
        return cls(description["labels"], features, arrays["weights"])
