"""Word vectors from a corpus."""

import functools
import math

import numpy as np
from ml_collections import ConfigDict

from lm.config import build
from lm.data import TrainingWindows, ValidationWindows
from lm.data.batches.word2vec import WordWindows, count_words
from lm.errors import require
from lm.experiment.preparing.corpora import Corpora, open_corpora, tokenize
from lm.experiment.preparing.keys import RUNNING_TEXT, refuse_keys
from lm.experiment.problems.protocol import Descent, Prepared, Start, Summary
from lm.experiment.stored import Stored
from lm.experiment.vectors import embedding_table
from lm.inference.kinds.word_vectors import WordVectors

# Each step updates the whole table, so batches are large: as large as leaves this many to an epoch.
BATCHES_PER_EPOCH = 150
SMALLEST_BATCH, LARGEST_BATCH = 8, 4096


class WordEmbedding:
    def adopt(self, config: ConfigDict, origin: Stored) -> None:
        require(
            origin.made_by("WordEmbedding"),
            f"{origin.name} is not a word2vec run, so word2vec cannot start from it.",
        )

    def open(self, config: ConfigDict) -> Corpora:
        data = config.data
        build(config.model, vocab_size=1)
        for key in ("window", "noise"):
            require(data[key] >= 1, f"data.{key} must be at least 1, not {data[key]}.")
        require(0 <= data.subsample < 1, "data.subsample must be at least 0 (none) and below 1.")
        require(
            data.context >= 4 * data.window,
            f"No window reaches beyond its row of data.context={data.context} words. Raise that "
            f"to {4 * data.window} or more, or lower data.window.",
        )
        refuse_keys(config, "word2vec", *RUNNING_TEXT)
        corpora = open_corpora(config)
        if not config.train.batch_size:
            rows = corpora.train.summary.words / (data.context * BATCHES_PER_EPOCH)
            rows = min(max(rows, SMALLEST_BATCH), LARGEST_BATCH)
            config.train.batch_size = 2 ** round(math.log2(rows))
        return corpora

    def prepare(self, config: ConfigDict, data: Corpora, start: Start) -> Prepared:
        tokenizer, train, valid, per_epoch = tokenize(config, data, start.tokenizer)
        counts = count_words(train, tokenizer)
        require(
            np.count_nonzero(counts) > 1,
            f"{data.train} has under two known words. Add text, or lower tokenizer.min_count.",
        )
        rows, settings = config.train.batch_size, config.data
        require(rows >= 1, "train.batch_size must be 0 (fit the corpus) or more.")
        sampled = functools.partial(
            WordWindows,
            counts=counts,
            window=settings.window,
            subsample=settings.subsample,
            noise=settings.noise,
        )
        shape = tokenizer.bos_id, rows, settings.context
        descent = Descent(
            build(config.model, vocab_size=tokenizer.vocab_size),
            sampled(TrainingWindows(train, *shape, seed=config.seed), seed=config.seed),
            sampled(ValidationWindows(valid, *shape)),
            per_epoch / (rows * settings.context),
            start.origin and start.origin.params,
        )
        return Prepared(tokenizer, {}, descent)

    def restore(self, stored: Stored) -> WordVectors:
        return embedding_table(stored)

    def summary(self, model: WordVectors, data: Corpora) -> Summary:
        # The commonest words are dull, and the rarest are ill learned.
        word = model.words[min(len(model.words) // 10, 500)]
        near = " ".join(neighbour.word for neighbour in model.neighbours(word))
        figures = {"words": len(model.words), "parameters": model.parameters}
        return Summary("in validation", figures, "embed --neighbours=WORD", f"{word}: {near}")
