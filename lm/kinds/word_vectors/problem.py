"""Word vectors from a corpus."""

import dataclasses
import functools
import math
from typing import Any

import numpy as np

from lm.config import build
from lm.data import TrainingWindows, ValidationWindows
from lm.data.batches.word2vec import WordWindows, count_words
from lm.errors import UserError, require
from lm.inference.vectors import WordVectors
from lm.problem.corpora import RUNNING_TEXT, Corpora, open_corpora, tokenize
from lm.problem.protocol import Plan, Problem, Setup, Start, Summary
from lm.saved.stored import Contents, Stored
from lm.saved.vectors import embedding_table

# Each step updates the whole table, so batches are large: as large as leaves this many to an epoch.
BATCHES_PER_EPOCH = 150
SMALLEST_BATCH, LARGEST_BATCH = 8, 4096


class WordEmbedding(Problem):
    def inherit(self, setup: Setup, origin: Stored) -> dict[str, Any]:
        require(
            origin.made_by(self),
            f"{origin.name} is not a word2vec run, so word2vec cannot start from it.",
        )
        return {}

    def read(self, setup: Setup) -> Corpora:
        data = setup.data
        build(setup.model, vocab_size=1)
        for key in ("window", "noise"):
            require(data[key] >= 1, f"data.{key} must be at least 1, not {data[key]}.")
        require(0 <= data.subsample < 1, "data.subsample must be at least 0 (none) and below 1.")
        require(
            data.context >= 4 * data.window,
            f"No window reaches beyond its row of data.context={data.context} words. Raise that "
            f"to {4 * data.window} or more, or lower data.window.",
        )
        setup.refuse("word2vec", *RUNNING_TEXT)
        corpora = open_corpora(setup)
        rows = corpora.train.summary.words / (data.context * BATCHES_PER_EPOCH)
        rows = 2 ** round(math.log2(min(max(rows, SMALLEST_BATCH), LARGEST_BATCH)))
        settings = {**corpora.settings, "train.batch_size": setup.batch_size or rows}
        return dataclasses.replace(corpora, settings=settings)

    def plan(self, setup: Setup, data: Corpora, start: Start) -> Plan:
        tokenizer, train, valid, per_epoch = tokenize(setup, data, start.tokenizer)
        counts = count_words(train, tokenizer)
        require(
            np.count_nonzero(counts) > 1,
            f"{data.train} has under two known words. Add text, or lower tokenizer.min_count.",
        )
        rows, settings = setup.batch_size, setup.data
        require(rows >= 1, "train.batch_size must be 0 (fit the corpus) or more.")
        sampled = functools.partial(
            WordWindows,
            counts=counts,
            window=settings.window,
            subsample=settings.subsample,
            noise=settings.noise,
        )
        shape = tokenizer.bos_id, rows, settings.context
        return Plan(
            build(setup.model, vocab_size=tokenizer.vocab_size),
            sampled(TrainingWindows(train, *shape, seed=setup.seed), seed=setup.seed),
            sampled(ValidationWindows(valid, *shape)),
            per_epoch / (rows * settings.context),
            tokenizer,
            params=start.origin and start.origin.params,
        )

    def load(self, stored: Stored) -> WordVectors:
        return embedding_table(stored)

    def embedder(self, stored: Stored) -> WordVectors:
        return self.load(stored)

    def summary(self, model: WordVectors, data: Corpora) -> Summary:
        # The commonest words are dull, and the rarest are ill learned.
        word = model.words[min(len(model.words) // 10, 500)]
        near = " ".join(neighbour.word for neighbour in model.neighbours(word))
        figures = {"words": len(model.words), "parameters": model.parameters}
        return Summary("in validation", figures, "embed --neighbours=WORD", f"{word}: {near}")


def contents(model: WordVectors) -> Contents:
    raise UserError(
        f"{model.name} is a table of word vectors. Write it with lm.export(model, FILE)."
    )
