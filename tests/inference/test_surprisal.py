import csv
import itertools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tiny_models import write_model
from toy_models import Rule, chaotic, constant, counted

import lm
from lm.data.batches.buckets import pad
from lm.inference import TextModel, score_words
from lm.inference.sliding import in_view
from lm.inference.surprisal import word_surprisals
from lm.text import ByteTokenizer
from support import call_lm, made_up_prose


@pytest.fixture(scope="module", params=["words", "bpe", "chars", "bytes"])
def model(request):
    return counted(made_up_prose(100), kind=request.param, lowercase=True)


@given(st.lists(st.sampled_from(["The", "owl", " ", "  ", "é", "猫", "garden", ","])).map("".join))
def test_the_words_are_those_typed_and_share_out_all_the_tokens(model, text):
    [scored] = lm.score(model, text)
    words = score_words(model.tokenizer, text, scored)
    assert [word.text for word in words if word.text] == [*text.split(), "</s>"]
    assert [id for word in words for id in word.tokens] == scored.tokens.tolist()
    assert sum(word.logprob for word in words) == pytest.approx(scored.logprob)
    for word in words[:-1]:
        alone = model.tokenizer.decode(model.tokenizer.encode(word.text))
        assert model.tokenizer.decode(word.tokens).strip() == alone


def test_space_counts_towards_the_next_word():
    model, text = TextModel(constant(np.ones(258)), ByteTokenizer(), 0), "ab  é c\t"
    words = score_words(model.tokenizer, text, next(lm.score(model, text)))
    assert [word.surprisal / math.log2(258) for word in words] == pytest.approx([2, 4, 3])


@pytest.mark.parametrize("split", ["file", "lines"])
def test_a_word_s_probability_is_that_of_all_the_texts_that_go_on_with_it(split):
    tokenizer, noise, longest = ByteTokenizer(), chaotic(258), 5

    def logits(history):
        allowed = [tokenizer.eos_id, *(tokenizer.encode("ab ") if len(history) <= longest else [])]
        return np.where(np.isin(np.arange(258), allowed), noise.logits(history), -np.inf)

    every = ["".join(t) for n in range(longest + 1) for t in itertools.product("ab ", repeat=n)]
    whole = TextModel(Rule(logits, 258), tokenizer, 0, "lines")
    chance = {t: math.exp(s.logprob) for t, s in zip(every, lm.score(whole, every), strict=True)}
    assert sum(chance.values()) == pytest.approx(1)

    def begin_with(words):
        prefix = " ".join(words)
        if not words:
            return sum(p for text, p in chance.items() if not text.startswith(" "))
        return sum(p for text, p in chance.items() if f"{text} ".startswith(f"{prefix} "))

    texts = ["a b a", "ab ba", "", "bb", "b aa"]
    found = word_surprisals(TextModel(whole.model, tokenizer, 0, split), texts)
    for words, own in zip(map(str.split, texts), found, strict=True):
        expected = [begin_with(words[: n + 1]) / begin_with(words[:n]) for n in range(len(words))]
        assert [2**-word.surprisal for word in own] == pytest.approx(expected)


def test_a_model_of_words_needs_no_correction():
    [words] = word_surprisals(counted(made_up_prose(100)), "the owl sees the zebra")
    assert [w.logprob for w in words] == pytest.approx([w.uncorrected_logprob for w in words])


def test_a_table_has_a_row_for_each_word_of_a_text_longer_than_the_context(tmp_path):
    model, text = (
        lm.load(write_model(tmp_path, "gpt2")),
        "the old owl sees a red ship at the far quay now",
    )
    (tmp_path / "items.csv").write_text(f"item,sentence,word\n=1,{text},x\n2,no,y\n")
    flags = f"--model={tmp_path}", f"--input={tmp_path}/items.csv", f"--output={tmp_path}/out.csv"
    assert "--words" in call_lm("score", *flags, status=2).stderr
    call_lm("score", *flags, "--words")
    rows = list(csv.DictReader((tmp_path / "out.csv").read_text("utf-8-sig").splitlines()))
    assert [(row["item"], row["word"], row["word (new)"]) for row in rows] == [
        *(("'=1", "x", word) for word in text.split()),
        ("2", "y", "no"),
    ]

    def ends_after(prefix):
        ids = in_view(model.model, model.framed(model.tokenizer.encode(prefix), False))
        logprobs, _ = model.model.start(*pad([ids], 1, model.model.context), model.model.context)
        return np.logaddexp.reduce(np.asarray(logprobs)[0, [0, 1, 2, 4, 5, 33]])

    assert len(model.tokenizer.encode(text)) > model.model.context
    masses = [ends_after(" ".join(text.split()[:n])) for n in range(len(rows))]
    corrections = [float(row["logprob"]) - float(row["uncorrected_logprob"]) for row in rows]
    np.testing.assert_allclose(corrections[:-1], np.diff(masses), atol=1e-4)
