import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lm.data import Corpus, TrainingWindows, ValidationWindows, tokenize_corpus
from lm.data.batches.examples import document_batches
from lm.data.batches.windows import permute
from lm.text.plain import WordTokenizer

WORDS = [f"w{i}" for i in range(240)]
TOKENIZER = WordTokenizer(WORDS)  # Each word occurs once, so a token tells its place.
BOS, EOS, ROWS = TOKENIZER.bos_id, TOKENIZER.eos_id, np.arange(4)


def store(split):
    lines = np.split(np.array(WORDS), [1, 8, 10, 50, 57, 150, 151])
    return tokenize_corpus(Corpus.from_text("\n".join(map(" ".join, lines)), split), TOKENIZER)


@given(st.integers(1, 3000), st.integers(0, 100))
def test_permute_is_a_permutation(size, seed):
    assert sorted(permute(np.arange(size), size, np.random.default_rng(seed))) == list(range(size))


def test_permute_shuffles():
    order = permute(np.arange(5000), 5000, np.random.default_rng(0))
    assert abs(np.corrcoef(order, np.arange(5000))[0, 1]) < 0.05
    assert abs(np.corrcoef(order[1:], order[:-1])[0, 1]) < 0.05


@pytest.mark.parametrize("carry", [False, True])
def test_one_pass_predicts_each_token_once(carry):
    data = TrainingWindows(store("file"), BOS, 4, 6, carry)
    for epoch in range(2):
        targets = [data.batch(10 * epoch + cursor, 0, ROWS).targets for cursor in range(10)]
        assert sorted(np.ravel(targets)) == list(range(3, 243))


@pytest.mark.parametrize("carry", [False, True])
def test_hosts_read_parts_of_one_batch_which_the_seed_and_shuffle_change(carry):
    data = TrainingWindows(store("file"), BOS, 4, 7, carry, seed=1, restart_every=3)
    for cursor in range(12):
        whole, part = data.batch(cursor, 0, ROWS), data.batch(cursor, 0, ROWS[2:])
        np.testing.assert_array_equal(np.array(whole)[:, 2:], part)
    assert not np.array_equal(whole, data.batch(cursor, 1, ROWS))
    assert not np.array_equal(
        whole.targets, TrainingWindows(data.store, BOS, 4, 7, carry).batch(cursor, 0, ROWS).targets
    )


@pytest.mark.parametrize("split", ["file", "lines"])
def test_carried_rows_go_on_where_they_stopped(split):
    data = TrainingWindows(store(split), BOS, 4, 7, True, restart_every=5 * (split == "file"))
    inputs, targets, positions = np.concatenate([data.batch(c, 0, ROWS) for c in range(40)], -1)
    starts = positions[:, 1:] == 0
    assert (inputs[:, 1:] == np.where(starts, BOS, targets[:, :-1])).all()
    assert (starts | (np.diff(positions) == 1)).all()
    if split == "lines":
        assert (starts == (targets[:, :-1] == EOS)).all()
    else:
        assert positions.max() == 5 * 7 - 1


@given(st.integers(1, 5), st.integers(1, 300), st.booleans())
def test_validation_counts_each_token_once(rows, context, carry):
    data = ValidationWindows(store("lines"), BOS, rows, context, carry)
    batches = [data.batch(cursor, 0, np.arange(rows)) for cursor in range(len(data))]
    inputs, targets, positions = np.concatenate(batches, -1)
    tokens = store("lines").read(0, 1000)
    np.testing.assert_array_equal(targets[positions >= 0], tokens)
    previous = np.roll(tokens, 1)
    np.testing.assert_array_equal(inputs[positions >= 0], np.where(previous == EOS, BOS, previous))


@given(st.integers(1, 3), st.sampled_from([7, 16, 40, 64, 100]))
def test_an_epoch_of_buckets_predicts_each_token_once_within_the_budget(rows, context):
    data, pairs, shapes = document_batches(store("lines"), BOS, rows, context), [], set()
    for cursor in range(len(data), 2 * len(data)):
        every_row = np.arange(data.rows_in(cursor, 0))
        inputs, targets, positions = whole = np.array(data.batch(cursor, 0, every_row))
        np.testing.assert_array_equal(data.batch(cursor, 0, every_row[-1:]), whole[:, -1:])
        assert inputs.size <= rows * context
        pairs += zip(inputs[positions >= 0], targets[positions >= 0], strict=True)
        shapes.add(inputs.shape)
    tokens = store("lines").read(0, 1000)
    previous = np.roll(tokens, 1)
    assert sorted(pairs) == sorted(
        zip(np.where(previous == EOS, BOS, previous), tokens, strict=True)
    )
    assert len(shapes) <= 3
