import collections
import csv
import json
import random
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lm.data import Labelled, read_labelled
from lm.data.batches.texts import cut_passages
from lm.data.formats.files import encoded_as
from lm.data.formats.spreadsheet import write_csv
from lm.data.formats.texts import Fields
from lm.data.labelled import read_unlabelled
from lm.data.labels import clean_label
from lm.errors import UserError
from lm.text import ByteTokenizer
from lm.text.tokenizer import TwoTexts

TEXTS = ["so good", "so bad", "very good", "very bad"]
LABELS = ["1", "0", "1", "0"]


@pytest.fixture
def save(tmp_path):
    def save(name, content):
        (tmp_path / name).write_bytes(content.encode())
        return tmp_path / name

    return save


def lines(form):
    return "".join(
        form.format(t=t, y=y, i=i) for i, (t, y) in enumerate(zip(TEXTS, LABELS, strict=True))
    )


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", lines("{y} ||| {t}\n")),
        ("a.txt", "\ufeff\r\n" + lines(" {y}.0|||{t}\r\n\r\n")),
        ("a.txt", lines("__label__{y} {t}\n")),
        ("a.train", lines("{t}\t__label__{y}\n")),
        ("a.txt", lines('{{"text": "{t}", "label": {y}.0}}\n')),
        ("a.jsonl", lines('{{"q": "{t}", "labels": [{y}], "id": {i}}}\n')),
        ("a.csv", "text,label\n" + lines("{t},{y}\n")),
        ("a.csv", "Survey;;\n;;\nID;TEXT; Label\n" + lines("{i};{t}; {y},0 \n;;\n")),
        ("a.csv", "Survey\nid,Opinion,Mood,source\n" + lines("r{i},{t},{y},1\n")),
        ("a.csv", "title,review,sentiment,day\n" + lines("a b,{t},{y},{y}\n")),
        ("a.csv", lines("text,label\n{t},{y}\n")),
        ("a.csv", lines("{t},{y}\n")),
        ("a.csv", "Sentiment\nSaved,today\ntext,label\n" + lines("{t},{y}\n")),
        ("a.tsv", lines("{y}\t{t}\n")),
        ("a.txt", "sentence\tclass\n" + lines("{t}\t{y}\n")),
    ],
)
def test_every_way_to_save_them_gives_the_same_examples(save, name, content):
    data = read_labelled(save(name, content))
    assert (data.texts, data.labels, data.unlabelled) == (TEXTS, LABELS, 0)
    assert [row.text for row in read_unlabelled(save(name, content)) if row.text] == TEXTS


def test_parquet(tmp_path):
    arrow = pytest.importorskip("pyarrow")
    times = arrow.array([1, 2, 3, 4, 5], arrow.timestamp("ns"))
    table = {"when": times, "Opinion": [*TEXTS, "no label"], "y": [1, 0, 1, 0, float("nan")]}
    pytest.importorskip("pyarrow.parquet").write_table(arrow.table(table), tmp_path / "a.parquet")
    data = read_labelled(tmp_path / "a.parquet")
    assert (data.texts, data.labels, data.unlabelled) == (TEXTS, LABELS, 1)


def test_labels_in_a_file_of_their_own(save):
    texts = save("a.txt", lines("{t}\n"))
    data = read_labelled(texts, targets=save("y.txt", lines("{y}\n")))
    assert (data.texts, data.labels) == (TEXTS, LABELS)
    with pytest.raises(UserError, match="4 texts and 2 labels"):
        read_labelled(texts, targets=save("y.txt", "1\n0\n"))


def test_a_models_fields_are_taken_where_they_exist(save):
    usual = Fields("b", "d")
    both = save("a.csv", "a,b,c,d\n" + lines("x y,{t},{i},{y}\n"))
    other = save("b.csv", "text,label\n" + lines("{t},{y}\n"))
    for path in (both, other):
        data = read_labelled(path, usual=usual)
        assert (data.texts, data.labels) == (TEXTS, LABELS)


@pytest.mark.parametrize(
    ("spellings", "label"),
    [
        ([1, 1.0, "1.00", " +1", "1,0", "1E+00", "\uff11"], "1"),
        ([-1.0, "\u22121"], "-1"),
        (["very\xa0 good ", "very good\u200b"], "very good"),
        (["cafe\u0301"], "café"),
        ([True], "true"),
        ([None, float("nan"), " "], ""),
        *(([label], label) for label in ("01", "1.10", "1,000", "NA")),
    ],
)
def test_spellings_of_a_label(spellings, label):
    assert set(map(clean_label, spellings)) == {label}


@pytest.mark.parametrize(
    ("written", "known", "read"),
    [
        ("Pos pos pos neg", [], "pos pos pos neg"),
        ("pos neg", ["NEG", "POS"], "POS NEG"),
        ("1 0", ["LABEL_0", "LABEL_1"], "LABEL_1 LABEL_0"),
        ("en de", ["DE", "EN"], "EN DE"),
        ("No no no yes", [], "no no no yes"),
        ("1.000 0.000", [], "1 0"),
        ("good #N/A bad #REF!", [], "good bad"),
        ("none hate", [], "none hate"),
        ("NA good mW MW", ["MW", "NA", "good", "mW"], "NA good mW MW"),
        ("1.5 2 2.5 1.5", [], "1.5 2 2.5 1.5"),
        ("Home/Garden Home/Kitchen R&B", [], "Home/Garden Home/Kitchen R&B"),
        ("1 0", ["1", "2"], "1 0"),
        ("A a", [], "A a"),
        ("0 NA #DIV/0! 1", [], "0 1"),
        ("EU NA", [], "EU NA"),
    ],
)
def test_labels_are_unified_and_any_change_is_reported(save, caplog, written, known, read):
    path = save("a.txt", "".join(f"{label} ||| text\n" for label in written.split()))
    assert read_labelled(path, known=known).labels == read.split()
    assert ("Reading labels" in caplog.text) == (written != read)


REALS = " ".join(f"{i / 7:.2f}" for i in range(1, 14))


@pytest.mark.parametrize(
    ("written", "known", "message", "relabel", "read"),
    [
        (
            "1 0",
            ["happy", "sad"],
            "line 2: .*--relabel=0=LABEL,1=LABEL",
            "0=sad,1=happy",
            "happy sad",
        ),
        ("1 1", ["happy", "sad"], "line 1: .*the model's are happy", "1=happy", "happy happy"),
        ("sad", ["0", "1"], "line 1: .*--relabel=sad=LABEL", "sad=0", "0"),
        ("pos neg pos;film", [], "line 3: 'pos;film' holds several", "exact", "pos neg pos;film"),
        ("a|x a|y", [], "line 1: .*several labels", "a|x=x,a|y=y", "x y"),
        ("a b a,b", [], "line 3: .*several labels", '"a,b=c"', "a b c"),
        ("['a'] ['a','b']", [], "line 2: .*several labels", "exact", "['a'] ['a','b']"),
        (f"{REALS} {REALS}", [], "line 1: .*13 real numbers", "exact", None),
        ("good NA bad", [], "line 2: 'NA' may be a class", "NA=", "good bad"),
        ("good nan bad", [], "line 2: .*--relabel=nan=", "nan=nan", "good nan bad"),
        ("good None", ["bad", "good"], "line 2: 'None'", "None=", "good"),
        ("mW MW MW", [], "line 2: 'MW' and 'mW' may be one class or two", "exact", "mW MW MW"),
        ("mW MW MW", [], "line 2: .*--relabel=merge", "merge", "MW MW MW"),
        ("mW kW", ["MW", "kW"], "line 1: 'mW' and 'MW'", "mW=MW", "MW kW"),
        ("US us", [], "line 2: ", "us=us", "US us"),
        ("1 1.000 500", [], "line 2: '1.000' and '1'", "merge", "1 1 500"),
        ("1 1.000 500", [], "line 2: ", "1.000=1000", "1 1000 500"),
    ],
)
def test_labels_in_doubt_need_the_users_word(save, written, known, message, relabel, read):
    path = save("a.txt", "".join(f"{label} ||| text\n" for label in written.split()))
    with pytest.raises(UserError, match=f"a.txt, {message}.*problem.relabel"):
        read_labelled(path, known=known)
    expected = (read or written.replace(".00", "")).split()
    assert read_labelled(path, known=known, relabel=relabel).labels == expected


def test_numbers_stand_for_names_only_in_an_order_that_was_declared(save):
    path = save("a.txt", "1 ||| a\n0 ||| b\n")
    assert read_labelled(path, known=["NEG", "POS"], numbered=True).labels == ["POS", "NEG"]
    with pytest.raises(UserError, match="Say which is which"):
        read_labelled(path, known=["NEG", "MID", "POS"], numbered=True)


def test_a_run_of_the_first_release_reads_its_labels_as_it_did(save):
    path = save(
        "a.txt", "".join(f"{y} ||| a\n" for y in ["mW", "MW", "MW", "#N/A", "1.000", "a;MW"])
    )
    with encoded_as("", former="header"):
        assert read_labelled(path).labels == ["MW", "MW", "MW", "#N/A", "1", "a;MW"]


@pytest.mark.parametrize(
    ("name", "content", "field"),
    [
        ("a.jsonl", lines('{{"text": "{t}", "text_pair": "no. {i}", "label": {y}}}\n'), ""),
        ("a.csv", "hypothesis,label,premise\n" + lines("no. {i},{y},{t}\n"), ""),
        ("a.tsv", "question\tsentence\tlabel\n" + lines("{t}\tno. {i}\t{y}\n"), ""),
        ("a.csv", "b,a,label\n" + lines("no. {i},{t},{y}\n"), "a,b"),
        ("a.tsv", lines("{y}\t{t}\tno. {i}\n"), "2,3"),
    ],
)
def test_pairs_of_texts(save, name, content, field):
    data = read_labelled(save(name, content), field)
    assert [(t.first, t.second) for t in data.texts] == [
        (t, f"no. {i}") for i, t in enumerate(TEXTS)
    ]
    assert data.labels == LABELS and data.select([0]).is_paired
    assert [
        row.text for row in read_unlabelled(save(name, content), usual=data.text_field)
    ] == data.texts
    if not field:
        assert read_labelled(save(name, content), data.text_field.split(",")[0]).texts == TEXTS


@given(st.text("ab", max_size=20), st.text("cd", max_size=20), st.integers(5, 12))
def test_passages_of_a_pair_hold_all_of_both(first, second, context):
    tokenizer = ByteTokenizer()
    tokens = cut_passages([TwoTexts(first, second)], tokenizer, context).tokens
    assert max(map(len, tokens)) <= context
    assert len(tokens) == 1 or len(first + second) + 3 > context
    both = [re.fullmatch("([ab]*)([cd]*)", tokenizer.decode(ids)).groups() for ids in tokens]
    assert any(
        "".join(a for a, _ in both[::n]) == first and "".join(b for _, b in both[:n]) == second
        for n in range(1, len(both) + 1)
    )


def test_rows_with_no_label_are_counted_and_still_predicted(save, caplog):
    path = save("a.csv", 'text,label\n"a\nb",x\nc,\n,y\nd, \n')
    data = read_labelled(path)
    assert (data.texts, data.unlabelled) == (["a\nb", ""], 2)
    assert "2 of the 4 rows" in caplog.text and "line 4" in caplog.text
    assert [row.text for row in read_unlabelled(path)] == ["a\nb", "c", "", "d"]


@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        ("a.txt", "a\tb\n\nc ||| d\ne\n", ["a\tb", "", "c ||| d", "e"]),
        ("a.csv", 'text\na\n""\nb\n', ["a", "", "b"]),
        ("a.jsonl", '{"text": null}\n{"text": 42}\n', ["", "42"]),
    ],
)
def test_each_input_is_a_row(save, name, content, texts):
    assert [row.text for row in read_unlabelled(save(name, content))] == texts


def test_a_first_text_is_never_taken_for_a_header(save):
    path = save("a.csv", "It was a fine film.\nIt was dull.\n")
    with pytest.raises(UserError, match="number of a column"):
        read_unlabelled(path)
    assert len(read_unlabelled(path, "1")) == len(read_unlabelled(path, usual="1")) == 2
    indexed = save("b.csv", ",text\n0,so good\n")
    assert [row.text for row in read_unlabelled(indexed, usual="1")] == ["so good"]


@pytest.mark.parametrize(
    ("name", "content", "fields", "message"),
    [
        ("a.csv", "text,a,b\n" + lines("{t},{y},{y}\n"), {}, "holds the label.*'text', 'a', 'b'"),
        ("a.csv", "text,topic,rating\n" + lines("{t},{y},{i}\n"), {}, "holds the label"),
        ("a.csv", "a,b,label\n" + lines("{t},{t},{y}\n"), {}, "holds the text.*'a', 'b'"),
        ("a.csv", "id,text\n" + lines("{i},{t}\n"), {}, "holds the label"),
        ("a.csv", "text,label\na,b\n", {"label_field": "y"}, "no field 'y'.*'text', 'label'"),
        ("a.csv", "text,label\na,\n", {}, "has a label"),
        ("a.csv", "text,label\n", {}, "is empty"),
        ("a.csv", "Title\ntext,label\na,x\nb,x\n", {}, "line 3: .*the label 'x'"),
        ("a.txt", "".join(f"{i} ||| a\n" for i in range(200)), {}, "a label of their own"),
        ("a.txt", "just text\n", {}, "line 1: found no labels"),
        ("a.txt", "__label__a b\n__label__a __label__b c\n", {}, "line 2: .*several labels"),
        ("a.jsonl", '{"text": "a", "label": 1}\n{"text": ["b"]}', {}, "line 2, field 'text'"),
        (
            "a.jsonl",
            '{"text": "a b", "label": 1}\n{"body": "c", "label": 0}',
            {},
            "line 2: .*'text'",
        ),
    ],
)
def test_bad_files(save, name, content, fields, message):
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        read_labelled(save(name, content), **fields).require_classes()


def test_a_sorted_file_gets_a_fair_hold_out():
    sizes = {"a": 200, "b": 50, "c": 10, "d": 1}
    rows = [(f"{label} {i}", label) for label, size in sizes.items() for i in range(size)]
    train, valid = Labelled(*zip(*rows, strict=True)).hold_out()
    assert collections.Counter(valid.labels) == {"a": 20, "b": 5, "c": 1}
    assert len(train) + len(valid) == len(rows)
    random.Random(0).shuffle(rows)
    assert set(Labelled(*zip(*rows, strict=True)).hold_out()[1].texts) == set(valid.texts)


@given(st.lists(st.tuples(st.sampled_from("abcdefghij"), st.sampled_from("xyz")), min_size=1))
def test_no_trial_leaks_a_text_or_loses_a_class(rows):
    data = Labelled(*zip(*rows, strict=True))
    for train, held in data.trials(data)[1:]:
        assert held.texts and set(held.texts).isdisjoint(train.texts)
        assert train.classes == data.classes


@given(st.lists(st.text("abc", max_size=30), min_size=1), st.integers(3, 12))
def test_passages_hold_all_of_each_text(texts, context):
    tokenizer = ByteTokenizer()
    passages = cut_passages(texts, tokenizer, context)
    joined = [""] * len(texts)
    for ids, owner in zip(*passages, strict=True):
        assert len(ids) <= context and (ids[0], ids[-1]) == (tokenizer.bos_id, tokenizer.eos_id)
        joined[owner] += tokenizer.decode(ids)
    assert joined == texts


def test_no_cell_of_a_written_csv_is_a_formula(tmp_path):
    risky = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1", "\r=1", "  =1", "\uff1d1"]
    plain = ["-1", "a;=1", 'two\nlines, "quoted"', "中文"]
    write_csv(tmp_path / "a.csv", [{"=name": text, "n": [-0.5]} for text in risky + plain])
    with (tmp_path / "a.csv").open(encoding="utf-8-sig", newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["'=name", "n"] and json.loads(rows[0][1]) == [-0.5]
    assert [row[0] for row in rows] == [f"'{text}" for text in risky] + plain


@pytest.mark.parametrize("date", ["2026-01-0{}", "{}/1/26", "0{}.01.2026 09:30"])
def test_a_column_of_dates_is_not_taken_for_the_labels(tmp_path, date):
    rows = (f"{n};{date.format(n % 3 + 1)};it was no. {n};{'AB'[n % 2]}\n" for n in range(12))
    (tmp_path / "a.csv").write_text("ID;When;Customer comment;Verdict\n" + "".join(rows))
    assert read_labelled(tmp_path / "a.csv").label_field == "Verdict"
