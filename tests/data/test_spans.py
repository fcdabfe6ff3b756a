import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lm.data import Corpus, TrainingWindows, tokenize_corpus
from lm.data.batches.spans import SpanBatches, corrupt, span_counts
from lm.errors import UserError
from lm.text import ByteTokenizer, load_tokenizer
from lm.text.plain import WordTokenizer
from lm.text.wrappers import WithSentinels
from support import made_up_prose


@given(st.integers(2, 200), st.floats(0.01, 0.99), st.floats(1, 10), st.integers(0, 99))
def test_putting_the_spans_back_gives_the_text(length, rate, mean_span, seed):
    hidden, spans = span_counts(length, rate, mean_span)
    sentinels = list(range(1000, 1000 + spans))
    source, target = corrupt(np.arange(length), hidden, sentinels, np.random.default_rng(seed))
    parts = {part[0]: part[1:] for part in np.split(target, np.flatnonzero(target >= 1000))[1:]}
    assert list(parts) == sentinels == source[source >= 1000].tolist()
    assert all(map(len, parts.values()))
    assert (np.diff(np.flatnonzero(source >= 1000)) > 1).all()  # Or two spans would be one.
    assert [id for token in source for id in parts.get(token, [token])] == list(range(length))
    assert (len(source), len(target)) == (length - hidden + spans, hidden + spans)


def test_the_counts_are_those_of_t5():
    hidden, spans = span_counts(568, 0.15, 3.0)
    assert (568 - hidden + spans + 1, hidden + spans + 1) == (512, 114)  # With the end token.
    with pytest.raises(UserError, match="rate"):
        span_counts(568, 1.0, 3.0)


def test_a_row_does_not_depend_on_the_host_that_asks():
    store = tokenize_corpus(Corpus.from_text(made_up_prose(20)), ByteTokenizer())
    batches = SpanBatches(TrainingWindows(store, 1, 4, 30), 6, [300, 301], ([], [2]), ([1], [2]))
    whole, part = (batches.batch(3, 0, np.array(rows)) for rows in ([0, 1, 2, 3], [1, 3]))
    for every, some in zip(whole, part, strict=True):
        np.testing.assert_array_equal(every[[1, 3]], some)
    assert (whole.inputs[:, :2] == [1, 300]).all()
    assert (whole.targets[:, -1] == 2).all()


@pytest.mark.parametrize("inner", [ByteTokenizer(), WordTokenizer(["a", "b"])])
def test_sentinels_are_read_written_and_saved(tmp_path, inner):
    WithSentinels(inner, 2).save(tmp_path)
    tokenizer, text = load_tokenizer(tmp_path), "a <extra_id_1> b <extra_id_0>"
    ids = tokenizer.encode(text)
    assert ids[ids >= inner.vocab_size].tolist() == [inner.vocab_size + 1, inner.vocab_size]
    assert tokenizer.decode(ids) == text
    assert tokenizer.encode("<extra_id_2>").tolist() == inner.encode("<extra_id_2>").tolist()
