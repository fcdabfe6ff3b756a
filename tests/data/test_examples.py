import itertools

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from lm.data.batches.examples import ExampleBatches, bucket_boundaries

LENGTHS = st.lists(st.integers(1, 12), min_size=1, max_size=30).map(np.array)


@given(LENGTHS, st.integers(1, 4))
def test_no_other_lengths_pad_less(lengths, count):
    def padded(edges):
        return sum(min(edge for edge in edges if edge >= length) for length in lengths)

    others = itertools.combinations_with_replacement(range(1, 13), count - 1)
    found = bucket_boundaries(lengths, count)
    assert len(found) <= count
    assert padded(found) == min(padded([*edges, lengths.max()]) for edges in others)


@given(LENGTHS, st.integers(1, 4), st.sampled_from([0, 24]))
def test_an_epoch_holds_each_example_once_whichever_host_reads_it(lengths, rows, tokens):
    data, seen = ExampleBatches(lengths, lambda *given: given, rows, tokens), []
    for cursor in range(len(data), 2 * len(data)):
        every_row = np.arange(data.rows_in(cursor, 0))
        indices, length = data.batch(cursor, 0, every_row)
        assert data.batch(cursor, 0, every_row[1::2])[0].tolist() == indices[1::2].tolist()
        assert len(indices) % rows == 0
        assert len(indices) == rows or len(indices) * length <= tokens
        assert lengths[indices[indices >= 0]].max() <= length
        seen += indices[indices >= 0].tolist()
    assert sorted(seen) == list(range(len(lengths)))
