"""From a config's `data` and `tokenizer` to corpora, pairs of texts and token stores."""

import contextlib
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, filterfalse
from typing import Any, NamedTuple

from ml_collections import FrozenConfigDict

from lm import storage
from lm.config.specs import defaults
from lm.data import Corpus, TokenStore, tokenize_corpus
from lm.data.download import data_path
from lm.data.formats.files import Source, find_files, stamp
from lm.data.formats.hub import HubSplit, is_on_hub
from lm.data.mix import sources_of
from lm.data.parallel import Pairs, read_pairs
from lm.errors import UserError, require
from lm.problem.protocol import Setup, Splits
from lm.problem.splits import split
from lm.saved.directory import DATA_PATHS
from lm.saved.loading import open_stored
from lm.text import Tokenizer, fit_tokenizer

NAMED = "data:"  # As in `data:ptb/valid.txt`, a file under $LM_DATA_DIR.
PYTHON_DOCS = "data:python-docs"
LARGE_BYTES = 2_000_000  # Of files that take some seconds to read and to tokenize.
FETCHED_BYTES = 6  # For a token: large vocabularies reach five, and a tenth is held out.

_log = logging.getLogger(__name__)

TARGETS = ("data.train_targets", "data.valid_targets")
RUNNING_TEXT = ("data.carry", "data.buckets")  # How a language model's text is cut into rows.


class Corpora(Splits[Corpus]):
    @property
    def digests(self) -> dict[str, str]:
        return {"train": self.train.summary.digest, "valid": self.valid.summary.digest}


class Tokens(NamedTuple):
    tokenizer: Tokenizer
    train: TokenStore
    valid: TokenStore
    per_epoch: int  # With subword regularisation, `train` holds the corpus several times.


def is_large(data: FrozenConfigDict) -> bool:
    names = [name for name in [data.train, *sources_of(data.mix)] if name not in ("", PYTHON_DOCS)]
    sizes = (stamp(file)[0] for name in names for file in find_files(located(name)))
    return any(map(is_on_hub, names)) or sum(sizes) > LARGE_BYTES


def data_names(data: Mapping[str, Any]) -> list[str]:
    """All that the section `data` of a config names."""
    keys = (key.removeprefix("data.") for key in DATA_PATHS if key != "data.mix")
    names = [*(str(data.get(key, "")) for key in keys), *sources_of(data.get("mix", ""))]
    return [name for name in names if name not in ("", PYTHON_DOCS)]


def data_files(data: Mapping[str, Any]) -> Iterator[storage.PathLike]:
    """Those of `data_names`, found with no use of the network. The Hub's are left out."""
    for name in filterfalse(is_on_hub, data_names(data)):
        with contextlib.suppress(UserError):  # To a user's own problem, it may be no path.
            yield from [name] if storage.is_remote(name) else find_files(located(name))


def open_corpora(setup: Setup) -> Corpora:
    setup.refuse("This kind of model", "data.mix")
    require(setup.data.train, "There is no text to train on. Add --config.data.train=FILE.")
    return open_sources(setup, [setup.data.train])[0]


def open_sources(setup: Setup, names: Sequence[str]) -> list[Corpora]:
    """Each one with its own held-out part, or else with `data.valid`. All are read in one way."""
    data, settings = setup.data, dict[str, Any]()
    setup.refuse("A model of plain text", *TARGETS, "data.label_field")
    require(data.hub_tokens >= -1, "data.hub_tokens must be a number of tokens, 0 or -1.")
    tokens = data.hub_tokens or max(setup.steps, 0) * setup.batch_size * data.context or -1
    if any(map(is_on_hub, names)):
        settings["data.hub_tokens"] = tokens
    trains = [_open(name, data.split, data.text_field, data.markers, tokens) for name in names]
    if len({train.split for train in trains}) > 1:  # As in a folder of both text and records.
        trains = [_open(name, "file", data.text_field, data.markers, tokens) for name in names]
    documents, markers = trains[0].split, trains[0].markers
    settings |= {"data.split": documents, "data.markers": markers}
    valid = _open(data.valid, documents, data.text_field, markers) if data.valid else None
    return [split(setup, train, valid, Corpora, settings=settings) for train in trains]


def tokenize(setup: Setup, corpora: Corpora, tokenizer: Tokenizer | None = None) -> Tokens:
    """Fits a tokenizer to the training text, unless one is given. Tokens come from the cache."""
    sampling, samples = setup.tokenizer.sampling, setup.tokenizer.samples
    require(0 <= sampling <= 1, f"tokenizer.sampling must be from 0 to 1, not {sampling}.")
    require(samples >= 1, f"tokenizer.samples must be at least 1, not {samples}.")
    tokenizer = tokenizer or corpus_tokenizer(setup, corpora.train)
    samples = samples if sampling else 1
    train = tokenize_corpus(corpora.train, tokenizer, sampling, samples, setup.seed)
    return Tokens(
        tokenizer, train, tokenize_corpus(corpora.valid, tokenizer), len(train) // samples
    )


def require_a_batch(corpora: Corpora, tokens: Tokens, rows: int, length: int) -> None:
    require(
        tokens.per_epoch >= rows * length,
        f"{corpora.train} is too short: it has {tokens.per_epoch:,} tokens, and a batch takes "
        f"{rows} x {length}. Add text, or lower train.batch_size or data.context.",
    )


def corpus_tokenizer(setup: Setup, corpus: Corpus) -> Tokenizer:
    """That of `config.tokenizer`, fitted to a corpus."""
    size = corpus.summary.bytes
    if not setup.tokenizer.source:
        _log.info("Fitting a %s tokenizer to %s bytes.", setup.tokenizer.kind, f"{size:,}")
    return fit_to(setup, chain.from_iterable(bulk.texts for bulk in corpus.chunks_in_bulk()), size)


def new_tokenizer(setup: Setup, texts: Sequence[str]) -> Tokenizer:
    """That of `config.tokenizer`, fitted to texts in memory."""
    return fit_to(setup, texts, sum(len(text.encode()) for text in texts))


def located(source: Source) -> Source:
    """`source`, or the file that a name such as `data:ptb/valid.txt` stands for."""
    named = isinstance(source, str) and source.startswith(NAMED)
    return data_path(str(source).removeprefix(NAMED)) if named else source


def first_of(source: str) -> Source:
    """`located`, for a look at how the data begins. Of the Hub's files it fetches only one."""
    return HubSplit.named(source).fetch(1) if is_on_hub(source) else located(source)


def fit_to(setup: Setup, texts: Iterable[str], size: int) -> Tokenizer:
    if source := setup.tokenizer.source:
        tokenizer = open_stored(source).tokenizer
        if tokenizer is None:
            raise UserError(f"{source} has no tokenizer. Give another tokenizer.source.")
        return tokenizer
    settings = {key: setup.tokenizer[key] for key in defaults(fit_tokenizer)}
    return fit_tokenizer(texts, size, **settings)


def _open(source: str, split: str, text_field: str, markers: str, tokens: int = -1) -> Corpus:
    if source == PYTHON_DOCS:
        from pydoc_data.topics import topics

        # Some topics repeat others, and a repeat in the held-out tenth would flatter the model.
        paragraphs = dict.fromkeys(p for text in topics.values() for p in text.split("\n\n"))
        return Corpus.from_text("\n\n".join(paragraphs), split, "Python's help topics", markers)
    if is_on_hub(source) and tokens > 0:
        shards = HubSplit.named(source).fetch_text(
            tokens * FETCHED_BYTES, lambda first: Corpus(first, "file", text_field).summary.bytes
        )
        return Corpus(shards, split, text_field, markers, name=source)
    return Corpus(located(source), split, text_field, markers)


def open_parallel(setup: Setup, reader: Callable[..., Pairs] = read_pairs) -> Splits[Pairs]:
    """Sources and targets, or prompts and responses."""
    data = setup.data
    require_data(data, "pairs")
    setup.refuse("A model of pairs", "tokenizer.sampling")
    fields = data.text_field, data.label_field
    train = reader(located(data.train), located(data.train_targets), *fields)
    fields = train.fields if any(train.fields) else fields
    settings = {"data.text_field": fields[0], "data.label_field": fields[1]}
    valid = (
        reader(located(data.valid), located(data.valid_targets), *fields) if data.valid else None
    )
    return split(setup, train, valid, settings=settings)


def require_data(data: FrozenConfigDict, examples: str) -> None:
    require(not data.mix, f"data.mix is for plain text. Give the {examples} as data.train.")
    require(data.train, f"There are no {examples} to train on. Add --config.data.train=FILE.")
    require(data.valid or not data.valid_targets, "data.valid_targets needs data.valid too.")
