import gzip

import pytest

from lm.data import Tagged, read_tagged
from lm.data.formats.conll import parse_conll
from lm.data.formats.decoding import open_inputs
from lm.data.formats.files import encoded_as
from lm.data.tagged import WORDS as WORDS_FIELD
from lm.data.words import column_for_tags, find_unit, is_conll, read_sentences, split_words
from lm.errors import UserError
from support import data_file

CONLLU = """\
# sent_id = 1
# text = Vámonos a Hà Nội
1-2	Vámonos	_	_	_	_	_	_	_	_
1	Vamos	ir	VERB	v	Mood=Imp	0	root	_	_
2	nos	yo	PRON	p	_	1	obj	_	_
2.1	ir	ir	VERB	v	_	_	_	1:conj	_
3	a	a	ADP	s	_	4	case	_	_
4	Hà Nội	Hà Nội	PROPN	n	_	1	obl	_	SpaceAfter=No

1	#	#	SYM	f	_	0	root	_	_
2	_	_	_	f	_	1	dep	_	_
"""
COLUMNS = "-DOCSTART- -X- O\n\nEU  NNP I-ORG\nrejects VBZ O\n\n# SYM O\nBonn NNP I-LOC\n"
WORDS, TAGS = [["EU", "rejects"], ["#", "Bonn"]], [["I-ORG", "O"], ["O", "I-LOC"]]
TABS = "EU\tI-ORG\nrejects\tO\n\n#\tO\nBonn\tI-LOC\n"


@pytest.fixture
def file(tmp_path):
    def write(content, name="data.txt"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write


def test_conllu_gives_its_syntactic_words(file, caplog):
    data = read_tagged(file(CONLLU))
    assert data.words == [["Vamos", "nos", "a", "Hà Nội"], ["#", "_"]]
    assert data.tags == [["VERB", "PRON", "ADP", "PROPN"], ["SYM", ""]]
    assert "1 of the 6 words" in caplog.text and "line 11" in caplog.text
    assert read_tagged(file(CONLLU), label_field="XPOS").tags[1] == ["f", "f"]
    assert read_tagged(file(CONLLU), label_field="6").labels == ["Mood=Imp", "_"]


@pytest.mark.parametrize(
    "content",
    [
        COLUMNS,
        TABS,
        TABS.rstrip(),
        TABS.replace("\n\n", "\n\t\n \n"),
        TABS.replace("\n", " \t\r\n"),
        TABS.replace("\n\n", "\n-DOCSTART-\n"),
        "# sent_id = 1\n# A remark\n" + TABS,
        "# sent_id = 1\n" + COLUMNS.replace("\n\n#", "\n\n# id = 2\n#"),
        "Word\tTag\n" + TABS,
        "# text = EU\trejects\n# from\ta file\n#\thttp://a.b\n#\ta\tb\n" + TABS,
        "#\ta\tb\tc\n1\tEU\tI-ORG\tO\n2\trejects\tO\tO\n\n1\t#\tO\tO\n2\tBonn\tI-LOC\tO\n",
        "EU I-ORG I-LOC\nrejects O O\n\n# O O\nBonn I-LOC O\n",
        "EU I-NP I-ORG\nrejects I-VP O\n\n# O O\nBonn I-NP I-LOC\n",
        "# global.columns = FORM NE ID\nEU\tI-ORG\t1\nrejects\tO\t2\n\n#\tO\t1\nBonn\tI-LOC\t2\n",
        "# global.columns = ID FORM MY:NER HEAD\n1-2\tx\t_\t_\n1\tEU\tI-ORG\t2\n2\trejects\tO\t0\n"
        "\n1\t#\tO\t0\n2\tBonn\tI-LOC\t1\n",
        "NER\tToken\tNote\nI-ORG\tEU\t-\nO\trejects\t-\n\nO\t#\t-\nI-LOC\tBonn\t-\n",
        "1\tEU\tI-ORG\n2\trejects\tO\n\n1\t#\tO\n2\tBonn\tI-LOC\n",
        TABS.encode("utf-16"),
        gzip.compress(TABS.encode("utf-8-sig"), mtime=0),
    ],
)
def test_columns_as_people_save_them(file, content):
    data = read_tagged(file(content))
    assert (data.words, data.tags, data.scheme) == (WORDS, TAGS, "IOB1")


@pytest.mark.parametrize(
    ("content", "field", "message"),
    [
        (TABS.replace("rejects\tO", "rejects"), "", "line 2: 1 column"),
        (TABS.replace("EU\t", "EU\tx\t"), "", "line 1: 3 columns"),
        (TABS.replace("Bonn", ""), "", "line 5"),
        (COLUMNS.replace("VBZ ", ""), "", "line 4: 2 columns"),
        (CONLLU.replace("\tcase", ""), "", "line 7: 9 columns"),
        (CONLLU.replace("\n\n", "\n"), "", "line 9: word 5"),
        (CONLLU, "ner", r"no column 'ner'.*upos \('VERB'\)"),
        ("EU\nrejects\n", "", "line 1: column 1 would be both"),
        ("EU\t_\n", "", "No word of .* has a tag"),
        ("\n\n", "", "holds no words"),
        ("EU B-ORG O\nBonn O B-ORG\n", "", r"line 1: the tags may be in the column 2 .* or 3"),
        ("# global.columns = FORM UPOS NE\nEU\tX\tB-ORG\n", "", r"upos \(X\) or ne"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(file, content, field, message):
    with pytest.raises(UserError, match=message):
        read_tagged(file(content), label_field=field)


def test_a_models_labels_choose_among_columns(file):
    both = file("# global.columns = FORM UPOS NE\nEU\tX\tB-ORG\n")
    assert read_tagged(both, labels=["O", "B-ORG"]).tags == [["B-ORG"]]
    assert read_tagged(both, labels=["X", "NOUN"]).tags == [["X"]]


def test_a_zero_is_outside_and_any_other_stray_tag_is_refused(file):
    data = read_tagged(file(TABS.replace("#\tO", "#\t0")))
    assert data.in_scheme(data.scheme).tags == TAGS
    with pytest.raises(UserError, match="line 5: the tag 'LOC' is not in the IOB1 scheme"):
        read_tagged(file(TABS.replace("I-LOC", "LOC"))).require_one_scheme()


def test_a_spreadsheets_quotes_are_taken_off(file):
    data = read_tagged(file('"a"\t"X"\n""""\tY\n"\tY\n', "sheet.tsv"))
    assert (data.words, data.labels) == ([["a", '"', '"']], ["X", "Y"])


def test_one_tag_alone_is_refused_with_its_line(file):
    with pytest.raises(UserError, match=r"line 2: .* tag 'O'"):
        read_tagged(file("\na\tO\nb\tO\n")).require_classes()


@pytest.mark.parametrize("text", [CONLLU, COLUMNS, TABS])
def test_writing_changes_the_tags_and_nothing_else(text):
    old = parse_conll(text.split("\n"), "old")
    column, tags = old.tag_column(), [[f"{w[0]}!" for w in words] for words in old.words()]
    new = parse_conll(old.with_tags(tags, column), "new")
    assert new.cells(column) == tags
    assert "\n".join(new.with_tags(old.cells(column), column)) == text


def test_a_column_of_something_else_is_not_overwritten():
    old = parse_conll(["EU NNP", "rejects VBZ"], "old")
    assert column_for_tags(old, ["NNP", "VBZ"]) == 1
    column = column_for_tags(old, ["O", "B-ORG"])
    assert old.with_tags([["B-ORG", "O"]], column) == ["EU NNP B-ORG", "rejects VBZ O"]
    with pytest.raises(UserError, match="upos of old holds other tags"):
        column_for_tags(parse_conll(CONLLU.split("\n")[:8], "old"), ["O", "B-ORG"])


@pytest.mark.parametrize(
    ("content", "sentences", "has_columns"),
    [
        (COLUMNS, WORDS, True),
        (TABS, WORDS, True),
        ("EU\nrejects\n\n#\nBonn\n", WORDS, True),
        ("EU rejects\n\n# Bonn\n", [WORDS[0], [], WORDS[1]], False),
        ("It rains .\nIt pours .\n", [["It", "rains", "."], ["It", "pours", "."]], False),
        ("Hello\nWorld\n", [["Hello"], ["World"]], False),
    ],
)
def test_prose_is_told_from_columns(file, content, sentences, has_columns):
    [opened] = open_inputs(file(content))
    assert is_conll(opened, ["O", "I-ORG", "."], WORDS_FIELD) == has_columns
    if has_columns:
        assert parse_conll(list(opened), "it").words() == sentences
    else:
        assert list(read_sentences(opened, WORDS_FIELD)) == sentences


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", '{"id": 7, "tokens": ["EU", "is", "in"], "ner_tags": ["I-ORG", "O", "O"]}'),
        ("a.txt", '{"text": "EU is in", "tags": ["I-ORG", "O", "O"]}'),
        ("a.csv", "id,text,tags\n7,EU is in,I-ORG O O\n"),
        ("a.csv", "tokens,tags\n\"['EU', 'is', 'in']\",\"['I-ORG', 'O', 'O']\"\n"),
        ("a.tsv", "id\ttext\ttags\n7\tEU is in\tI-ORG O O\n"),
    ],
)
def test_a_record_is_a_sentence(file, name, content):
    data, [opened] = read_tagged(file(content, name)), open_inputs(file(content, name))
    assert (data.words, data.tags) == ([["EU", "is", "in"]], [["I-ORG", "O", "O"]])
    assert not is_conll(opened, ["O", "I-ORG"], WORDS_FIELD)
    assert list(read_sentences(opened, WORDS_FIELD)) == data.words


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"tokens": ["a", "b"], "tags": [0, 1]}', "line 1: the tags are not all names"),
        ("a.jsonl", '{"tokens": ["a", "b"], "tags": ["O"]}', "line 1: 2 words and 1 tags"),
        ("a.csv", "token,tag\nEU,I-ORG\nrejects,O\n", "one word in each record"),
    ],
)
def test_records_that_are_not_tagged_sentences_are_refused(file, name, content, message):
    with pytest.raises(UserError, match=message):
        read_tagged(file(content, name))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('"Dr. Li didn\'t pay $3.50," he said.', '" Dr. Li did n\'t pay $ 3.50 , " he said .'),
        ("See http://a.b/c?d=1, @bob's (U.S.) :)", "See http://a.b/c?d=1 , @bob 's ( U.S. ) :)"),
        ("I do n't know what 's on...", "I do n't know what 's on ..."),
        ("Nov. 5 is cut already .", "Nov. 5 is cut already ."),
        ("We stayed in 'London' last week.", "We stayed in ' London ' last week ."),
        ("The ferry—Oslo to Kiel--was late.", "The ferry — Oslo to Kiel -- was late ."),
        ("*Oslo*/Kiel,Bonn…Rome(‘Italy’)", "* Oslo * / Kiel , Bonn … Rome ( ‘ Italy ’ )"),
        ("O'Brien's AT&T e-mail: a@b.org", "O'Brien 's AT&T e-mail : a@b.org"),
        ("Et l'Italie, «Rome» ?", "Et l' Italie , « Rome » ?"),
        ("दिल्ली, भारत।", "दिल्ली , भारत ।"),
        ("我住在北京市。用iPhone", "我 住 在 北 京 市 。 用 iPhone"),
    ],
)
def test_punctuation_is_split_off(text, words):
    assert split_words(text) == words.split()


def test_text_is_cut_as_the_training_sentences_were():
    assert split_words("서울에 A4", find_unit("서울에산다")) == list("서울에A4")
    unit = find_unit(["我", "住在", "北京市", "。"])
    assert split_words("我 住在 北京市。", unit) == ["我", "住在", "北京市", "。"]
    with pytest.raises(UserError, match="no spaces between them"):
        split_words("我住在北京市。", unit)


def test_the_held_out_tenth_ignores_order_and_shares_no_sentence():
    data = Tagged([[str(n % 100)] for n in range(200)], [["A"]] * 200)
    train, valid = data.hold_out()
    assert (len(train), len(valid)) == (180, 20)
    assert not any(words in train.words for words in valid.words)
    assert sorted(data.select(range(199, -1, -1)).hold_out()[1].words) == sorted(valid.words)


@pytest.mark.data
@pytest.mark.parametrize(
    ("name", "sentences", "words", "labels"),
    [
        ("ud_english_ewt/en_ewt-ud-test.conllu.gz", 2077, 25094, 17),
        ("wnut17/wnut17train.conll", 3394, 62730, 13),
    ],
)
def test_real_files_have_their_published_sizes(name, sentences, words, labels):
    data = read_tagged(data_file(name))
    assert (len(data), sum(map(len, data.words)), len(data.labels)) == (sentences, words, labels)


def test_a_run_of_the_first_release_still_reads_the_last_column(file):
    with encoded_as("", former="header"):
        assert read_tagged(file("EU B-ORG O\nBonn B-LOC B-LOC\n")).tags == [["O", "B-LOC"]]


@pytest.mark.parametrize("comment", ["#note\tone two", "#note\ta\tb", "# note\ta\tb"])
def test_a_comment_may_hold_tabs(tmp_path, comment):
    lines = [comment, "#tag\tO", "# a remark\twith\ttabs", "#\tO", "Ann\tB-PER", "ran\tO"]
    (tmp_path / "a.conll").write_text("\n".join(lines))
    assert read_tagged(tmp_path / "a.conll").words == [["#tag", "#", "Ann", "ran"]]
