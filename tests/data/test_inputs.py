"""Every row comes out, however a file is laid out, packed or piped."""

import io
import json
import os
import sys
import tarfile
import zipfile

import pytest

from lm.data import Corpus, read_inputs, read_labelled, read_pairs, read_records
from lm.data.formats.texts import Fields, read_examples
from lm.data.text_pairs import read_text_pairs
from lm.errors import UserError

ANSWERS = ["The friendly staff", "The pace was great", "Text", "Nothing at all", "The venue"]
PAIRS = [("Der Hund rennt.", "The dog runs."), ("Es regnet heute.", "It is raining today.")]
DOCUMENTS = {"neg/1.txt": "so dull,\n\tso long", "neg/2.txt": "bad", "pos/1.txt": "a\tfine film"}


@pytest.fixture
def save(tmp_path):
    def save(name, content):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
        return tmp_path / name

    return save


@pytest.fixture
def pipe(monkeypatch):
    def pipe(content):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content.encode())))
        return "-"

    return pipe


def tabbed(rows):
    return "".join("\t".join(row) + "\n" for row in rows)


def sides(path, *fields):
    return [row[:2] for row in read_pairs(path, None, *fields).rows]


@pytest.mark.parametrize("name", ["a.csv", "a.tsv"])
def test_only_the_first_row_of_one_column_can_be_its_header(save, name):
    path = save(name, "\n".join(["Feedback", *ANSWERS]))
    for read in (read_inputs, read_examples, lambda path: Corpus(path).chunks()):
        with pytest.raises(UserError, match=r"line 1: .*'Feedback'.*--text_field=1"):
            list(read(path))
    assert list(read_inputs(path, "feedback")) == list(read_inputs(path, "", "Feedback")) == ANSWERS
    assert list(read_inputs(path, "1")) == ["Feedback", *ANSWERS]
    assert list(read_inputs(save(name, "\n".join(["Text", *ANSWERS])))) == ANSWERS


@pytest.mark.parametrize("answers", [["Good", "Nice", "Bad, slow"], ["Good", "Text, mostly", "Ok"]])
def test_commas_in_one_column_hide_no_rows(save, answers):
    path = save("a.csv", "\n".join(["Feedback", *answers]))
    assert list(read_inputs(path, "1")) == ["Feedback", *answers]
    with pytest.raises(UserError, match="header or the first row"):
        list(read_inputs(path))


@pytest.mark.parametrize(
    "title",
    ["", "My pairs\n", "My pairs\t\n", "Phrases\t\n", "My pairs\t\n\t\n", "Pairs\nof 2026\n\n"],
)
@pytest.mark.parametrize("header", ["", "de\ten\n", "Source text\tEnglish sentence\n"])
def test_a_title_is_never_a_pair(save, title, header):
    rows = [("Guten Morgen", "Good morning"), *PAIRS, ("Text", "text")]
    path = save("a.tsv", title + header + tabbed(rows))
    assert sides(path) == [pair[:2] for pair in read_text_pairs(path)] == rows


@pytest.mark.parametrize("header", ["q\ta", "Q\tA", "english\tfrench", "col1\tcol2", "alt\tneu"])
def test_an_everyday_header_needs_no_flag(save, header):
    rows = [("Wie geht es?", "How are you?"), ("Es regnet.", "It rains.")]
    path = save("a.tsv", f"{header}\n{tabbed(rows)}")
    assert sides(path) == [pair[:2] for pair in read_text_pairs(path)] == rows


def test_a_line_of_a_pipe_that_names_fields_hides_none(pipe):
    lines = ["a good film", "review,rating", "a bad one"]
    assert list(read_inputs(pipe("\n".join(lines)))) == lines


def test_names_of_fields_among_the_rows_hide_none(save):
    rows = [*PAIRS, ("Input", "Output"), *PAIRS]
    assert sides(save("a.tsv", tabbed(rows))) == rows


@pytest.mark.parametrize(
    ("above", "below"),
    [
        ("id,text,rating\n", "Total,,3\n,,\n"),
        ("id,text,rating\n", ",Average,0.5\n"),
        ("id,text,rating\n,,stars\n", ""),
        ("id,text,rating\n,(free text),(0-1)\n", ""),
        ("Details,,Values\nNr,Kommentar,Note\n", ""),
    ],
)
def test_the_margins_of_a_table_are_no_rows(save, above, below):
    texts = [*ANSWERS, "Total"]
    rows = "".join(f"{i},{text},{i % 2}\n" for i, text in enumerate(texts))
    path = save("a.csv", above + rows + below)
    assert read_labelled(path).texts == list(read_inputs(path)) == texts


def test_a_text_may_be_the_word_total(save):
    path = save("a.csv", "text,label\nGood,1\nMean,7\nBad,0\nTotal,1\n")
    assert read_labelled(path).texts == ["Good", "Mean", "Bad", "Total"]


def test_single_words_above_sentences_are_ambiguous(save):
    path = save("a.tsv", tabbed([("Hallo", "Hello"), *PAIRS]))
    with pytest.raises(UserError, match=r"line 1: cannot tell whether 'Hallo, Hello'"):
        sides(path)
    assert sides(path, "1") == [("Hallo", "Hello"), *PAIRS]
    assert sides(path, "Hallo") == PAIRS
    with pytest.raises(UserError, match=r"--text_field='Hallo,Hello'.*--text_field=1,2"):
        read_text_pairs(path)
    assert len(read_text_pairs(path, "1,2")) == len(read_text_pairs(path, "Hallo,Hello")) + 1 == 3


def test_a_first_row_with_a_rare_label_is_not_lost(save):
    rows = [
        ("It was quite a strange film.", "odd"),
        *((f"Film {i}.", "ab"[i % 2]) for i in range(8)),
    ]
    path = save("a.tsv", tabbed(rows))
    with pytest.raises(UserError, match="header or the first row"):
        read_labelled(path)
    assert read_labelled(path, "1").labels == [label for _, label in rows]


@pytest.mark.parametrize("header", ["", "0,1\n", "What did you think of it?,Happy\n"])
def test_a_header_need_not_be_made_of_names(save, header):
    rows = "".join(f"{text},{i % 2}\n" for i, text in enumerate(ANSWERS))
    assert read_labelled(save("a.csv", header + rows)).texts == ANSWERS


def test_a_text_that_is_not_read_is_named(save, caplog):
    path = save("a.jsonl", '{"text": "a b", "context": "much more to read", "by": "me"}')
    assert list(read_inputs(path, "text")) == ["a b"] and not caplog.text
    assert list(read_inputs(path)) == ["a b"] and "and not 'context'." in caplog.text


@pytest.mark.parametrize("name", ["deu.txt", "deu.tsv"])
def test_tatoeba_has_a_third_column(save, name):
    rows = [("Go.", "Geh."), ('"Hi," he said.', '"Hallo", sagte er.'), *PAIRS]
    credit = "CC-BY 2.0 (France) Attribution: tatoeba.org #2877272 (CM) & #8597805 (Roujin)"
    path = save(name, tabbed((*row, credit) for row in rows))
    assert sides(path) == [pair[:2] for pair in read_text_pairs(path)] == rows


@pytest.mark.parametrize(("one", "other"), [("\n", ""), ("", "\n \n")])
def test_an_aligned_file_may_end_in_blank_lines(save, one, other):
    first, second = save("a", "x\n\ny\n" + one), save("b", "1\n2\n3\n" + other)
    assert [row[:2] for row in read_pairs(first, second).rows] == [
        ("x", "1"),
        ("", "2"),
        ("y", "3"),
    ]
    assert read_labelled(first, targets=second).labels == ["1", "2", "3"]


@pytest.mark.parametrize("indent", [None, 2])
def test_a_json_array(save, pipe, indent):
    records = [{"text": text, "label": i % 2} for i, text in enumerate(ANSWERS)]
    content = json.dumps(records, indent=indent)
    found = list(read_records(save("a.json", content)))
    assert [record.fields for record in found] == records
    assert found[1].line == (6 if indent else 1)
    assert list(read_inputs(pipe(content))) == ANSWERS
    assert list(read_inputs(save("b.json", json.dumps(ANSWERS, indent=indent)))) == ANSWERS


@pytest.mark.parametrize(
    ("content", "field"),
    [
        ('{"q": "a, b"}\n{"q": "c d"}', ""),
        ('id,text\n1,"a, b"\n2,c d\n', ""),
        ("Survey\n\nid;Text\n1;a, b\n2;c d\n", ""),
        ('id,Opinion\n1,"a, b"\n2,c d\n', ""),
        ("id\tbody\n1\ta, b\n2\tc d\n", ""),
        ('text\n"a, b"\nc d\n', ""),
        ('Feedback\n"a, b"\nc d\n', "Feedback"),
        ('1,"a, b"\n2,c d\n', "2"),
        ("a, b\nc d\n", ""),
    ],
)
def test_standard_input_is_read_as_a_named_file_is(pipe, content, field):
    assert list(read_inputs(pipe(content), field)) == ["a, b", "c d"]
    assert [row.text for row in read_examples(pipe(content), Fields(field))] == ["a, b", "c d"]


@pytest.mark.parametrize(
    "content", ["text", "Yes, text\nNo, sound", "a,b\nc", "{braces} here\nb", "[\nb", "a\tb\nc\td"]
)
def test_prose_on_standard_input_stays_prose(pipe, content):
    assert list(read_inputs(pipe(content), usual="2")) == content.split("\n")


@pytest.mark.parametrize(
    ("head", "line"), [("", "{}\n"), ("id,text\n", "1,{}\n"), ("", '{{"text": "{}"}}\n')]
)
@pytest.mark.parametrize("read", [read_inputs, lambda s: (row.text for row in read_examples(s))])
def test_a_pipe_gives_each_line_before_the_next_is_written(monkeypatch, head, line, read):
    class Impatient(io.FileIO):
        def readinto(self, buffer):
            count = super().readinto(buffer)
            assert count is not None, "It would wait for more."
            return count

    out, into = os.pipe()
    os.set_blocking(out, False)
    with io.BufferedReader(Impatient(out)) as reader, open(into, "wb", buffering=0) as writer:
        monkeypatch.setattr(sys, "stdin", type("Stdin", (), {"buffer": reader}))
        texts = read("-")
        writer.write(head.encode())
        for text in ("a", "é", "b c"):
            writer.write(line.format(text).encode())
            assert next(texts) == text


@pytest.mark.parametrize("name", ["a", "a.zip", "a.tar.gz", "a.tgz", "a.tar"])
def test_a_folder_for_each_class_may_be_packed(tmp_path, save, name):
    folder, path = tmp_path / "a", tmp_path / name
    files = [save(f"a/all/{n}", t) for n, t in reversed([*DOCUMENTS.items(), ("pos/.x", "hidden")])]
    if name.endswith("zip"):
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for file in files:
                archive.write(file, file.relative_to(folder))
    elif path != folder:
        with tarfile.open(path, "w" if name.endswith("tar") else "w:gz") as archive:
            archive.add(folder, ".")
    for source in (path, path / "all"):
        data = read_labelled(source)
        assert (data.texts, data.labels) == (list(DOCUMENTS.values()), ["neg", "neg", "pos"])
        assert Corpus(source).summary == Corpus(folder).summary
    named = {row.file: row.text for row in read_examples(path, whole_files=True)}
    assert named == {f"{path}/all/{name}": text for name, text in DOCUMENTS.items()}
    assert list(read_inputs(path / "all/neg/2.txt")) == ["bad"]
    if path != folder:
        path.write_bytes(path.read_bytes()[:200])
        with pytest.raises(UserError, match="cut off"):
            read_labelled(path)


def test_folders_on_two_levels_are_ambiguous(tmp_path, save):
    for name, text in DOCUMENTS.items():
        save(f"train/{name}", text), save(f"test/{name}", text)
    with pytest.raises(UserError, match=r"right above the classes, such as .*/train"):
        read_labelled(tmp_path)


def test_labelled_files_in_folders_keep_their_own_labels(tmp_path, save):
    save("2025/a.txt", "x ||| one\n"), save("2026/a.csv", "text,label\ntwo,y\n")
    assert read_labelled(tmp_path).labels == ["x", "y"]


def test_parquet_labels_have_their_declared_names(tmp_path):
    arrow, parquet = map(pytest.importorskip, ("pyarrow", "pyarrow.parquet"))
    label = {"names": ["pos", "neg"], "_type": "ClassLabel"}  # As `datasets` writes it.
    features = {"text": {"dtype": "string", "_type": "Value"}, "label": label}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    table = arrow.table(
        {"text": ["good", "bad", "unknown"], "label": [0, 1, -1]}, metadata=metadata
    )
    parquet.write_table(table, path := tmp_path / "a.parquet")
    assert read_labelled(path).labels == read_labelled(path, known=["neg", "pos"]).labels
    assert (read_labelled(path).labels, read_labelled(path).unlabelled) == (["pos", "neg"], 1)
    assert read_labelled(path, known=["0", "1"]).labels == ["0", "1"]


def test_a_parquet_folder_as_spark_writes_it(tmp_path, save):
    arrow, parquet = map(pytest.importorskip, ("pyarrow", "pyarrow.parquet"))
    table = arrow.table({"text": ["bad", "good", "unknown"], "label": ["not/good", "pos", None]})
    parquet.write_to_dataset(table, tmp_path, partition_cols=["label"])
    parquet.write_table(table.select(["text"])[:0], tmp_path / "label=pos/empty.parquet")
    for name in ("_committed_123", "label=pos/_started_123", "_SUCCESS", "_common_metadata"):
        save(name, '{"added": []}')
    data = read_labelled(tmp_path)
    assert (data.texts, data.labels, data.unlabelled) == (["bad", "good"], ["not/good", "pos"], 1)
    assert sorted(read_inputs(tmp_path)) == ["bad", "good", "unknown"]


def write_workbook(path, sheets):
    def cell(value):
        is_text = isinstance(value, str)
        return (
            f'<c t="inlineStr"><is><t>{value}</t></is></c>' if is_text else f"<c><v>{value}</v></c>"
        )

    space = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
    names = [f'<sheet name="{n}" sheetId="{i}" r:id="{n}"/>' for i, n in enumerate(sheets, 1)]
    links = [f'<Relationship Id="{n}" Type="{space}/worksheet" Target="{n}.xml"/>' for n in sheets]
    root = f'<Relationship Id="b" Type="{space}/officeDocument" Target="xl/workbook.xml"/>'
    with zipfile.ZipFile(path, "w") as book:
        listed = f'<workbook xmlns:r="{space}"><sheets>{"".join(names)}</sheets></workbook>'
        book.writestr("xl/workbook.xml", listed)
        book.writestr("_rels/.rels", f"<Relationships>{root}</Relationships>")
        book.writestr(
            "xl/_rels/workbook.xml.rels", f"<Relationships>{''.join(links)}</Relationships>"
        )
        for name, rows in sheets.items():
            data = "".join(f"<row>{''.join(map(cell, row))}</row>" for row in rows)
            book.writestr(f"xl/{name}.xml", f"<worksheet><sheetData>{data}</sheetData></worksheet>")
    return path


def test_a_workbook(tmp_path):
    pytest.importorskip("python_calamine")
    rows = [["Survey"], [], ["Text", "Label"], ["so good", 1], [2026, 0]]
    path = write_workbook(tmp_path / "a.xlsx", {"Notes": [["Hello there"]], "Answers": rows})
    data = read_labelled(path)
    assert (data.texts, data.labels, data.first_line) == (["so good", "2026"], ["1", "0"], 4)
    write_workbook(path, {"train": rows, "test": rows[:4]})
    with pytest.raises(UserError, match=r"several sheets.*a\.xlsx/test"):
        read_labelled(path)
    assert list(read_inputs(path / "test")) == ["so good"]
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(UserError, match="damaged"):
        read_labelled(path)


def test_a_workbook_names_its_extra(save, monkeypatch):
    monkeypatch.setitem(sys.modules, "python_calamine", None)
    with pytest.raises(UserError, match=r"\[excel\]"):
        read_labelled(save("a.xlsx", "PK"))
