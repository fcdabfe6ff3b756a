import csv
import gzip
import io
import json
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lm.data import Corpus, read_inputs, read_records
from lm.data.formats import decoding, records, tables
from lm.errors import UserError

TEXTS = ['She said "no", twice; then left.', "two\nlines\twith a tab", " café 中文 "]


@pytest.fixture
def save(tmp_path):
    def save(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return save


def table(rows, **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows(rows)
    return text.getvalue()


def parquet(columns, **options):
    arrow = pytest.importorskip("pyarrow")
    write = pytest.importorskip("pyarrow.parquet").write_table
    write(arrow.table(columns), data := io.BytesIO(), **options)
    return data.getvalue()


def test_every_format_gives_the_same_corpus(save):
    rows = [["id", "text"], *enumerate(TEXTS)]
    lines = "\n\n".join(json.dumps({"id": 1, "text": t.replace("\n", "\r\n")}) for t in TEXTS)
    columns = parquet({"id": [0, 1, 2], "text": TEXTS}, row_group_size=2)
    paths = [
        save("a.jsonl", lines),
        save("a.json.gz", gzip.compress(lines.encode("utf-16"))),
        save("a.CSV", table(rows).encode("utf-8-sig")),
        save("a.tsv", table(rows, delimiter="\t").encode("utf-16")),
        save("a.parquet", columns),
        save("a.parquet.gz", gzip.compress(columns)),
    ]
    assert [list(read_inputs(path)) for path in paths] == [TEXTS] * len(paths)
    (summary,) = {Corpus(path).summary for path in paths}
    assert summary.bytes == len("".join(TEXTS).encode())
    assert summary.words == len(" ".join(TEXTS).split()) + len(TEXTS)


@given(
    st.lists(st.text('ab ,;|"\t\n', max_size=8).map("x{}".format), min_size=1, max_size=6),
    st.sampled_from([",", ";", "\t", "|"]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from(["csv", "tsv"]),
)
def test_reads_what_a_csv_writer_wrote(tmp_path_factory, texts, delimiter, quoting, suffix):
    path = tmp_path_factory.mktemp("table") / f"a.{suffix}"
    rows = [["id", "text", "label"], *([1, text, "pos"] for text in texts)]
    path.write_text(table(rows, delimiter=delimiter, quoting=quoting))
    assert list(read_inputs(path)) == texts


@pytest.mark.parametrize(
    "content",
    [
        'id,text\n1,"a, b"\n2,c d',
        "id;text\r\n1;a, b\r\n;\r\n\r\n2;c d\r\n",
        "sep=;\nid;text\n1;a, b\n2;c d\n",
        '"Survey, spring"\n\nID, Text ,\n1,"a, b",\n2,c d,\n',
        "Survey;;\n;;\n;id;TEXT\n;1;a, b\n;2;c d\n",
        'id, text\n1, "a, b"\n2, c d\n',
        ',text\n0,"a, b"\n1,c d\n',
        'text,note\n"a, b"\nc d,x\n',
        "text\na, b\nc d\n",
        'text\n"a, b"\n\nc d\n',
        ',kind,Review\n0,1,"a, b"\n1,text,c d\n',
        'When,Post\n2026-01-02,"a, b"\n2026-01-03T09:30Z,c d\n',
        "#;Post\n1;a, b\n2;c d\n",
        "id\tReview\n1\ta, b\n2\tc d\n",
        'Title\nid,kind,Body\n1,text,"a, b"\n2,image,c d\n',
    ],
)
def test_spreadsheets_as_people_save_them(save, content):
    assert list(read_inputs(save("a.csv", content))) == ["a, b", "c d"]


@pytest.mark.parametrize(
    "texts",
    [
        ['"Never closed', "plain"],
        ['"Opens here', 'and closes here"'],
        ['"Yes," he said.', '"Whole"'],
        ['a 5" nail', '"Whole"'],
    ],
)
def test_stray_quotes_in_tsv_are_text(save, texts):
    path = save("a.tsv", "id\ttext\n" + "".join(f"1\t{text}\n" for text in texts))
    assert list(read_inputs(path)) == texts


def test_a_table_with_no_header_has_numbered_columns(save):
    path = save("a.csv", '0,"It was a long,\ndull film."\n2,I liked it a lot.\n')
    assert list(read_inputs(path, "2")) == ["It was a long,\ndull film.", "I liked it a lot."]
    assert list(read_inputs(path)) == list(read_inputs(path, "2"))


def test_records_come_with_their_lines(save):
    path = save("a.csv", 'Title\n\ntext,label\n"a\nb",x\n\nc,y\n')
    assert list(read_records(path)) == [
        (4, {"text": "a\nb", "label": "x"}),
        (7, {"text": "c", "label": "y"}),
    ]
    assert list(read_records(save("a.jsonl", '\n{"a": 1}\n \n\ufeff{"a": 2}'))) == [
        (2, {"a": 1}),
        (4, {"a": 2}),
    ]


def test_blank_texts_are_inputs_but_not_documents(save):
    path = save("a.jsonl", '{"text": null}\n{"text": " "}\n{"text": "half \\ud83d"}\n')
    assert list(read_inputs(path)) == ["", " ", "half \ufffd"]
    assert [chunk.text for chunk in Corpus(path).chunks()] == ["half \ufffd"]


@pytest.mark.parametrize(
    ("name", "content", "field", "message"),
    [
        ("a.jsonl", '{"text": "a"}\n\n{"text": "b\n', "", "line 3: broken JSON"),
        ("a.jsonl", '{"text": "a"}\n{"id": 1, "x": 2}', "", "line 2: .*no field 'text'.*'id', 'x'"),
        ("a.jsonl", '{"q": "a b", "a": "c d"}', "", "cannot tell.*'q', 'a'"),
        ("a.jsonl", '{"id": 1, "label": "pos"}', "", "cannot tell.*'id', 'label'"),
        ("a.jsonl", '{"text": ["a"]}', "", "line 1, field 'text': found"),
        ("a.json", '[{"text": "a"},\n{"text": "b"}', "", "line 2: broken JSON"),
        ("a.json", '[{"text": "a"},\n7]', "", "line 2: .*not an object"),
        ("a.json", '["a"]\n["b"]', "", "more follows"),
        ("a.csv", "id,text\n1,a\n", "body", "no field 'body'.*'id', 'text'"),
        ("a.csv", 'id,text\n1,a\n2,"b\n3,c\n', "", "line 3: a quoted cell"),
        ("a.csv", "id,text\n1,a\n2,b, c\n", "", "line 3: the row has 3 cells"),
        ("a.csv", "id,text\n", "", "is empty"),
        ("a.csv", "", "", "is empty"),
    ],
)
def test_bad_records(save, name, content, field, message):
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        list(read_inputs(save(name, content), field))


def test_nesting_limit(save):
    def nested(levels):
        inner = "[" * (levels - 1) + "]" * (levels - 1)
        return save("a.jsonl", f'{{"text": "{"[" * 500}", "x": {inner}}}')

    assert list(read_inputs(nested(records.MAX_NESTING))) == ["[" * 500]
    for levels in (records.MAX_NESTING + 1, 100_000):
        with pytest.raises(UserError, match=r"line 1: .*limit of 100 levels"):
            list(read_inputs(nested(levels)))


def test_size_limit(save, monkeypatch):
    text = "word " * 200_000  # Far above the csv module's own limit.
    paths = [save("a.csv", f"id,text\n1,{text}"), save("a.jsonl", f'\n{{"text": "{text}"}}')]
    for path in paths:
        assert list(read_inputs(path)) == [text]
    monkeypatch.setattr(decoding, "MAX_RECORD_CHARACTERS", 500_000)
    monkeypatch.setattr(tables, "MAX_RECORD_CHARACTERS", 500_000)
    for path in paths:
        with pytest.raises(UserError, match=r"line 2: .*limit of 500,000"):
            list(read_inputs(path))


def test_parquet_reads_only_what_it_needs(save):
    arrow = pytest.importorskip("pyarrow")
    stamps = arrow.array([1, 2, 3], arrow.timestamp("ns"))  # Python's datetime cannot hold these.
    path = save("a.parquet", parquet({"when": stamps, "review": TEXTS}))
    assert list(read_inputs(path)) == list(read_inputs(path, "Review")) == TEXTS
    with pytest.raises(UserError, match=r"no field 'text'.*'when', 'review'"):
        list(read_inputs(path, "text"))
    with pytest.raises(UserError, match=r"cannot tell.*'id'"):
        list(read_inputs(save("b.parquet", parquet({"id": [1]}))))


@pytest.mark.parametrize("size", [0, 3, 100, -1])
def test_cut_off_parquet(save, size):
    with pytest.raises(UserError, match="cut off"):
        list(read_inputs(save("a.parquet", parquet({"text": TEXTS})[:size])))


def test_parquet_names_its_extra(save, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(UserError, match=r"\[parquet\]"):
        list(read_inputs(save("a.parquet", b"PAR1")))


@pytest.mark.parametrize(
    ("data", "field", "expected"),
    [
        (b"a\r\n\r\nb", "", ["a", "", "b"]),
        (gzip.compress(b"a\nb\n", mtime=0), "text", ["a", "b"]),
        (b'{"q": "a"}\n{"q": "b"}\n', "q", ["a", "b"]),
    ],
)
def test_standard_input_and_unknown_suffixes(save, monkeypatch, data, field, expected):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
    assert list(read_inputs("-", field)) == expected
    chunks = Corpus(save("data", data), "lines", field).chunks()
    assert [chunk.text for chunk in chunks] == [text for text in expected if text]
