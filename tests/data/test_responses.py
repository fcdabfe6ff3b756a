import json

import numpy as np
import pytest
from tiny_models import write_model, write_tokenizer

import lm
from lm.data import Pairs
from lm.data.batches.responses import cut_exchange, encode_exchange, response_batches
from lm.data.formats.texts import Fields
from lm.data.parallel import holds_responses, read_pairs, read_responses, stream_pairs
from lm.saved.loading import open_stored
from lm.text import ByteTokenizer
from support import hub_model

BYTES = ByteTokenizer()
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)


def test_each_response_and_its_end_are_the_only_targets():
    texts = {"two and two?": " four", "": "no prompt", "é": "ü\nx", "a": "b"}
    exchanges = [encode_exchange(BYTES, *pair, join=False) for pair in texts.items()]
    batches = response_batches(exchanges, batch_size=3)
    found = {}
    for cursor in range(len(batches)):
        for inputs, targets, positions in zip(*batches.batch(cursor, 0, np.arange(3)), strict=True):
            if (learned := np.flatnonzero(targets >= 0)).size:
                assert inputs[0] == BYTES.bos_id and targets[learned[-1]] == BYTES.eos_id
                assert (positions[learned] == learned).all() and positions.max() == learned[-1]
                assert (targets[learned[:-1]] == inputs[learned[1:]]).all()
                found[BYTES.decode(inputs[: learned[0] + 1])] = BYTES.decode(targets[learned])
    assert found == texts


def test_a_chat_model_learns_its_turn_as_it_will_be_asked_for_it(tmp_path):
    write_tokenizer(write_model(tmp_path, "llama"), framed=False, chat_template=TEMPLATE)
    tokenizer = open_stored(tmp_path).tokenizer
    ids, given = encode_exchange(tokenizer, "hi", "yes </s>")
    assert list(ids[:given]) == list(tokenizer.chat([{"role": "user", "content": "hi"}]))
    assert tokenizer.decode(ids[given:]).startswith("yes")
    assert list(np.flatnonzero(ids[given:] == tokenizer.eos_id)) == [len(ids) - given - 1]


@pytest.mark.parametrize("pair", [("it is ", "so"), ("it is", " so"), ("it is", "so")])
def test_the_space_between_a_prompt_and_its_response_may_be_on_either_side(tmp_path, pair):
    tokenizer = open_stored(write_model(tmp_path, "gpt2")).tokenizer
    ids, given = encode_exchange(tokenizer, *pair)
    assert list(ids) == [*tokenizer.prompt("it is so"), tokenizer.eos_id]
    assert given == len(tokenizer.prompt("it is"))


@pytest.mark.hub
def test_a_space_that_ends_a_prompt_goes_with_the_next_word():
    model = lm.load(hub_model("distilbert/distilgpt2"))
    prompt = "The capital of Italy is"
    for pair in ((prompt + " ", "Rome"), (prompt, " Rome"), (prompt, "Rome")):
        assert model.evaluate(Pairs.of(*zip(pair))).nll == pytest.approx(14.99, abs=0.01)
    bare, spaced = lm.generate(model, [prompt, prompt + " "], max_tokens=3, temperature=0)
    assert bare == " " + spaced


@pytest.mark.parametrize(
    ("prompt", "response", "kept"),
    [
        ("abcdefghij", " x", "fghij| x"),
        ("a", " bcdefghijk", "a| bcdefg"),
        ("abcde", " vwxyz", "cde| vwxy"),
    ],
)
def test_a_cut_pair_keeps_the_prompts_end_and_the_responses_start(prompt, response, kept):
    ids, given = cut_exchange(encode_exchange(BYTES, prompt, response), context=8)
    assert f"{BYTES.decode(ids[:given])}|{BYTES.decode(ids[given:])}" == kept
    assert len(ids) == 9 and ids[0] == BYTES.bos_id
    assert (ids[-1] == BYTES.eos_id) == kept.endswith(response)


@pytest.mark.parametrize("names", ["input output", "context response", "source target"])
@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
def test_an_instruction_is_read_before_its_input(tmp_path, names, suffix):
    header = ["instruction", *names.split()]
    rows = [["Say hello.", "", "hello"], ["Reverse the words.", "red green", "green red"]]
    lines = [",".join(row) for row in (header, *rows)]
    if suffix == "jsonl":  # The first record has no input at all.
        lines = [json.dumps({k: v for k, v in zip(header, row, strict=True) if v}) for row in rows]
    (file := tmp_path / f"pairs.{suffix}").write_text("\n".join(lines))
    pairs = read_pairs(file)
    assert pairs.sources == ["Say hello.", "Reverse the words.\n\nred green"]
    assert pairs.targets == ["hello", "green red"]
    assert read_pairs(file, None, *pairs.fields) == pairs and holds_responses(file, *pairs.fields)
    assert [
        row.source for row in stream_pairs(file, Fields(), pairs.fields, False)
    ] == pairs.sources
    assert read_pairs(file, text_field="instruction").sources == [row[0] for row in rows]


def test_pairs_with_no_response_are_counted_and_located(tmp_path, caplog):
    file = tmp_path / "pairs.csv"
    file.write_text("Prompt,Response\nshort one,yes\nno answer,\na rather longer one,no\n")
    assert read_responses(file).targets == ["yes", "no"]
    assert "1 of 3 pairs" in caplog.text and "no response. The first is on line 3" in caplog.text


@pytest.mark.parametrize(
    ("name", "content", "fields", "expected"),
    [
        ("a.jsonl", '{"prompt": "a b", "completion": "c"}', (), True),
        ("a.tsv", "PROMPT\tresponse\na b\tc", (), True),
        ("a.jsonl", '{"prompt": "a", "response": "c", "text": "a c"}', (), False),
        ("a.csv", "id,sentence\n1,a b", (), False),
        ("a.jsonl", '{"instruction": "a b", "input": "", "output": "c"}', (), True),
        ("a.csv", "instruction,context,response\na b,,c", (), True),
        ("a.txt", "prompt,response\na,b", (), False),
        ("a.jsonl", '{"q": "a b", "a": "c"}', ("q", "a"), True),
        ("a.csv", "id,sentence\n1,a b", ("q", "a"), False),
    ],
)
def test_pairs_are_told_from_plain_text(tmp_path, name, content, fields, expected):
    (tmp_path / name).write_text(content)
    assert holds_responses(tmp_path / name, *fields) == expected
