import math

import pytest

from lm.data.text_pairs import holds_analogies, holds_scored_pairs, read_analogies, read_text_pairs
from lm.errors import UserError
from support import data_file

PAIRS = [("A cat sat.", "A cat, sitting.", 4.5), ("It rains.", "Go home.", 0.0), ("Hi", "Yo", 3.0)]


def saved(tmp_path, name, content):
    (tmp_path / name).write_text(content, newline="")
    return tmp_path / name


def lines(template, head=""):
    return head + "".join(template.format(*pair, i=i) for i, pair in enumerate(PAIRS))


@pytest.mark.parametrize(
    ("name", "content", "fields"),
    [
        ("a.csv", lines('{},"{}",{}\r\n'), ""),
        ("a.csv", lines('{},"{}",{}\n', "left,right,gold\n"), ""),
        ("a.csv", lines("{};{};{}\n", "Title\n\nText1;Text2;Score\n").replace("4.5", "4,5"), ""),
        ("a.csv", lines('{i},{},"{}",{}\n', ",a,b,gold\n"), ""),
        ("a.csv", lines("{};{};{}\n").replace(".0", ",0").replace(".5", ",5"), ""),
        ("a.tsv", lines("{2}\t{0}\t{1}\n"), ""),
        ("a.tsv", lines("news\t2012\t{}\t{}\t{}\n", "genre\tyear\ttext1\ttext2\tscore\n"), ""),
        ("a.tsv", lines("news\t2012\t{2}\t{0}\t{1}\n"), "4,5,3"),
        ("a.tsv", lines("x\t{1}\t{0}\t{2}\n", "note\tb\ta\tgold\n"), "A, B"),
        ("a.txt", lines("{}\t{}\t{}\n", "# A comment\n"), ""),
        ("a.jsonl", lines('{{"id": {i}, "q": "{}", "d": "{}", "gold": {}}}\n'), ""),
    ],
)  # fmt: skip
def test_ordinary_files(tmp_path, name, content, fields):
    path = saved(tmp_path, name, content)
    assert read_text_pairs(path, fields, scored=True) == PAIRS
    assert holds_scored_pairs(path, fields) and not holds_analogies(path)


@pytest.mark.parametrize(
    "content",
    [
        lines("{}\t{}\n"),
        lines("{}\t{}\n", "anchor\tpositive\n"),
        lines("{i}\t{}\t{}\n", "n\ta\tb\n"),
    ],
)
def test_pairs_without_scores(tmp_path, content):
    path = saved(tmp_path, "a.tsv", content)
    pairs = read_text_pairs(path)
    assert [pair[:2] for pair in pairs] == [pair[:2] for pair in PAIRS]
    assert all(math.isnan(pair.score) for pair in pairs)


@pytest.mark.parametrize("content", ["a;b;1,5\nc;d;2,0\n", "a;b;1.5\nc;d;2\ne, f;g;3\n"])
def test_commas_inside_a_file_with_semicolons(tmp_path, content):
    pairs = read_text_pairs(saved(tmp_path, "a.csv", content), scored=True)
    assert pairs[:2] == [("a", "b", 1.5), ("c", "d", 2)]


def test_incomplete_rows_are_reported(tmp_path, caplog):
    path = saved(tmp_path, "a.csv", "a b,c d,\ne f,g h,2\n,i j,3\nk l,m n,4\n")
    assert [pair.score for pair in read_text_pairs(path, scored=True)] == [2, 4]
    assert "2 row(s) that lack a text or a score, the first on line 1" in caplog.text


@pytest.mark.parametrize(
    ("content", "fields", "message"),
    [
        ("", "", "empty"),
        ("a,b,1\nc,d,high\ne,f,2\n", "", "line 2: the score 'high'"),
        ("a,b,n/a\nc,d,1\ne,f,2\n", "", "line 1: the score 'n/a'"),
        ("a,b\nc,d\n", "", "which field holds the score"),
        ("x,y,z,s\na,b,c,1\nd,e,f,2\n", "", "which fields.*'x', 'y', 'z', 's'"),
        ("x,y,s,t\na,b,1,5\nd,e,7,2\n", "", "which field holds the score"),
        ("x,y,s\na,b,1\n", "x,w", "no field 'w'"),
        ("x,y,s\na,b,1\n", "x", "FIRST,SECOND"),
    ],
)
def test_doubts_are_refused(tmp_path, content, fields, message):
    with pytest.raises(UserError, match=message):
        read_text_pairs(saved(tmp_path, "a.csv", content), fields, scored=True)


def test_analogies(tmp_path):
    path = saved(tmp_path, "q.txt", ": one\na b c d\n\n: two\ne f g h\n")
    assert holds_analogies(path) and not holds_scored_pairs(path)
    assert read_analogies(path) == {"one": [list("abcd")], "two": [list("efgh")]}
    with pytest.raises(UserError, match="line 3: an analogy is four words"):
        read_analogies(saved(tmp_path, "q.txt", ": one\na b c d\ne f g\n"))


@pytest.mark.data
def test_the_benchmarks_have_their_published_sizes():
    sizes = {"stsb/stsb-en-test.csv": 1379, "stsb/stsb-en-train.csv": 5749}
    sizes |= {"word_similarity/wordsim353.tsv": 353, "word_similarity/simlex999.txt": 999}
    for name, size in sizes.items():
        assert len(read_text_pairs(data_file(name), scored=True)) == size
    sections = read_analogies(data_file("word_similarity/questions-words.txt"))
    assert (len(sections), sum(map(len, sections.values()))) == (14, 19_544)
