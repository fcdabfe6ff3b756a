import json

import pytest

from lm.data import read_questions
from lm.data.questions import read_label_questions
from lm.errors import UserError
from support import data_file

ASKED = "Question: Q\nAnswer:"


@pytest.fixture
def saved(tmp_path):
    def save(content, name="q.jsonl"):
        text = content if isinstance(content, str) else "\n".join(map(json.dumps, content))
        (tmp_path / name).write_text(text, encoding="utf-8")
        return tmp_path / name

    return save


def plain(questions):
    return [(q.context, list(q.choices), q.answer) for q in questions]


@pytest.mark.parametrize(
    ("record", "context", "answer"),
    [
        ({"sentence_bad": "y", "sentence_good": "x", "field": "syntax"}, "", 0),
        ({"goal": "Q", "sol2": "y", "sol1": "x"}, ASKED, None),
        ({"ctx": "C", "endings": ["x", "y"], "label": "0"}, "C", 0),
        (
            {
                "question": "Q",
                "choices": {"text": ["x", "y"], "label": ["B", "A"]},
                "answerKey": "A",
            },
            ASKED,
            1,
        ),
        (
            {"question": "Q", "context": "C", "answerA": "x", "answerB": "y", "label": 2},
            f"C\n{ASKED}",
            1,
        ),
        ({"Question": "Q", "options": ["x", "y"], "Answer": " b"}, ASKED, 1),
        ({"prompt": "C", "options": {"P": "x", "R": "y"}, "answer": "y"}, "C", 1),
        ({"context": "C", "choices": ["x", "y"], "label": -1}, "C", None),
    ],
)
def test_usual_layouts_are_found(saved, record, context, answer):
    assert plain(read_questions(saved([record]))) == [(context, ["x", "y"], answer)]


@pytest.mark.parametrize(
    ("table", "settings"),
    [
        ("Quiz\n\nquestion;A;B;C;answer\nQ;x;y;;B\n", {}),
        (
            "question,choices,answer\nQ,\"['x', 'y']\",1.0\nquestion,choices,answer\n",
            {"answers_are": "from0"},
        ),
        (
            "Q,x,y,2\n",
            {
                "template": "Question: {1}\nAnswer:",
                "choice_fields": ["2", "3"],
                "answer_field": "4",
            },
        ),
    ],
)
def test_tables_are_read_as_spreadsheets_save_them(saved, table, settings):
    assert plain(read_questions(saved(table, "q.csv"), **settings)) == [(ASKED, ["x", "y"], 1)]


def test_a_blank_is_filled_with_each_choice(saved):
    record = {"sentence": "So _ won.", "option1": "Ann", "option2": "Bo", "answer": "Bo"}
    wholes = [("", ["So Ann won.", "So Bo won."], 1)]
    assert plain(read_questions(saved([record]), scored="whole")) == wholes
    cloze = {"sentence": "So _ won.", "choices": ["Ann", "Bo"], "answer": "Bo"}
    assert plain(read_questions(saved([cloze]))) == wholes


def test_a_field_of_choices_can_be_always_right(saved):
    questions = read_questions(saved("x\ty\n", "q.tsv"), None, ["1", "2"], answer_field="2")
    assert plain(questions) == [("", ["x", "y"], 1)]


def test_a_template_fills_slots_and_never_reads_a_value_as_one(saved):
    path = saved([{"a": "{b}", "b": 3, "options": ["x", "y"]}])
    [question] = read_questions(path, "{{{a}}} {b}\n{choices}")
    assert question.context == "{{b}} 3\n- x\n- y"


def test_one_reading_of_the_answers_serves_a_whole_file(saved):
    def answers(*given, choices=("x", "y"), **settings):
        path = saved([{"choices": choices, "answer": answer} for answer in given])
        return [question.answer for question in read_questions(path, **settings)]

    assert answers(1, 0, None) == [1, 0, None]
    assert answers(1, 2) == [0, 1]
    assert answers("a", "A", choices=["A", "a"], answers_are="texts") == [1, 0]
    with pytest.raises(UserError, match="--answers_are=from0 or --answers_are=from1"):
        answers(1, 1)
    assert answers(1, 1, answers_are="from0") == [1, 1]
    assert answers(1, 1, answers_are="from1") == [0, 0]
    with pytest.raises(UserError, match="line 3: the answer '2' is none of the choices: '0', '1'"):
        answers(0, 1, 2)


@pytest.mark.parametrize(
    ("content", "settings", "message"),
    [
        ("\n", {}, "is empty"),
        ([{"p": "x", "q": "y"}], {}, "which fields hold the choices.*'p', 'q'"),
        ([{"p": "x"}], {"choice_fields": ["p", "r"]}, "no field 'r'"),
        ([{"choices": ["x", "y"]}, {"choices": ["x"]}], {}, "line 2 needs two choices"),
        ([{"choices": "x or y"}], {}, "line 1: the field 'choices' must hold a list"),
        ([{"choices": [["x"], "y"]}], {}, "line 1: found"),
        ([{"choices": ["x", "y"]}], {"template": "{goal}"}, "line 1: there is no field 'goal'"),
    ],
)
def test_bad_files_are_refused_with_the_place(saved, content, settings, message):
    with pytest.raises(UserError, match=message):
        read_questions(saved(content), **settings)


def test_targets_must_match_the_questions(saved):
    path = saved([{"choices": ["x", "y"]}] * 2)
    assert [q.answer for q in read_questions(path, targets=saved("1\n0\n\n", "t.lst"))] == [1, 0]
    with pytest.raises(UserError, match="has 1 lines, for 2 questions"):
        read_questions(path, targets=saved("1\n", "t.lst"))


@pytest.mark.parametrize(
    ("name", "content", "answers"),
    [
        ("a.txt", "1 ||| fine\n-1 ||| poor\n", [1, 0]),
        ("a.csv", "text,label\nfine,1\npoor,\n", [1, None]),
        ("a.jsonl", [{"text": "fine"}, {"text": "poor"}], [None, None]),
        ("a.txt", "fine\npoor\n", [None, None]),
    ],
)
def test_texts_to_classify_need_no_labels(saved, name, content, answers):
    questions = read_label_questions(saved(content, name), {"-1": "bad", "1": "good"}, "{text}:")
    expected = zip(["fine:", "poor:"], [["bad", "good"]] * 2, answers, strict=True)
    assert plain(questions) == list(expected)


def test_a_label_that_is_not_listed_is_refused(saved):
    with pytest.raises(UserError, match="line 2: the label 'meh' is not one of bad, good"):
        read_label_questions(saved("good ||| fine\nmeh ||| so so\n", "a.txt"), ["bad", "good"])


@pytest.mark.data
def test_blimp_and_piqa_need_no_flags():
    pairs = read_questions(data_file("blimp/npi_present_1.jsonl"))
    assert len(pairs) == 1000 and {(pair.context, pair.answer) for pair in pairs} == {("", 0)}
    labels = data_file("piqa/valid-labels.lst")
    questions = read_questions(data_file("piqa/valid.jsonl"), targets=labels)
    assert [question.answer for question in questions] == list(map(int, labels.read_text().split()))
    assert questions[1].context == "Question: dresser\nAnswer:"
