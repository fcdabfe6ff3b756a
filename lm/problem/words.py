"""What taggers and parsers share: a network's output for each word, in training and in use."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from lm.data import ExampleBatches, Tagged
from lm.data.batches.word_rows import WordRow, pack, packed_batches, word_windows
from lm.data.words import split_words
from lm.models import SpellingEncoder
from lm.problem.bodies import Body, start_body
from lm.problem.protocol import Setup, Start
from lm.text import Tokenizer

SENTENCES_AT_ONCE = 4096
SHORTEST_EPOCH = 20  # In steps. A small file is read several times in one.
VALID_WORK = 1e12  # The most words times parameters that a run's closing figures read.

Sentences = Sequence[Sequence[str]]
Data = TypeVar("Data", bound=Tagged)


def start_word_body(setup: Setup, start: Start, train: Tagged) -> Body:
    body = start_body(setup, start, list(map(" ".join, train.words)))
    if not isinstance(body.network, SpellingEncoder):
        count_unknown(train, body.tokenizer, body.network)
    return body


def count_unknown(data: Tagged, tokenizer: Tokenizer, body: Any) -> int:
    """Unless `body` reads their characters too, words that are mostly unknown are refused."""
    texts = map(" ".join, data.words)
    if isinstance(body, SpellingEncoder):
        return sum(int(np.sum(tokenizer.encode(text) == tokenizer.unk_id)) for text in texts)
    return tokenizer.count_unknown(texts, f"the words of {data.name}")


def word_batches(
    setup: Setup,
    sentences: Sentences,
    tokenizer: Tokenizer,
    body: Any,
    collate: Callable[[np.ndarray, WordRow], Any],
) -> ExampleBatches:
    """Sentences share rows of `data.context` tokens, so all batches have one shape.

    `collate` makes a batch of the tokens as `body` takes them, and of the rows.
    """
    context = min(setup.data.context, body.context)
    windows = list(word_windows(sentences, tokenizer, context, body.causal))
    order = np.random.default_rng(setup.seed).permutation(len(windows))
    rows = np.stack(pack([windows[index] for index in order], context), 1)  # [fields, N, T]
    spelt = _spellings(body, sentences)

    def chosen(indices: np.ndarray, length: int) -> Any:
        batch = WordRow(*np.where(indices[:, None] >= 0, rows[:, indices], -1))
        return collate(np.maximum(_network_tokens(batch, spelt), 0), batch)

    lengths = np.full(rows.shape[1], context)
    return ExampleBatches(lengths, chosen, setup.batch_size, seed=setup.seed)


def affordable(valid: Data, parameters: int) -> tuple[Data, str]:
    """The sentences for a run's closing figures, and a caption that says how many they are."""
    words = np.cumsum(list(map(len, valid.words)))
    count = max(np.sum(words * parameters <= VALID_WORK), 1)
    caption = f"on {count:,} of the {len(words):,} validation sentences"
    return valid.select(np.arange(count) * len(words) // count), caption


def sentence_batches(
    inputs: Iterable[str | Sequence[str]], unit: str, size: int = SENTENCES_AT_ONCE
) -> Iterator[list[list[str]]]:
    """Each input is a list of words, or a text that `split_words` cuts into them."""
    inputs = [inputs] if isinstance(inputs, str) else inputs
    stream = (split_words(one, unit) if isinstance(one, str) else list(one) for one in inputs)
    while sentences := list(itertools.islice(stream, size)):
        yield sentences


def read_words(
    network: Callable[..., Any], body: Any, tokenizer: Tokenizer, sentences: Sentences, width: int
) -> np.ndarray:
    """`[N, width]`: for each word of all the sentences, its `network(tokens, positions)`."""
    windows = list(word_windows(sentences, tokenizer, body.context, body.causal))
    outputs = np.zeros((sum(map(len, sentences)), width), np.float32)
    spelt = _spellings(body, sentences)
    for batch in packed_batches(windows, body.context):
        found = network(_network_tokens(batch, spelt), batch.positions)
        outputs[batch.tagged[batch.tagged >= 0]] = np.asarray(found)[batch.tagged >= 0]
    return outputs


def _spellings(body: Any, sentences: Sentences) -> np.ndarray | None:
    """For a body that reads them, each word's characters, and last an empty row for no word."""
    words = itertools.chain(*sentences, [""])
    return body.spell(list(words)) if isinstance(body, SpellingEncoder) else None


def _network_tokens(rows: WordRow, spelt: np.ndarray | None) -> np.ndarray:
    if spelt is None:
        return rows.tokens
    return np.concatenate([rows.tokens[..., None], spelt[rows.owners]], -1)
