"""Lays sentences of words out as rows of tokens, and keeps track of where each word went."""

import bisect
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from lm.data.batches.buckets import bucket_length
from lm.errors import require
from lm.text import Tokenizer

ROW = 128  # Short sentences share rows of this many tokens, so that little is padding.
BATCH_TOKENS = 1024


class WordRow(NamedTuple):
    """One or more windows on sentences. Each array is `[T]`, or in a batch `[B, T]`."""

    tokens: np.ndarray
    positions: np.ndarray  # In the window, and -1 on padding.
    # Words are numbered through all the sentences. These are -1 on the frame and on padding.
    owners: np.ndarray  # The word that a token is a piece of.
    tagged: np.ndarray  # The word whose tag is read off at a token. Each is so in one place only.


def word_windows(
    sentences: Sequence[Sequence[str]], tokenizer: Tokenizer, context: int, last: bool = False
) -> Iterator[WordRow]:
    """Each sentence in its frame or, if that is over `context` tokens, in windows that overlap.

    A word's tag is at its first piece, or with `last` at its last, where a decoder has seen it all.
    """
    before, after = tokenizer.frame
    room = context - len(before) - len(after)
    require(room >= 2, f"data.context is {context}, which leaves no room for words. Raise it.")

    @functools.cache
    def encode(word: str) -> list[int]:
        # A tokenizer may drop a word whole, such as a zero-width space, and it still needs a tag.
        nothing = tokenizer.eos_id if tokenizer.unk_id is None else tokenizer.unk_id
        return tokenizer.encode(" " + word).tolist() or [nothing]

    first = 0
    for words in sentences:
        pieces = list(map(encode, words))
        if sum(map(len, pieces)) > room:
            pieces = [ids[: room // 2] for ids in pieces]
        for seen, core in _spans([0, *itertools.accumulate(map(len, pieces))], room):
            columns = [(id, -1, -1) for id in before]
            for word in seen:
                place = (len(pieces[word]) - 1 if last else 0) if word in core else -1
                columns += [
                    (id, first + word, first + word if index == place else -1)
                    for index, id in enumerate(pieces[word])
                ]
            columns += [(id, -1, -1) for id in after]
            tokens, owners, tagged = np.array(columns, np.int32).T
            yield WordRow(tokens, np.arange(len(tokens), dtype=np.int32), owners, tagged)
        first += len(words)


def pack(windows: Sequence[WordRow], length: int) -> list[WordRow]:
    """Rows of `length`, each window going where it leaves the least room. All must fit in one."""
    rows: list[list[WordRow]] = []
    spare: list[list[int]] = [[] for _ in range(length + 1)]  # The rows, by the room left in them.
    for window in windows:
        size = len(window.tokens)
        room = next((room for room in range(size, length) if spare[room]), length)
        if room == length:
            spare[length].append(len(rows))
            rows.append([])
        index = spare[room].pop()
        rows[index].append(window)
        spare[room - size].append(index)
    return [_joined(row, length) for row in rows]


def packed_batches(windows: Sequence[WordRow], context: int) -> Iterator[WordRow]:
    """At most two shapes: one for the windows that fit a usual row, and one for the others."""
    short, long = ([w for w in windows if (len(w.tokens) <= ROW) == fits] for fits in (True, False))
    for group in filter(None, (short, long)):
        sizes = [len(window.tokens) for window in group]
        rows = pack(group, min(bucket_length(max(min(sum(sizes), ROW), *sizes)), context))
        count = min(max(BATCH_TOKENS // len(rows[0].tokens), 1), len(rows))
        rows += [_joined([], len(rows[0].tokens))] * (-len(rows) % count)
        for first in range(0, len(rows), count):
            yield WordRow(*np.stack(rows[first : first + count], 1))


def _joined(windows: Sequence[WordRow], length: int) -> WordRow:
    row = np.full((len(WordRow._fields), length), -1, np.int32)
    filled = np.concatenate([row[:, :0], *windows], axis=1)
    row[0], row[:, : filled.shape[1]] = 0, filled
    return WordRow(*row)


def _spans(ends: Sequence[int], room: int) -> Iterator[tuple[range, range]]:
    """The words that each window holds, and those that it tags: the ones nearest its middle.

    `ends[n]` is the number of tokens in the first `n` words.
    """
    count, done = len(ends) - 1, 0
    while done < count:
        start = bisect.bisect_left(ends, min(ends[done] - room // 4, ends[-1] - room))
        stop = bisect.bisect_right(ends, ends[start] + room) - 1
        inner = bisect.bisect_right(ends, ends[start] + room - room // 4) - 1
        core = range(done, count if stop == count else max(inner, done + 1))
        yield range(start, stop), core
        done = core.stop
