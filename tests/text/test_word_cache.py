import collections
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lm.text import ByteTokenizer, fit, fit_tokenizer
from lm.text.plain import TermTokenizer, WordCache, WordTokenizer

# Words that differ only around the edges of the cache's two halves, or in zero bytes.
words = st.builds(
    lambda size, end: "a" * size + end,
    st.sampled_from([0, 6, 7, 8, 14, 15, 16, 40]),
    st.text("aB\0\x1c\xa0é.", max_size=2),
)
texts = st.lists(words | st.sampled_from(" \t\n\v\f\r")).map(" ".join)


@given(st.lists(texts), st.sampled_from([1, 1000]))
def test_the_cache_answers_as_its_source_does(batches, size):
    numbers = {}

    def source(words):
        return np.array([numbers.setdefault(word, len(numbers)) for word in words], np.int32)

    cache = WordCache(source, size)
    for text in map(str.encode, batches * 2):
        assert cache.look_up([text])[0].tolist() == source(text.split()).tolist()


def test_a_short_word_is_asked_for_once():
    asked = []
    cache = WordCache(lambda words: asked.extend(words) or np.ones(len(words)), 1000)
    for _ in range(3):
        cache.look_up([b"to be", b"fifteen_letters"])
    assert asked == [b"to", b"be", b"fifteen_letters"]


@pytest.mark.parametrize("kind", [WordTokenizer, TermTokenizer, None])
@given(st.lists(texts, min_size=1), st.lists(words.filter(bool), unique=True), st.booleans())
def test_encoding_in_bulk_equals_one_by_one(kind, chunks, vocabulary, lowercase):
    tokenizer = kind(vocabulary, lowercase) if kind else ByteTokenizer(lowercase)
    ids, lengths = tokenizer.bulk_encoder()(chunks, [True] * len(chunks))
    found = [part.tolist() for part in np.split(ids, lengths.cumsum()[:-1])]
    assert found == [tokenizer.encode(chunk).tolist() for chunk in chunks]
    assert lengths.sum() == len(ids)


@given(st.lists(texts), st.sampled_from([1, 1000]), st.integers(1, 3))
def test_words_counted_through_the_cache_rank_as_a_counter_ranks_them(chunks, size, min_count):
    chunks = [*chunks, "x x x"]
    counts = collections.Counter(word for chunk in chunks for word in chunk.encode().split())
    ranked = sorted((-n, word.decode()) for word, n in counts.items() if n >= min_count)
    with mock.patch.multiple(fit, CACHED_WORDS=size, CHARACTERS_AT_ONCE=50):
        tokenizer = fit_tokenizer(chunks, 0, "words", min_count=min_count)
    assert list(tokenizer.tokens[3:]) == [word for _, word in ranked]
