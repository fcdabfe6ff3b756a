"""Pairs that are too long for a model, and text that it cannot spell."""

import json

import jax
import numpy as np
import pytest
from tiny_models import write_model

import lm
from lm.errors import UserError
from lm.layers import attention
from lm.models import Decoder
from lm.text.plain import CharTokenizer, WordTokenizer
from lm.training.loop import feed
from support import hub_model, resolved

TINY = {"tokenizer.kind": "bytes", "model.width": 16, "model.layers": 1, "train.batch_size": 4}


def write_pairs(folder, longest, response="b"):
    rows = [{"prompt": f"a{n}", "response": f" {response}"} for n in range(19)]
    rows.insert(2, {"prompt": "x" * longest, "response": f" {response}"})
    (folder / "pairs.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return {"data.train": str(folder / "pairs.jsonl"), "data.valid": str(folder / "pairs.jsonl")}


def rows_of(plan):
    batches = (
        plan.batches.batch(cursor, 0, np.arange(plan.batches.rows_in(cursor, 0)))
        for cursor in range(len(plan.batches))
    )
    return sum(int((batch.positions[:, 0] == 0).sum()) for batch in batches)


@pytest.mark.parametrize(("name", "needed"), [("text", 303), ("translate", 302)])
def test_a_context_that_was_not_set_grows_to_hold_every_pair(tmp_path, name, needed):
    keys = TINY | write_pairs(tmp_path, 300)
    config, plan = resolved(lm.load_config(name, keys), tmp_path / "run")
    assert (config.data.context, rows_of(plan)) == (needed, 20)

    keys |= {"data.context": 100}
    with pytest.raises(UserError, match=f"line 3: 1 of 20 pairs .* Set data.context={needed} "):
        resolved(lm.load_config(name, keys), tmp_path / "run")
    for choice, rows in {"cut": 20, "drop": 19}.items():
        config = lm.load_config(name, keys | {"problem.too_long": choice})
        config, plan = resolved(config, tmp_path / "run")
        assert (config.data.context, rows_of(plan)) == (100, rows)
        assert plan.batches.lengths.max() <= 100


def test_a_run_whose_context_grew_goes_on_and_loads_with_it(tmp_path):
    keys = TINY | write_pairs(tmp_path, 130) | {"train.epochs": 0.1, "train.eval_batches": 1}
    keys |= {"model.positions": "learned", "model.mixer": "Window"}
    first = lm.train(lm.load_config("text", keys), tmp_path / "run")
    assert lm.train(lm.load_config("text", keys), tmp_path / "run").step == first.step
    assert lm.load(tmp_path / "run").model.context == 133


@pytest.mark.parametrize(("family", "name"), [("gpt2", "finetune"), ("bart", "translate")])
def test_a_table_of_positions_does_not_grow(tmp_path, family, name):
    keys = write_pairs(tmp_path, 1900) | {"init": str(write_model(tmp_path / "init", family))}
    with pytest.raises(UserError, match=r"this model reads at most .* problem.too_long=cut"):
        resolved(lm.load_config(name, keys), tmp_path / "run")


def test_unknown_tokens_are_counted_and_text_that_is_mostly_lost_is_refused():
    letters = CharTokenizer("abc ")
    assert letters.count_unknown(["abc x", "ay"], "it") == 2
    with pytest.raises(UserError, match=r"cannot spell it: 67% .* '北京北京'"):
        letters.count_unknown(["ab", "北京北京"], "it")
    assert WordTokenizer(["a"]).count_unknown(["a few other words"], "it") == 3
    with pytest.raises(UserError, match="cannot spell"):
        WordTokenizer(["a"]).count_unknown(["我住在北京市。"] * 50, "it")


@pytest.mark.parametrize("name", ["text", "text:ngram", "masked_lm", "translate", "classify:cnn"])
def test_every_kind_refuses_data_that_it_cannot_spell(tmp_path, name):
    keys = {"tokenizer.kind": "chars", "data.context": 8, "train.batch_size": 4}
    for part, word in {"train": "ab", "valid": "北京"}.items():
        rows = [f"{word * (1 + n % 3)}\t{'ab'[n % 2]}\n" for n in range(30)]
        suffix = "tsv" if name in ("translate", "classify:cnn") else "txt"
        file = tmp_path / f"{part}.{suffix}"
        file.write_text("text\tlabel\n" * (name == "classify:cnn") + "".join(rows))
        keys[f"data.{part}"] = str(file)
    with pytest.raises(UserError, match=r"cannot spell .*valid"):
        resolved(lm.load_config(name, keys), tmp_path / "run")


@pytest.mark.hub
def test_t5_is_neither_tuned_nor_scored_on_chinese(tmp_path):
    name, file = hub_model("google-t5/t5-small"), tmp_path / "pairs.tsv"
    file.write_text("".join(f"I live in house {n}.\t我住在北京市的{n}号楼。\n" for n in range(20)))
    with pytest.raises(UserError, match="cannot spell the targets"):
        resolved(
            lm.load_config("translate", {"init": name, "data.train": str(file)}), tmp_path / "a"
        )
    with pytest.raises(UserError, match="cannot spell the targets"):
        lm.load(name).evaluate(file)


@pytest.mark.parametrize("name", ["text", "translate"])
def test_a_rare_long_pair_has_a_batch_to_itself_and_pads_no_other(tmp_path, name):
    config, plan = resolved(
        lm.load_config(name, TINY | write_pairs(tmp_path, 5000)), tmp_path / "a"
    )
    assert config.data.context > 5000 and rows_of(plan) == 20
    assert plan.steps_per_epoch == len(plan.batches)
    for batches in (plan.batches, plan.valid):
        fed = feed(batches, range(len(batches)), 0, None)
        *short, long = sorted((batch[0].shape for batch in fed), key=lambda shape: shape[1])
        assert long == (1, config.data.context) and max(width for _, width in short) < 10
    split = list(feed(plan.batches, range(len(plan.batches)), 0, None, microbatches=4))
    assert all(len(batch.positions) % 4 == 0 for batch in split)
    assert sum(int((batch.positions[:, 0] == 0).sum()) for batch in split) == 20


@pytest.mark.parametrize("positions", ["shaw"])
def test_attention_in_blocks_gives_the_same_loss_and_gradients(monkeypatch, positions):
    mixer = attention.Attention(heads=2, kv_heads=1)
    network = Decoder(11, context=16, width=8, layers=1, mixer=mixer, positions=positions)
    tokens = np.arange(22).reshape(2, 11) % 7
    places = np.array([[0, 1, 2, 3, 4, 0, 1, 2, 3, 4, 5], [*range(9), -1, -1]])
    params = jax.jit(network.init)(jax.random.key(0), tokens, places)

    def results():
        def loss(params):
            return (network.apply(params, tokens, places)[0] ** 2)[places >= 0].sum()

        return jax.tree.leaves(jax.jit(jax.value_and_grad(loss))(params))

    whole = results()
    monkeypatch.setattr("lm.layers.tiles.ON_A_CPU", (8, 2))
    for ours, expected in zip(results(), whole, strict=True):
        np.testing.assert_allclose(ours, expected, rtol=1e-4, atol=1e-5)
