"""A masked language model: what it would put in a gap, and how well it guesses hidden tokens."""

import dataclasses
import functools
import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from lm.data import Corpus, Question, tokenize_corpus
from lm.data.batches.buckets import bucket_length, pad
from lm.data.batches.masked import MaskedBatch, MaskedBatches
from lm.data.formats.files import Source
from lm.errors import require
from lm.inference.choosing import Asking
from lm.inference.continuations import Likelihood
from lm.inference.passages import BATCH_TOKENS, SentenceEncoder
from lm.kinds.masked_language_model.choosing import marked_choices, pseudo_likelihoods
from lm.metrics.scores import PerExample, Scores
from lm.models import Headed
from lm.models.running import apply, compiled
from lm.readable import brief

_MASK = re.compile(r"\[mask\]|<mask>", re.IGNORECASE)

_log = logging.getLogger(__name__)


class Guess(NamedTuple):
    text: str
    probability: float
    id: int


class Filled(NamedTuple):
    text: str  # With the best guess in each gap.
    masks: list[list[Guess]]  # For each gap, the best guesses first.


@dataclasses.dataclass(frozen=True)
class MaskedScores(Scores):
    loss: float  # In nats for each chosen token.
    accuracy: float
    tokens: int  # Those chosen.
    oov: int  # The unknown tokens in all the text.
    parameters: int


@dataclasses.dataclass(frozen=True, eq=False)
class MaskFiller:
    kind: ClassVar[str] = "masked_language_model"
    metrics: ClassVar = {"loss": "lower", "accuracy": "higher"}
    __repr__ = brief

    network: Headed  # With a `VocabularyHead`.
    params: Any
    encoder: SentenceEncoder  # The same body, with the mean of its vectors.
    parameters: int
    split: str = "file"
    text_field: str = ""
    name: str = "model"
    markers: str = "auto"

    def predict(self, texts: Iterable[str], top: int = 5) -> list[Filled]:
        """Fills each `[MASK]` or `<mask>` with one token. Each gap sees the others as gaps."""
        return list(self.filled(texts, top))

    def filled(self, texts: Iterable[str], top: int = 5) -> Iterator[Filled]:
        """`predict`, one text at a time."""
        require(top >= 1, f"Ask for at least 1 guess, not {top}.")
        number = lacking = first = 0
        for number, text in enumerate(texts, 1):
            if len(parts := _MASK.split(text)) == 1:
                lacking, first = lacking + 1, first or number
            yield self._fill(parts, self._with_masks(parts, number), top)
        require(lacking < number, "No input has a gap. Write [MASK] where a token goes.")
        if lacking:
            _log.warning("%d input(s) have no [MASK]; the first is %d.", lacking, first)

    def evaluate(
        self,
        data: Corpus | Source,
        rate: float = 0.15,
        seed: int = 0,
        split: str | None = None,
        text_field: str | None = None,
    ) -> MaskedScores:
        """Corrupts a text as in training, and scores the guesses at the chosen tokens."""
        field = self.text_field if text_field is None else text_field
        reading = split or self.split, field, self.markers
        corpus = data if isinstance(data, Corpus) else Corpus(data, *reading)
        tokenizer, context = self.encoder.tokenizer, self.encoder.context
        store, rows = tokenize_corpus(corpus, tokenizer), max(BATCH_TOKENS // context, 1)
        oov = tokenizer.count_unknown((chunk.text for chunk in corpus.chunks()), str(corpus))
        batches = MaskedBatches(store, tokenizer, rows, context, rate, seed)
        every = (batches.batch(i, 0, np.arange(batches.rows_in(i, 0))) for i in range(len(batches)))
        run = compiled(self.network, _sums)
        sums = np.concatenate([run(self.params, batch) for batch in every], dtype=float)
        nll, right, count = sums.sum(0).tolist()
        require(count, f"{corpus} is so short that no token of it was chosen. Give more text.")
        sums, masks = sums[sums[:, 2] > 0], f"{tokenizer.digest} {context} {corpus.split}"
        each = functools.partial(PerExample, digest=masks, unit="passages")
        scores = MaskedScores(nll / count, right / count, int(count), oov, self.parameters)
        return scores.with_examples(loss=each(sums[:, [0, 2]]), accuracy=each(sums[:, [1, 2]]))

    def score_choices(self, questions: Sequence[Question], asking: Asking) -> list[Likelihood]:
        """By pseudo-log-likelihood, for `lm.choose`."""
        tokenizer, context = self.encoder.tokenizer, self.encoder.context
        assert tokenizer.mask_id is not None, "a masked model has a mask"
        texts = [text for q in questions for text in marked_choices(q, tokenizer, context, asking)]
        logprobs_at = functools.partial(compiled(self.network, _target_logprobs), self.params)
        return pseudo_likelihoods(texts, tokenizer.mask_id, context, logprobs_at)

    def _with_masks(self, parts: list[str], number: int) -> np.ndarray:
        tokenizer, context = self.encoder.tokenizer, self.encoder.context
        if tokenizer.kind not in ("bytes", "chars"):  # The space belongs to the hidden token.
            parts = [part.rstrip(" ") for part in parts[:-1]] + parts[-1:]
        ids = [*tokenizer.frame[0], *tokenizer.encode(parts[0])]
        for part in parts[1:]:
            ids += [tokenizer.mask_id, *tokenizer.encode_chunk(part, first=False)]
        ids += tokenizer.frame[1]
        require(
            len(ids) <= context or len(parts) == 1,
            f"Input {number} has {len(ids)} tokens, and {self.name} reads at most {context}. "
            "Shorten it.",
        )
        return np.array(ids, np.int32)

    def _fill(self, parts: list[str], ids: np.ndarray, top: int) -> Filled:
        tokenizer, context = self.encoder.tokenizer, self.encoder.context
        text, masks = parts[0], []
        if len(parts) > 1:
            batch = pad([ids], length=bucket_length(len(ids), context))
            places = np.flatnonzero(ids == tokenizer.mask_id)[None]
            logprobs = np.asarray(
                compiled(self.network, _logprobs)(
                    self.params, batch.tokens, batch.positions, places
                )
            )
            for chances, after in zip(np.exp(logprobs[0]), parts[1:], strict=True):
                ranked = np.argsort(-chances, kind="stable")
                best = ranked[~np.isin(ranked, list(tokenizer.special_ids))][:top].tolist()
                masks.append([Guess(self._spelt(id), float(chances[id]), id) for id in best])
                text += masks[-1][0].text + after
        return Filled(text, masks)

    def _spelt(self, id: int) -> str:
        text = self.encoder.tokenizer.decode([id])
        return text.strip() or text


def _logprobs(network: Any, params: Any, tokens: Any, positions: Any, places: Any) -> jax.Array:
    return jax.nn.log_softmax(apply(network, params, tokens, positions, only=places))


def _target_logprobs(
    network: Any, params: Any, tokens: Any, positions: Any, places: Any, targets: Any
) -> jax.Array:
    logprobs = _logprobs(network, params, tokens, positions, places)
    return jnp.take_along_axis(logprobs, targets[..., None], -1)[..., 0]


def _sums(network: Any, params: Any, batch: MaskedBatch) -> jax.Array:
    logprobs = _logprobs(network, params, batch.tokens, batch.positions, batch.places)
    true = jnp.take_along_axis(logprobs, batch.targets[..., None], -1)[..., 0]
    right, chosen = logprobs.argmax(-1) == batch.targets, batch.targets >= 0
    return jnp.stack([-jnp.sum(true, 1, where=chosen), right.sum(1), chosen.sum(1)], 1)
