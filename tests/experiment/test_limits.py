"""Pairs that are too long for a model, and text that it cannot spell."""

import json

import numpy as np
import pytest
from tiny_models import write_model

import lm
from lm.errors import UserError
from lm.text.plain import CharTokenizer, WordTokenizer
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
