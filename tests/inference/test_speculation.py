"""A draft changes how soon a text comes, and not the text."""

import collections
import dataclasses

import jax
import numpy as np
import pytest
from scipy import stats
from tiny_models import write_model, write_tokenizer
from toy_models import Rule, chaotic, constant, counted

import lm
from lm import layers
from lm.errors import UserError
from lm.inference import Decoding, TextModel, complete, with_draft
from lm.models import Decoder, NeuralLM
from lm.text.plain import CharTokenizer
from support import call_lm, made_up_prose

LETTERS = CharTokenizer("abcd")
SIZE = LETTERS.vocab_size
SETTINGS = [{"temperature": 0}, {"seed": 1}, {"seed": 2, "top_k": 3, "no_repeat_ngram_size": 4}]


def text_model(model, split="file"):
    return TextModel(model, LETTERS, 0, split)


@pytest.mark.parametrize("context", [None, 6])
@pytest.mark.parametrize("lookahead", [1, 4])
def test_any_draft_gives_the_models_own_text(context, lookahead):
    rule = chaotic(SIZE, context)
    near = Rule(lambda h: rule.logits(h) + chaotic(SIZE, seed=1).logits(h) / 3, SIZE, context)
    for split, draft in [("file", near), ("lines", near), ("file", chaotic(SIZE, 3, seed=2))]:
        model = text_model(rule, split)
        drafted = with_draft(model, text_model(draft), lookahead)
        for settings in SETTINGS:
            texts = (lm.generate(m, ["ab", ""], 25, **settings) for m in (model, drafted))
            assert next(texts) == next(texts)
        assert 0 < drafted.model.counts["accepted"] < drafted.model.counts["proposed"]


def test_samples_have_the_models_distribution_and_not_the_drafts():
    shares = np.zeros((2, SIZE))
    shares[:, LETTERS.encode("abcd")] = [[0.4, 0.3, 0.2, 0.1], [0.1, 0.1, 0.1, 0.7]]
    drafted = with_draft(*(text_model(constant(own)) for own in shares))
    [samples] = complete(drafted, ["a"], Decoding(50, n=20))
    counts = collections.Counter("".join(sample.text for sample in samples))
    assert stats.chisquare([counts[c] for c in "abcd"], [400, 300, 200, 100]).pvalue > 0.001


@pytest.mark.parametrize("mixer", [layers.Attention(heads=2), layers.LSTM()], ids=["cache", "lstm"])
def test_a_network_takes_back_what_was_wrongly_proposed(mixer):
    decoder = Decoder(SIZE, context=16, width=8, layers=1, mixer=mixer, dtype="float32")
    shapes = jax.eval_shape(decoder.init, jax.random.key(0), *[np.zeros((1, 2), int)] * 2)["params"]
    rng = np.random.default_rng(0)
    params = jax.tree.map(lambda x: rng.normal(size=x.shape).astype("f") / 2, shapes)
    network = NeuralLM(decoder, params)
    assert network.can_rewind(network.empty(1, 16)) == isinstance(mixer, layers.Attention)
    near = dataclasses.replace(network, params=jax.tree.map(lambda x: x * 0.8, params))
    model = text_model(network)
    for draft in (near, chaotic(SIZE)):
        drafted = with_draft(model, text_model(draft))
        assert lm.generate(drafted, "ab", 40, seed=1) == lm.generate(model, "ab", 40, seed=1)
        assert 0 < drafted.model.counts["accepted"] < drafted.model.counts["proposed"]


def test_an_ngram_is_counted_with_the_tokenizer_of_an_imported_model(tmp_path):
    write_tokenizer(folder := write_model(tmp_path / "model", "llama"), framed=False)
    (corpus := tmp_path / "corpus.txt").write_text(made_up_prose(99))
    given = f"--config.data.train={corpus}", f"--config.tokenizer.source={folder}"
    call_lm("train", "--config=text:ngram", *given, f"--workdir={tmp_path}/draft")
    model, draft = lm.load(folder), lm.load(tmp_path / "draft")
    assert draft.tokenizer.digest == model.tokenizer.digest
    assert lm.generate(with_draft(model, draft), "the", 8) == lm.generate(model, "the", 8)
    with pytest.raises(UserError, match="imported tokenizer"):
        lm.export(draft, tmp_path / "draft.arpa")


def test_the_command_takes_a_draft_with_the_same_tokenizer(tmp_path):
    for name, text, order in [
        ("a", made_up_prose(99), 3),
        ("b", made_up_prose(80), 2),
        ("c", "x y z\n" * 9, 1),
    ]:
        lm.save(counted(text, order, split="file"), tmp_path / name)
    flags = "generate", f"--model={tmp_path}/a", "--prompt=the"
    assert call_lm(*flags, f"--draft={tmp_path}/b").stdout == call_lm(*flags).stdout
    assert "same tokenizer" in call_lm(*flags, f"--draft={tmp_path}/c", status=2).stderr
    with pytest.raises(UserError, match="Beam search"):
        lm.generate(with_draft(*[lm.load(tmp_path / "a")] * 2), "the", beams=2)
