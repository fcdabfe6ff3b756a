"""Networks that read texts of any length, in passages: classifiers and sentence encoders."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import jax
import numpy as np

from lm.data.batches.buckets import Padded, buckets
from lm.data.batches.texts import Passages, Prompts, cut_passages, segments_of
from lm.data.formats.files import Source
from lm.errors import require
from lm.inference.vectors import Agreement, evaluate_similarity, unit_length
from lm.models import Decoder, Encoder, Headed, SentenceHead
from lm.models.running import apply, compiled
from lm.readable import brief
from lm.text import Tokenizer
from lm.text.tokenizer import TwoTexts

BATCH_TOKENS = 1024


@dataclasses.dataclass(frozen=True, eq=False)
class NeuralClassifier:
    labels: Sequence[str]
    network: Headed = dataclasses.field(repr=False)
    params: Any = dataclasses.field(repr=False)
    tokenizer: Tokenizer
    context: int
    parameters: int
    too_long: str = "split"

    def logits(self, texts: Sequence[str]) -> np.ndarray:
        """`[N, K]`. Those of a text that is longer than the context are its passages' mean."""
        if not texts:
            return np.zeros((0, getattr(self.network.head, "outputs", len(self.labels))))
        separator = separator_for(texts, self.network, self.tokenizer)

        def run(batch: Padded) -> jax.Array:
            inputs = segments_of(batch.tokens, separator)
            return self._apply(self.params, batch.tokens, batch.positions, **inputs)

        passages = cut_passages(texts, self.tokenizer, self.context, self.too_long)
        return _mean_over(passages, run, self.context)

    @functools.cached_property
    def _apply(self) -> Callable[..., jax.Array]:
        return compiled(self.network)


@dataclasses.dataclass(frozen=True, eq=False)
class SentenceEncoder:
    kind: ClassVar[str] = "sentence_encoder"
    metrics: ClassVar = {"spearman": "higher", "pearson": "higher"}
    __repr__ = brief

    network: Headed  # With a `SentenceHead`.
    params: Any
    tokenizer: Tokenizer
    context: int  # The most tokens that it reads at once.
    parameters: int
    name: str = "model"
    stored_params: Any = None  # Before any rounding, so that `digest` is alike in any precision.
    commit: str = ""  # Of a model on the Hub.
    prompts: Prompts = Prompts()  # noqa: RUF009
    too_long: str = "split"
    layer: int | None = None  # One to pool in place of the output. The embeddings are layer 0.

    def embed(
        self, texts: Sequence[str], prompt: str | None = None, too_long: str | None = None
    ) -> np.ndarray:
        """float32 `[N, D]`. A long text's vector is its passages' mean, unless it is to be "cut".

        Unset, the `prompt` before each text is the model's default one. A query's is
        `prompts.query`, and a document's is `prompts.document`.
        """
        require(not isinstance(texts, str), "Give a list of texts, such as [text].")
        if not len(texts):
            return np.zeros((0, self.network.body.width), np.float32)
        prompt = self.prompts.default if prompt is None else prompt
        distinct = {text: row for row, text in enumerate(dict.fromkeys(texts))}
        reading = self.tokenizer, self.context, too_long or self.too_long, prompt
        passages = cut_passages(list(distinct), *reading)
        skip = np.int32(self.prompts.unpooled(prompt, self.tokenizer))

        def run(batch: Padded) -> jax.Array:
            return self._apply(self.params, batch.tokens, batch.positions, unpooled=skip)

        vectors = _mean_over(passages, run, self.context)
        if self.network.head.unit_length and self.layer is None:
            vectors = unit_length(vectors)
        return vectors.astype(np.float32)[[distinct[text] for text in texts]]

    def evaluate(self, data: Source, text_field: str = "", too_long: str = "") -> Agreement:
        """Correlates its cosines with the scores of pairs."""
        model = dataclasses.replace(self, too_long=too_long) if too_long else self
        return evaluate_similarity(model, data, text_field)

    @functools.cached_property
    def digest(self) -> str:
        """An index stores this, and beside it the prompts and `too_long`."""
        reading = self.tokenizer.digest, self.context, self.network.head.pooling
        digest = hashlib.sha256(repr(reading).encode())
        digest.update(b"" if self.layer is None else f"layer {self.layer}".encode())
        for leaf in jax.tree.leaves(self.stored_params or self.params):
            digest.update(np.asarray(leaf).tobytes())
        return digest.hexdigest()

    @functools.cached_property
    def _apply(self) -> Callable[..., jax.Array]:
        if self.layer is None:
            return compiled(self.network)
        return jax.jit(self._pool_layer)

    def _pool_layer(
        self, params: Any, tokens: jax.Array, positions: jax.Array, unpooled: jax.Array
    ) -> jax.Array:
        """As in `transformers`' `hidden_states`, the last layer comes after any final norm."""
        body, head = self.network.body, self.network.head
        read = apply(body, params["body"], tokens, positions, method="read")
        last = read.final if isinstance(body, Encoder | Decoder) else read.layers[-1]
        layers = [*read.layers[:-1], last]
        require(
            self.layer in range(-len(layers), len(layers)),
            f"{self.name} has no layer {self.layer}. Give one from 0, its embeddings, to "
            f"{len(layers) - 1}.",
        )
        x = layers[self.layer or 0]
        lengths = {own.shape[1]: own for own in (read.positions, positions)}
        require(x.shape[1] in lengths, "That layer lies between two downsamplings. Give another.")
        real = lengths[x.shape[1]] >= (0 if head.pooling == "last" else unpooled)
        pooling = SentenceHead(pooling=head.pooling)
        return apply(pooling, params.get("head", {}), x, real, False, None)


def separator_for(texts: Sequence[str], network: Headed, tokenizer: Tokenizer) -> int | None:
    """The token after which a pair's second text begins, if this network marks that text."""
    if getattr(network.body, "segments", 0) < 2 or not any(isinstance(t, TwoTexts) for t in texts):
        return None
    _, between, _, is_marked = tokenizer.pair_frame
    return between[-1] if is_marked and between else None


def _mean_over(passages: Passages, run: Callable[[Padded], jax.Array], context: int) -> np.ndarray:
    """Of what `run` gives for each text's passages."""
    counts, totals = np.bincount(passages.owners), np.zeros(0)
    for rows, batch in buckets(passages.tokens, BATCH_TOKENS, context):
        found = np.asarray(run(batch))[: len(rows)]
        if not totals.size:
            totals = np.zeros((len(counts), found.shape[1]))
        np.add.at(totals, passages.owners[rows], found)
    return totals / counts[:, None]
