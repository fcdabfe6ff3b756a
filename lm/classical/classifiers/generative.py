"""One language model for each label, and Bayes' rule."""

import dataclasses
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import ClassVar

import numpy as np
from etils import epath

from lm import storage
from lm.classical.ngram import NGram
from lm.classical.smoothing import fit_ngram
from lm.data import Labelled, TokenStore
from lm.data.batches.buckets import buckets
from lm.data.store import write_store
from lm.text import Tokenizer
from lm.text.tokenizer import end_to_end

FORMAT = 1
DESCRIPTION_FILE = "generative.json"
_BATCH_TOKENS = 1 << 14
_IMPOSSIBLE = -100.0  # Stands for a token's -inf, so that the other tokens still have a say.


@dataclasses.dataclass(frozen=True)
class Generative:
    labels: Sequence[str]
    examples: Sequence[int]  # Of each label. They give the prior.
    models: Sequence[NGram]
    tokenizer: Tokenizer
    chosen: ClassVar[Mapping[str, float]] = {}

    @property
    def parameters(self) -> int:
        return sum(model.parameters + 1 for model in self.models)

    def logits(self, texts: Sequence[str]) -> np.ndarray:
        """`log p(label) + log p(text | label)`, less the words that no label's texts had."""
        joint = np.tile(np.log(self.examples) - np.log(sum(self.examples)), (len(texts), 1))
        for rows, (tokens, mask) in buckets(list(map(self.tokenizer.framed, texts)), _BATCH_TOKENS):
            known = tokens[:, 1:] != self.tokenizer.unk_id
            for label, model in enumerate(self.models):
                logprobs = np.maximum(model.score(tokens, mask), _IMPOSSIBLE)
                joint[rows, label] += logprobs.sum(1, where=known)[: len(rows)]
        return joint

    def save(self, directory: epath.Path) -> None:
        for index, model in enumerate(self.models):
            model.save(directory / str(index))
        description = {"format": FORMAT, "labels": self.labels, "examples": self.examples}
        storage.write_json(directory / DESCRIPTION_FILE, description)

    @classmethod
    def load(cls, directory: epath.Path, tokenizer: Tokenizer) -> "Generative":
        saved = storage.read_versioned(directory / DESCRIPTION_FILE, FORMAT)
        models = [NGram.load(directory / str(index)) for index in range(len(saved["labels"]))]
        return cls(saved["labels"], saved["examples"], models, tokenizer)


def fit_generative(
    train: Labelled,
    valid: Labelled | None,
    tokenizer: Tokenizer,
    order: int = 1,
    smoothing: str = "additive",
    pseudocount: float = 1.0,
    discount: float = 0.0,
) -> Generative:
    """The settings are those of `fit_ngram`. The defaults make it naive Bayes."""

    def store(data: Labelled, label: str, path: Path) -> TokenStore:
        rows = np.flatnonzero(data.targets([label]) == 0).tolist()
        ids, lengths = end_to_end([tokenizer.framed(data.texts[row])[1:] for row in rows])
        write_store(path, [(ids, lengths.cumsum() - lengths)], tokenizer.vocab_size)
        return TokenStore(path)

    def fit(label: str) -> NGram:
        with tempfile.TemporaryDirectory() as scratch:
            own = store(train, label, Path(scratch, "train"))
            held = own  # Interpolation needs some text, even for a label that `valid` lacks.
            if valid is not None and label in valid.classes:
                held = store(valid, label, Path(scratch, "valid"))
            return fit_ngram(own, held, tokenizer, order, smoothing, pseudocount, discount)

    examples = np.bincount(train.targets(train.classes)).tolist()
    return Generative(train.classes, examples, list(map(fit, train.classes)), tokenizer)
