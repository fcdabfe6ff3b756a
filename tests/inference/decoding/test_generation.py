"""Prompts, batches, stop strings, streams and chat."""

import dataclasses

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from toy_models import Rule, chaotic, constant, counted

from lm.data.batches.responses import encode_exchange
from lm.errors import UserError
from lm.inference import Chat, Decoding, TextModel, complete, generate, mixture_of, stream, tempered
from lm.text import ByteTokenizer
from lm.text.plain import CharTokenizer, WordTokenizer
from support import made_up_prose

LETTERS = CharTokenizer("abcd")  # After <unk>, <s> and </s>.


def reciting(text):
    """A model of bytes that says `text` after the start token, and then ends."""
    script = [*text.encode(), ByteTokenizer.eos_id]

    def logits(history):
        return np.where(np.arange(258) == script[min(len(history), len(script)) - 1], 0, -np.inf)

    return TextModel(Rule(logits, 258), ByteTokenizer(), 0, "lines")


def test_running_text_has_no_start_or_end_token():
    model = TextModel(constant([0, 0.45, 0.45, 0.1, 0, 0, 0], context=4), LETTERS, 0, "file")
    assert generate(model, max_tokens=40) == "a" * 40


def test_a_model_of_lines_stops_at_its_end_token():
    model = TextModel(constant([0, 0, 0.25, 0.75, 0, 0, 0]), LETTERS, 0, "lines")
    [texts] = complete(model, [""], Decoding(n=300))
    assert {text.finish for text in texts} == {"end"}
    lengths = [len(text.text) for text in texts]
    assert np.mean(lengths) == pytest.approx(3, abs=0.6)  # Geometric: three standard errors.


def test_the_seed_decides_the_text():
    model = TextModel(chaotic(), LETTERS, 0)
    assert generate(model, seed=1) == generate(model, seed=1) != generate(model, seed=2)
    assert generate(model, "ab", max_tokens=0) == generate(model, max_tokens=0, beams=2) == ""


@pytest.mark.parametrize(("prompt", "text"), [("", "a a"), ("unheard  of", " a a"), ("a ", "a a")])
def test_words_follow_the_prompt_after_one_space(prompt, text):
    model = TextModel(constant([0, 0, 0, 1]), WordTokenizer(["a"]), 0)
    assert generate(model, prompt, max_tokens=2) == text


def test_a_model_tuned_on_pairs_reads_a_prompt_as_it_did_in_training():
    model = dataclasses.replace(reciting("Q: Rome"), pair_fields=("", ""))
    read, logits = [], model.model.logits
    model.model.logits = lambda history: read.append(history) or logits(history)
    assert generate(model, "Q: ") == "Rome" and generate(model, "Q:") == " Rome"
    ids, given = encode_exchange(model.tokenizer, "Q: ", "Rome")
    assert read[0] == tuple(ids[:given])


@pytest.mark.parametrize(
    "settings", [{"temperature": 0}, {"top_p": 0.9, "seed": 3, "stop": "owl"}, {"beams": 3}]
)
def test_a_batch_gives_the_text_of_its_prompts_run_singly(settings):
    parts = [counted(made_up_prose(200), order) for order in (2, 3)]
    model = dataclasses.replace(parts[0], model=mixture_of(parts, [0.5, 0.5]))
    prompts = ["the old", "", "the cat sees the quiet", "the", "the red ship", "a", "owl"]
    texts = [best.text for [best] in complete(model, prompts, Decoding(**settings), batch_size=4)]
    assert texts == [generate(model, prompt, **settings) for prompt in prompts]
    assert len(set(texts)) > 2


@given(st.text("ab é語🙂", max_size=25), st.text("ab語", min_size=1, max_size=3))
def test_a_stream_shows_whole_characters_and_no_part_of_a_stop_string(text, stop):
    pieces = list(stream(reciting(text), "", Decoding(200, stop=[stop, "never"])))
    assert "".join(pieces) == text.partition(stop)[0]
    assert all(pieces)


def test_a_stream_does_not_wait_for_the_end_and_a_stop_string_ends_the_work():
    lengths = []
    model = Rule(lambda history: lengths.append(len(history)) or np.eye(7)[3], 7)
    model, decoding = TextModel(model, LETTERS, 0), Decoding(500, temperature=0)
    assert next(stream(model, "", decoding)) == "a" and lengths == [1]
    [[stopped]] = complete(model, ["aaa"], dataclasses.replace(decoding, stop="aaa"))
    assert stopped[:3] == ("", 3, "stop") and max(lengths) < 20


def test_a_dead_end_matters_only_before_a_stop_string():
    model = dataclasses.replace(reciting("abc"), split="file")
    assert generate(model, stop="c") == "ab"
    with pytest.raises(UserError, match="no token any probability"):
        generate(model)


def test_a_long_prompt_is_refused_unless_it_may_be_cut(warnings):
    model = TextModel(chaotic(context=4), LETTERS, 0)
    generate(model, "abc")
    assert not warnings
    text = generate(model, "abcabd", 3, temperature=0, long_prompt="cut")
    assert "7 tokens" in warnings[0] and "last 3" in warnings[0]
    assert text == generate(model, LETTERS.encode("abd"), 3, temperature=0)
    with pytest.raises(UserError, match="Prompt 2 has 5 tokens, and the model's context is 4"):
        list(complete(model, ["a", "abcd"], Decoding(long_prompt="refuse")))
    mixed = mixture_of([model, TextModel(chaotic(), LETTERS, 0)], [0.5, 0.5])
    for each in (model, tempered(dataclasses.replace(model, model=mixed), 2)):
        with pytest.raises(UserError, match=r"has 5 tokens.*--long_prompt=cut"):
            generate(each, "abcd")


def test_a_list_of_prompts_gives_a_list_and_a_list_of_ids_is_one_prompt():
    model, prompts = TextModel(chaotic(), LETTERS, 0), ["ab", "", LETTERS.prompt("cab")]
    alone = [generate(model, prompt, 9) for prompt in prompts]
    assert generate(model, prompts, 9, batch_size=2) == generate(model, iter(prompts), 9) == alone
    assert generate(model, ["ab"], 9) == alone[:1] and generate(model, []) == []
    assert generate(model, prompts[2].tolist(), 9) == alone[2]
    with pytest.raises(UserError, match="Prompt 2 is neither"):
        generate(model, ["a", None])


def test_each_prompt_of_a_batch_may_have_its_own_settings():
    model, prompts = TextModel(chaotic(), LETTERS, 0), ["a", "b", "c", "d"]
    settings = [Decoding(9, n=3), Decoding(2, 0), Decoding(5, beams=2), Decoding(30, stop="a")]
    alone = [next(complete(model, [p], own)) for p, own in zip(prompts, settings, strict=True)]
    assert list(complete(model, prompts, settings)) == alone


class Talkative(ByteTokenizer):
    def chat(self, messages, add_generation_prompt=True):
        return self.encode("".join(f"{m['role'][0]}:{m['content']};" for m in messages))


def test_a_chat_remembers_and_then_forgets_its_oldest_exchange(warnings):
    read = []
    model = Rule(lambda history: read.append(bytes(history)) or np.eye(258)[ord("x")], 258, 24)
    chat = Chat(TextModel(model, Talkative(), 0), Decoding(1, temperature=0), system="S")
    assert ["".join(chat.reply(message)) for message in "123"] == ["x"] * 3
    asked = [text for text in read if text[-4:-2] == b"u:"]  # The rest is read on the way there.
    assert asked == [b"s:S;u:1;", b"s:S;u:1;a:x;u:2;", b"s:S;u:2;a:x;u:3;"]
    assert len(warnings) == 1
    with pytest.raises(UserError, match="context is 24"):
        list(chat.reply("a message that is too long by itself"))
    assert len(chat.messages) == 5


def test_chat_needs_a_template():
    with pytest.raises(UserError, match="no chat template"):
        Chat(TextModel(chaotic(), LETTERS, 0), Decoding())


@pytest.fixture
def warnings(monkeypatch):
    said = []
    monkeypatch.setattr("logging.Logger.warning", lambda _, text, *args: said.append(text % args))
    return said
