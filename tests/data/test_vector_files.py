import gzip

import numpy as np
import pytest

from lm.data.formats.vector_files import holds_vectors, read_vectors, write_vectors
from lm.errors import UserError

WORDS = ["the", "1990", "naïve", "10\xa0000", "猫", "#"]
VECTORS = np.random.default_rng(0).standard_normal((6, 4), np.float32) * np.float32(
    [1e-9, 1, 1, 1e9]
)


def read(tmp_path, content):
    (path := tmp_path / "vectors.txt").write_bytes(content.encode())
    words, vectors = read_vectors(path)
    return dict(zip(words, vectors.tolist(), strict=True))


@pytest.mark.parametrize("format", ["word2vec", "glove"])
@pytest.mark.parametrize("name", ["v.txt", "v.txt.gz"])
def test_what_is_written_comes_back_exactly(tmp_path, format, name):
    write_vectors(WORDS, VECTORS, tmp_path / name, format)
    words, vectors = read_vectors(tmp_path / name)
    assert words == WORDS and holds_vectors(tmp_path / name)
    np.testing.assert_array_equal(vectors, VECTORS)
    with (gzip.open if name.endswith(".gz") else open)(tmp_path / name, "rb") as file:
        assert (file.readline() == b"6 4\n") == (format == "word2vec")


@pytest.mark.peer
@pytest.mark.parametrize("format", ["word2vec", "glove"])
def test_gensim_reads_ours_and_we_read_its(tmp_path, format):
    keyed = pytest.importorskip("gensim.models").KeyedVectors
    write_vectors(WORDS, VECTORS, tmp_path / "ours.txt", format)
    theirs = keyed.load_word2vec_format(tmp_path / "ours.txt", no_header=format == "glove")
    assert theirs.index_to_key == WORDS
    theirs.save_word2vec_format(str(tmp_path / "theirs.txt"), write_header=format != "glove")
    words, vectors = read_vectors(tmp_path / "theirs.txt")
    assert words == WORDS
    np.testing.assert_array_equal(vectors, VECTORS)


@pytest.mark.parametrize(
    "content",
    [
        "2 2\na 1 2 \nb 3 4 \n",  # word2vec's own code ends each line with a space.
        "\ufeffa 1 2\r\n\r\nb 3.0 4e0",
        "a\t1\t2\nb\t3 4\n",
        "a 1 2\nb 3 4\na 5 6\n",
    ],
)
def test_ordinary_spellings(tmp_path, content):
    assert read(tmp_path, content) == {"a": [1, 2], "b": [3, 4]}


def test_a_word_may_hold_spaces_as_in_glove(tmp_path):
    assert list(read(tmp_path, "a 1 2\n. . . 3 4\nat x@y.z 5 6\n")) == ["a", ". . .", "at x@y.z"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "line 1: this is not a word"),
        ("Just some prose.\n", "line 1: this is not a word"),
        ("3 2\na 1 2\nb 3 4\n", "promises 3 vectors, and 2 follow"),
        ("a 1 2\nb 3\n", "line 2: there are 1 numbers"),
        ("a 1 2\nb 3 4 5\n", "line 2: there are 3 numbers"),
        ("a 1 2\n\nb nan 4\n", "line 3: a value is not a finite"),
        ("a 1 2\nb 1e99 4\n", "line 2: a value is not a finite"),
        ("a 1 2\nb 3,5 4\n", "line 2: a value is not a finite"),
    ],
)
def test_bad_files_are_refused_with_their_line(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, content)


def test_no_file_is_replaced(tmp_path):
    (tmp_path / "corpus.txt").write_text("precious")
    with pytest.raises(UserError, match="exists"):
        write_vectors(WORDS, VECTORS, tmp_path / "corpus.txt")
    assert (tmp_path / "corpus.txt").read_text() == "precious"
    assert not holds_vectors(tmp_path / "corpus.txt")
