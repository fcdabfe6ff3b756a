"""Reading questions, extracting spans, and `lm answer` with each kind of reader."""

import csv
import dataclasses
import itertools
import json
import random

import numpy as np
import pytest
from tiny_models import write_model, write_tokenizer

import lm
from lm.data.answers import read_qa
from lm.data.batches.answers import Windowing
from lm.errors import UserError
from lm.inference.answering import Query, write_answers
from lm.kinds.span_extractor.model import best_span
from lm.text import ByteTokenizer
from support import call_lm, data_file, hub_model

PEOPLE = ["Ann", "Bob", "Cy", "Di", "Ed", "Flo"]
TOWNS = ["Oslo", "New York", "Rome", "San José", "Lima"]
CONTEXT = "It is cold.\r\nBob lives in Rome, and Ann in Rome."


def homes(count, seed):
    """A third of the questions are about someone who is not there."""
    rng = random.Random(seed)
    for _ in range(count):
        *present, absent = rng.sample(PEOPLE, 3)
        towns = dict(zip(present, rng.sample(TOWNS, 2), strict=True))
        filler = ("It rains. " * rng.randrange(6) for _ in towns)
        context = "".join(f"{x} lives in {towns[x]}. {next(filler)}" for x in present)
        for name in (*present, absent):
            yield {
                "question": f"Where is {name}?",
                "context": context,
                "answer": towns.get(name, ""),
            }


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def lines_of(*arguments, **options):
    return list(map(json.loads, call_lm(*arguments, "--json", **options).stdout.splitlines()))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("answer")
    keys = {"data.train": str(write_records(folder / "train.jsonl", homes(300, 0)))}
    keys |= {"data.context": 24, "model.width": 32, "model.layers": 1, "problem.shapes": 1}
    lm.train(lm.load_config("answer", keys | {"train.steps": 300}), folder / "run")
    return folder / "run"


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    folder = tmp_path_factory.mktemp("index")
    texts = {"a": "Ann lives in Oslo.", "b": "It rains. Bob lives in San José.", "c": "It rains."}
    corpus = write_records(folder / "c.jsonl", ({"id": i, "text": t} for i, t in texts.items()))
    call_lm("search", "--model=bm25", f"--corpus={corpus}", f"--index={folder / 'index'}")
    return folder / "index"


def test_every_layout_gives_the_same_examples(tmp_path):
    start = CONTEXT.rindex("Rome")
    asked, where = {"question": "Ann?", "context": CONTEXT}, {"answer_start": start}
    listed = {"text": ["Rome"], "answer_start": [start]}
    qas = [{"question": "Ann?", "answers": [{"text": "Rome", **where}]}]
    qas += [{"question": "Cy?", "answers": [], "is_impossible": True}]
    squad = {"version": "2", "data": [{"paragraphs": [{"context": CONTEXT, "qas": qas}]}]}
    none = {"question": "Cy?", "context": CONTEXT}
    hub = [asked | {"answers": listed}, none | {"answers": {"text": [], "answer_start": []}}]
    (tmp_path / "a.json").write_text(json.dumps(squad))
    (tmp_path / "b.json").write_text(json.dumps(squad, indent=1))
    (tmp_path / "c.json").write_text(json.dumps({"data": hub}))
    write_records(tmp_path / "d.jsonl", hub)
    write_records(
        tmp_path / "e.jsonl", [asked | where | {"answer": "Rome"}, none | {"answer": None}]
    )
    with (tmp_path / "f.csv").open("w", newline="") as file:
        csv.writer(file).writerows([list(hub[0]), *(row.values() for row in hub)])
    for file in tmp_path.iterdir():
        first, second = read_qa(file).rows
        assert first.context[first.span()[0] :] == "Rome.", file.name
        assert (first.answers, second.answers, second.span()) == (("Rome",), (), None)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"answer": "Paris"}, r"line 2 \(id q\): the answer 'Paris' is not in its context"),
        ({"question": " "}, "line 2.*question is empty"),
        ({"answer": {"start": 1}}, "line 2.*no `text`"),
        ({"context": ["Rome"]}, "line 2.*where one text"),
    ],
)
def test_a_bad_record_is_named(tmp_path, change, message):
    good = {"id": "q", "question": "Ann?", "context": CONTEXT, "answer": "Rome"}
    with pytest.raises(UserError, match=message):
        read_qa(write_records(tmp_path / "bad.jsonl", [good, good | change]))


def test_white_space_in_an_answer_matches_any(tmp_path):
    record = {"question": "Who?", "context": "It is Mary\r\n Shelley.", "answer": "Mary Shelley"}
    assert read_qa(write_records(tmp_path / "a.jsonl", [record])).rows[0].span() == (6, 20)


def test_the_best_span_is_that_of_brute_force():
    for seed, longest in itertools.product(range(20), (1, 3, 30)):
        x = np.random.default_rng(seed).normal(size=(9, 2))
        spans = [(i, j, x[i, 0] + x[j, 1]) for i in range(9) for j in range(i, min(i + longest, 9))]
        assert best_span(x, longest) == max(spans, key=lambda span: span[2])


def test_windows_hold_the_whole_question_and_every_short_span():
    cutter = Windowing(ByteTokenizer(), 2)
    for length in range(1, 100):
        windows = cutter.windows("why", "x" * length, 24, "")
        assert all(len(w.tokens) <= 24 and bytes(w.tokens[1:4].tolist()) == b"why" for w in windows)
        for start in range(length):
            end = min(start + 8, length)
            assert any(w.spans[0, 0] <= start and end <= w.spans[-1, 1] for w in windows)
    with pytest.raises(UserError, match="Q is too long"):
        cutter.windows("why" * 6, "x", 24, "Q")


def test_an_extractor_learns_to_answer_and_to_abstain(run, tmp_path):
    data = write_records(tmp_path / "test.jsonl", homes(10, 1))
    [scores] = lines_of("eval", f"--model={run}", f"--data={data}")
    assert scores["exact_match"] > 0.9 and scores["unanswerable"] == 10
    found = lines_of("answer", f"--model={run}", f"--input={data}", "--noabstain")
    assert len(found) == 30 and all(row["answer"] for row in found)


def test_an_answer_is_a_slice_of_a_long_context(run):
    context = "It rains. " * 50 + "BOB lives in SAN\r\n José. It rains."
    found = lm.answer(lm.load(run), "Where is Bob?", context)
    assert found.answer == "SAN\r\n José" == context[found.start : found.end]


def test_a_tuned_encoder_can_be_exported(tmp_path):
    data = write_records(tmp_path / "train.jsonl", homes(4, 0))
    keys = {"init": str(write_model(tmp_path / "bert", "bert_masked")), "train.steps": 1}
    keys |= {"data.train": str(data), "data.valid": str(data), "optimizer.name": "sgd"}
    data.write_text(data.read_text().lower().replace("where is ", "").replace("?", ""))
    lm.train(lm.load_config("answer", keys), tmp_path / "run")
    lm.export(tmp_path / "run", tmp_path / "out")
    ours, again = (
        lm.answer(lm.load(tmp_path / x), "bob", "bob is in rome") for x in ("run", "out")
    )
    assert ours == again and lm.load(tmp_path / "out").abstains


def test_an_index_gives_the_source_or_nothing(run, index):
    asked = "Where is Bob?\n\nxyzzy\n"
    bob, *others = lines_of(
        "answer", f"--model={run}", f"--index={index}", "--input=-", input=asked
    )
    assert bob["answer"] == "San José" and [source["id"] for source in bob["sources"]] == ["b"]
    assert [(row["answer"], row["sources"]) for row in others] == [("", [])] * 2


def test_passages_are_fitted_and_the_question_is_kept():
    def read(passages, room, reply=None, titles=()):
        query = Query("Where is {context} Zed?", passages, titles=titles)
        write = (lambda prompts: [reply]) if reply else list
        return write_answers([query], "{context}|{question}", lambda p: len(p) <= room, write)[0]

    assert read(["aaa", "bbb", "ccc"], 33)[:2] == ("aaa\n\nbbb|Where is {context} Zed?", range(2))
    assert read(["aaa", "bbb"], 99, titles=["", "B"]).answer.startswith("aaa\n\nB: bbb|")
    part = read(["it is so. " * 300 + "Zed is in Oslo. " + "it is so. " * 50], 100).answer
    assert "Zed is in Oslo" in part and part.endswith("|Where is {context} Zed?")
    for refusal in ("Unanswerable.", "The text does not mention Zed."):
        assert read(["aaa"], 99, refusal)[:2] == ("", ())
    with pytest.raises(UserError, match="no room"):
        read(["aaa"], 20)


@pytest.mark.parametrize("name", ["t5", "llama"])
def test_a_writer_answers_as_it_generates(name, index, tmp_path):
    template = "{% for m in messages %}{{ m.content }}.{% endfor %}"
    write_tokenizer(write_model(tmp_path, name), name == "t5", chat_template=template)
    model, text = lm.load(tmp_path), "ann oslo"
    if name == "t5":
        [expected] = model.predict([text], beams=1, max_tokens=3)
    else:
        chat = model.tokenizer.chat([{"role": "user", "content": text}])
        expected = lm.generate(model, chat, 3, temperature=0)
    settings = {"prompt": "{question} {context}", "max_tokens": 3}
    assert lm.answer(model, "ann", "oslo", **settings).answer == expected.strip() != ""
    assert lm.answer(model, "xyzzy", index=index, **settings)[:2] == ("", [])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--question=Who?"], "--context or --index"),
        (["--context=Ann"], "--question or --input"),
        (["--question=", "--context=Ann"], "empty"),
        (["--question=Who?", "--context=Ann", "--top=2"], "--top needs --index"),
        (["--question=Who?", "--context=Ann", "--prompt=x"], "prompt does not apply"),
        ([f"--question={'why ' * 50}", "--context=Ann"], "too long"),
    ],
)
def test_mistakes(run, flags, message):
    assert message in call_lm("answer", f"--model={run}", *flags, status=2).stderr


@pytest.mark.peer
@pytest.mark.parametrize("family", ["bert", "roberta", "distilbert"])
def test_heads_come_from_and_go_to_transformers(family, tmp_path):
    transformers, torch = pytest.importorskip("transformers"), pytest.importorskip("torch")
    torch.manual_seed(0)
    sizes = {"vocab_size": 40, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(family, **sizes, initializer_range=0.5)
    auto = transformers.AutoModelForQuestionAnswering
    auto.from_config(config).save_pretrained(tmp_path / "in")
    write_tokenizer(tmp_path / "in")
    model = dataclasses.replace(lm.load(tmp_path / "in"), abstains=True, window=99)
    lm.export(model, tmp_path / "out")
    again = lm.load(tmp_path / "out")
    assert (again.abstains, again.window) == (True, 99)

    keys = {"init": str(tmp_path / "in"), "data.context": 24}
    assert not lm.load_config("answer", keys).head.marks_matches

    question, context = "who", "the old owl sees a ship."
    inputs = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")(
        question, context, return_tensors="pt", return_offsets_mapping=True
    )
    offsets = inputs.pop("offset_mapping")[0].tolist()
    inside = [i for i, part in enumerate(inputs.sequence_ids()) if part == 1]
    inside = [i for i in inside[1:] if context[slice(*offsets[i])].strip()]
    [found] = again.predict([(question, context)], abstain=False)
    for folder in ("in", "out"):
        output = auto.from_pretrained(tmp_path / folder)(**inputs)
        first, last = (x[0, [0, *inside]].softmax(0)[1:] for x in output.to_tuple()[:2])
        chances = torch.outer(first, last).triu()
        i, j = (inside[k] for k in divmod(int(chances.argmax()), len(inside)))
        assert (found.start, found.end) == (offsets[i][0], offsets[j][1])
        assert found.score == pytest.approx(chances.max().item(), 1e-3)


@pytest.mark.hub
@pytest.mark.data
def test_distilbert_answers_squad():
    squad = read_qa(data_file("squad/dev-v1.1.json.gz"))
    model = lm.load(hub_model("distilbert/distilbert-base-cased-distilled-squad"))
    found = [each.answer for each in model.predict(squad.rows[:2])]
    assert len(squad) == 10_570 and found == ["Denver Broncos", "Carolina Panthers"]
