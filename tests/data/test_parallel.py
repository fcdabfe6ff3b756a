import csv
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lm.data import Pairs, read_pairs
from lm.data.batches.parallel import bucket_by_length, parallel_batches
from lm.data.parallel import read_sources
from lm.errors import UserError
from support import data_file

PAIRS = [("Ein Hund, der rennt.", "A dog that runs."), ('Er sagt "ja".', 'He says "yes".')]


def texts(pairs):
    return [row[:2] for row in pairs.rows]


def write_table(path, rows, **dialect):
    with path.open("w", newline="") as file:
        csv.writer(file, **dialect).writerows(rows)
    return path


@pytest.mark.parametrize("odd", ["\t", "\xa0", "\u2028", "\x85", "\f"])
def test_only_a_line_feed_ends_a_line(tmp_path, odd):
    (tmp_path / "de").write_text(f"ein{odd}Hund\n\nzwei\r\n")
    (tmp_path / "en").write_text(f"a dog\nnothing\ntwo{odd}too")
    expected = [(f"ein{odd}Hund", "a dog"), ("", "nothing"), ("zwei", f"two{odd}too")]
    assert texts(read_pairs(tmp_path / "de", tmp_path / "en")) == expected
    table = write_table(tmp_path / "a.tsv", [("source", "target"), *expected], delimiter="\t")
    assert texts(read_pairs(table)) == expected


def test_files_of_different_lengths_are_refused_with_both_counts(tmp_path):
    (tmp_path / "de").write_text("a\nb\nc\n")
    (tmp_path / "en").write_text("a\nb\n")
    with pytest.raises(UserError, match=r"de has 3 lines, but .*en has 2"):
        read_pairs(tmp_path / "de", tmp_path / "en")


@pytest.mark.parametrize("name", ["a.tsv", "a.csv", "a.txt"])
@pytest.mark.parametrize("header", [[], [("de", "en")], [("German", "English")], [("Src", "Tgt")]])
def test_a_table_may_have_a_header(tmp_path, name, header):
    delimiter = "," if name == "a.csv" else "\t"
    path = write_table(tmp_path / name, [*header, *PAIRS], delimiter=delimiter)
    assert texts(read_pairs(path)) == PAIRS


@pytest.mark.parametrize("first", [("", "one"), ("eins", ""), ("12", "21")])
def test_the_first_pair_may_be_unlike_the_rest(tmp_path, first):
    rows = [first, *PAIRS]
    assert texts(read_pairs(write_table(tmp_path / "a.csv", rows))) == rows
    titled = write_table(tmp_path / "b.csv", [("My pairs", ""), ("de", "en"), *rows])
    assert texts(read_pairs(titled)) == rows


def test_a_list_of_words_keeps_its_first_row(tmp_path):
    words = [("Hund", "dog"), ("Katze", "cat"), ("Maus", "mouse")]
    assert texts(read_pairs(write_table(tmp_path / "a.csv", words))) == words


@pytest.mark.parametrize(
    "record",
    [
        lambda a, b: {"target": b, "id": "x1", "source": a},
        lambda a, b: {"id": 7, "de": a, "en": b},
        lambda a, b: {"translation": {"de": a, "en": b}},
        lambda a, b: {"summary": b, "article": a},
    ],
)
def test_the_sides_of_a_record_are_found(tmp_path, record):
    path = tmp_path / "a.jsonl"
    path.write_text("".join(json.dumps(record(*pair)) + "\n" for pair in PAIRS))
    assert texts(read_pairs(path)) == PAIRS
    assert read_sources(path).sources == [source for source, _ in PAIRS]


def test_fields_by_name_or_number_set_the_direction(tmp_path):
    backwards = [pair[::-1] for pair in PAIRS]
    named = write_table(tmp_path / "a.csv", [("de", "en"), *PAIRS])
    assert texts(read_pairs(named, text_field="en")) == backwards
    assert read_pairs(named, text_field="en").fields == ("en", "de")
    assert texts(read_pairs(write_table(tmp_path / "b.csv", PAIRS), None, "2", "1")) == backwards


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "just text\n", "holds no targets"),
        ("a.tsv", "a b\tc d\ne\tf\tg\nh i\tj k\n", "line 2: the row has 3 cells"),
        ("a.csv", "de,en,fr\nein Hund,a dog,un chien\n", "cannot tell which fields"),
        ("a.jsonl", '{"source": "a", "target": "b"}\n{"source": "c"}\n', "line 2.*'target'"),
        ("a.jsonl", '{"source": "a", "target": ["b"]}\n', "line 1.*'target'"),
        ("a.csv", "", "empty"),
    ],
)
def test_what_is_no_pair_is_refused(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(UserError, match=message):
        read_pairs(tmp_path / name)


def test_copies_of_a_source_are_held_out_together():
    sources = [str(number % 30) for number in range(60)]
    train, valid = Pairs.of(sources, sources).hold_out()
    assert (len(train), len(valid)) == (54, 6)
    assert set(train.sources).isdisjoint(valid.sources)


def test_an_epoch_holds_each_pair_once_within_the_budget():
    lengths = np.random.default_rng(0).integers(3, 40, 200)
    sources = [np.full(length, index) for index, length in enumerate(lengths)]
    targets = [np.array([0, index, index]) for index in range(200)]
    batches, seen = parallel_batches(sources, targets, batch_size=2, tokens=128), []
    for cursor in range(len(batches)):
        batch = batches.batch(cursor, 0, np.arange(batches.rows_in(cursor, 0)))
        real = batch.positions[:, 0] >= 0
        assert 64 < batch.source.size <= 128
        assert batch.targets.shape[1] == 2
        assert (batch.source[real, 0] == batch.targets[real, 0]).all()
        assert ((batch.source_positions >= 0).sum(1)[real] == lengths[batch.source[real, 0]]).all()
        seen += batch.source[real, 0].tolist()
    assert sorted(seen) == list(range(200))


@given(st.lists(st.integers(1, 100), max_size=60), st.integers(1, 500))
def test_few_shapes_hold_everything_once(lengths, budget):
    batches = list(bucket_by_length(dict(enumerate(lengths)), budget, longest=100))
    assert sorted(key for keys, _, _ in batches for key in keys) == list(range(len(lengths)))
    for keys, rows, width in batches:
        assert len(keys) <= rows
        assert max(lengths[key] for key in keys) <= width <= 100
        assert rows == 1 or rows * width <= budget


def test_one_long_source_does_not_widen_the_others():
    batches = bucket_by_length(dict(enumerate([10] * 100 + [3000])), 1024, longest=4096)
    assert {width for _, _, width in batches} == {16, 3008}


@pytest.mark.data
def test_multi30k_stays_aligned_despite_its_tabs():
    pairs = read_pairs(data_file("multi30k/train.de.gz"), data_file("multi30k/train.en.gz"))
    assert len(pairs) == 29_000
    assert sum("\t" in source or "\xa0" in source for source in pairs.sources) == 45


@pytest.mark.parametrize("beside", ["input", "context"])
def test_a_prompt_beside_an_input_is_an_instruction(tmp_path, beside):
    path = tmp_path / "a.jsonl"
    path.write_text(json.dumps({"prompt": "Reverse.", beside: "a b", "response": "b a"}))
    pairs = read_pairs(path)
    assert texts(pairs) == texts(read_pairs(path, None, *pairs.fields))
    assert texts(pairs) == [("Reverse.\n\na b", "b a")]
