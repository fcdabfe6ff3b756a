import json
import shutil

import numpy as np
import pytest

import lm
import toy
from lm.config.trust import is_part
from lm.configs import ptb, text
from lm.errors import UserError
from lm.experiment import builtin_configs
from lm.experiment.assembly import abstract_stepper, planned_steps
from lm.saved.stored import is_neural
from lm.training import Checkpoints, read_rows
from lm.training.trees import count
from support import ROOT, TINY, data_file, files_of, made_up_prose


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    path = tmp_path_factory.mktemp("données") / "my corpus.txt"
    path.write_text(made_up_prose(600))
    return path


def config_for(corpus, name="text", **overrides):
    keys = {key.replace("__", "."): value for key, value in overrides.items()}
    return lm.load_config(name, TINY | {"data.train": str(corpus)} | keys)


@pytest.fixture(scope="module")
def trained(corpus, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("trained")
    lm.train(config_for(corpus), workdir)
    return workdir


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "moved run")


def test_a_moved_run_loads_and_says_what_made_it(run, trained, corpus):
    assert lm.evaluate(lm.load(run), corpus) == lm.evaluate(lm.load(trained), corpus)
    (start,) = map(json.loads, (run / "provenance.jsonl").read_text().splitlines())
    assert {"jax", "flax"} <= start["versions"].keys()
    assert len(start["devices"]) == 4
    rows = toy.metrics(run)
    assert rows[-1]["loss"] < rows[0]["loss"] - 1


def test_raising_the_steps_goes_on_with_the_same_text_saved_another_way(run, corpus, tmp_path):
    other = tmp_path / "windows.txt"
    other.write_bytes(corpus.read_text().replace("\n", "\r\n").encode("utf-16"))
    before = toy.metrics(run)
    assert lm.train(config_for(other, train__steps=25), run).step == 25
    assert toy.metrics(run)[:20] == before
    with pytest.raises(UserError, match="already reached step 25"):
        lm.train(config_for(corpus, train__steps=22), run)


def test_a_run_without_its_checkpoints_keeps_its_old_metrics(run, corpus, caplog):
    before = (run / "metrics.jsonl").read_bytes()
    shutil.rmtree(run / "checkpoints")
    lm.train(config_for(corpus), run)
    assert (run / "metrics.jsonl.until-20").read_bytes() == before
    assert "training begins again" in caplog.text


def test_bucketed_documents_train_in_a_few_shapes(corpus, tmp_path):
    config = config_for(corpus, data__split="lines", data__buckets=True, data__context=64)
    lm.train(config, tmp_path)
    rows = toy.metrics(tmp_path)
    assert rows[-1]["valid_loss"] < rows[0]["loss"] - 1


def test_init_from_a_run_with_foreign_code_needs_trust(run):
    record = json.loads((run / "config.json").read_text())
    record["config"]["model"]["mixer"]["call"] = "builtins.print"
    (run / "config.json").write_text(json.dumps(record))
    with pytest.raises(UserError, match=r"builtins.print.*--trust_code"):
        lm.load_config("text", {"init": str(run)})


def test_edited_code_that_does_not_fit_leaves_the_run_as_it_was(corpus, tmp_path):
    source = tmp_path / "mine.py"
    source.write_text((ROOT / "examples/moving_average.py").read_text())
    lm.train(config_for(corpus, str(source), train__steps=2), tmp_path / "run")
    before = files_of(tmp_path / "run")
    source.write_text(source.read_text().replace('"gate"', '"renamed"'))
    with pytest.raises(UserError, match=r"mine\.py has changed"):
        lm.train(config_for(corpus, str(source), train__steps=4), tmp_path / "run")
    assert files_of(tmp_path / "run") == before


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model__width": 32, "seed": 1}, r"model.width: 16 there, 32 here\n  seed: 0 there, 1"),
        ({"train__steps": 10}, "may only rise"),
    ],
)
def test_another_run_is_refused_with_the_keys_that_differ(run, corpus, overrides, message):
    before = files_of(run)
    with pytest.raises(UserError, match=message):
        lm.train(config_for(corpus, **overrides), run)
    assert files_of(run) == before


def test_keys_that_are_newer_than_a_run_count_as_their_defaults(run, trained, corpus):
    record = json.loads((run / "config.json").read_text())
    old = record["config"]
    del old["lora"], old["data"]["buckets"], old["tokenizer"]["samples"], old["optimizer"]["b2"]
    del old["model"]["logit_scale"], old["model"]["mixer"]["scaled"], old["problem"]["needs_init"]
    (run / "config.json").write_text(json.dumps(record))

    assert lm.evaluate(lm.load(run), corpus) == lm.evaluate(lm.load(trained), corpus)
    adopted = config_for(corpus, init=str(run), model__logit_scale=2.0)
    assert (adopted.model.mixer.scaled, adopted.tokenizer.samples) == (True, 8)
    with pytest.raises(UserError, match=r"buckets: False there(?s:.*)scaled: True there"):
        lm.train(config_for(corpus, data__buckets=True, model__mixer__scaled=False), run)
    assert lm.train(config_for(corpus), run).step == 20


def test_changed_data_is_noticed(run, corpus, tmp_path):
    edited = tmp_path / "edited.txt"
    edited.write_text(corpus.read_text().replace("cat", "dog", 1))
    with pytest.raises(UserError, match=r"training data \(data.train\) has changed"):
        lm.train(config_for(edited), run)


def test_a_newer_format_is_refused_with_nothing_written(run, corpus):
    (run / "config.json").write_text('{"format": 2}')
    before = files_of(run)
    for attempt in (lambda: lm.train(config_for(corpus), run), lambda: lm.load(run)):
        with pytest.raises(UserError, match=r"newer .* Upgrade"):
            attempt()
    assert files_of(run) == before


@pytest.mark.parametrize("name", ["thesis.tex", "config.json"])
def test_a_directory_of_other_files_is_left_alone(tmp_path, corpus, name):
    (tmp_path / name).write_text('{"model_type": "gpt2"}')
    with pytest.raises(UserError, match="unrelated files"):
        lm.train(config_for(corpus), tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_a_read_only_directory_is_refused(tmp_path, corpus, monkeypatch):
    monkeypatch.setattr("os.access", lambda path, mode: False)  # Modes do not bind root.
    with pytest.raises(UserError, match="read-only"):
        lm.train(config_for(corpus), tmp_path / "run")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"data__train": ""}, "config.data.train=FILE"),
        ({"data__train": "nowhere.txt"}, "nowhere.txt"),
        ({"data__train": "data:ptb/nowhere.txt"}, "lm data get ptb"),
        ({"data__context": 8000}, "too short"),
        ({"data__context": 0}, "data.context"),
        ({"data__carry": True}, "fixed size"),
        ({"data__label_field": "label"}, "holds no targets"),
        ({"data__valid_targets": "answers.txt"}, "Leave out data.valid_targets"),
        ({"tokenizer__kind": "bpe", "tokenizer__vocab_size": 5000}, "cannot supply"),
        ({"tokenizer__sampling": 0.1}, "bpe or unigram"),
        ({"model__mixer__heads": 3}, "3 heads do not divide the width of 16"),
        ({"model__dropout": 1.5}, "dropout"),
        ({"model__dtype": "half"}, "dtype"),
        ({"train__batch_size": 6}, "multiple of 4"),
        ({"train__steps": -1}, "train.steps"),
        ({"train__log_every": 0}, "train.log_every"),
        ({"mesh__data": 3}, "does not fit"),
        ({"optimizer__learning_rate": -1.0}, "learning rate"),
        ({"seed": -1}, "seed"),
    ],
    ids=str,
)
def test_bad_input_is_refused_before_the_directory_is_made(tmp_path, corpus, overrides, message):
    with pytest.raises(UserError, match=message):
        lm.train(config_for(corpus, **overrides), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_bad_setting_does_not_wait_for_a_large_corpus(tmp_path):
    (large := tmp_path / "large.txt").write_bytes(bytes(3_000_000))  # Reading it would fail.
    with pytest.raises(UserError, match="dropout"):
        lm.train(config_for(large, model__dropout=1.5), tmp_path / "run")


def test_init_starts_from_another_runs_weights_and_then_needs_it_no_more(run, corpus, tmp_path):
    keys = {"init": str(run), "data.train": str(corpus), "optimizer.name": "adamw"}
    keys |= {f"train.{k}": TINY[f"train.{k}"] for k in ("steps", "batch_size", "log_every")}
    with pytest.raises(UserError, match="does not fit this model"):
        lm.train(lm.load_config("text", keys | {"model.width": 32}), tmp_path / "tuned")
    lm.train(lm.load_config("text", keys), tmp_path / "tuned")
    assert toy.metrics(tmp_path / "tuned")[0]["loss"] < toy.metrics(run)[0]["loss"] - 1
    shutil.rmtree(run)
    assert lm.train(lm.load_config("text", keys, tmp_path / "tuned"), tmp_path / "tuned").step == 20


def test_a_carried_state_and_sampled_subwords_resume_bit_for_bit(corpus, tmp_path):
    config = config_for(corpus, "text:lstm", tokenizer__kind="bpe", tokenizer__sampling=0.1)
    config.train.checkpoint_every = 10
    lm.train(config, tmp_path / "whole")
    shutil.copytree(tmp_path / "whole", tmp_path / "broken")
    shutil.rmtree(tmp_path / "broken/checkpoints/20")
    lm.train(config, tmp_path / "broken")
    whole, broken = (Checkpoints(tmp_path / name).manifest(20) for name in ("whole", "broken"))
    assert whole["arrays"] == broken["arrays"]
    assert "carry/0/1" in whole["arrays"]
    assert toy.metrics(tmp_path / "whole") == toy.metrics(tmp_path / "broken")


def test_the_trainers_validation_loss_is_the_scorers(corpus, tmp_path):
    valid = tmp_path / "valid.txt"
    valid.write_text("the cat sees the red owl .\n" * 6)  # Eight tokens each: two fill a window.
    config = config_for(
        corpus, tokenizer__kind="words", data__split="lines", data__valid=str(valid)
    )
    lm.train(config, tmp_path / "run")
    scores = lm.evaluate(lm.load(tmp_path / "run"), valid)
    assert scores.tokens == 48
    assert toy.metrics(tmp_path / "run")[-1]["valid_loss"] == pytest.approx(scores.nll / 48, 1e-5)


def test_a_counted_model_trains_by_the_same_function(corpus, tmp_path):
    config = lm.load_config("text:ngram", {"data.train": str(corpus), "tokenizer.kind": "words"})
    result = lm.train(config, tmp_path)
    scores = lm.evaluate(lm.load(tmp_path), result.data.valid)
    assert toy.metrics(tmp_path) == [{"step": 0, "valid_loss": np.log(scores.perplexity)}]
    assert scores.perplexity < 7


def test_the_length_of_a_run_follows_the_corpus_up_to_a_limit():
    config = lm.load_config("text", {"train.epochs": 2.0, "train.max_flops": 50 * 6.0 * 1024})
    assert [planned_steps(config, per_epoch, 1) for per_epoch in (3, 10_000)] == [6, 50]


@pytest.mark.data
def test_the_fast_recipe_reaches_nanogpts_loss(tmp_path):
    data_file("tinyshakespeare/input.txt.gz")
    lm.train(lm.load_config("shakespeare:fast"), tmp_path)
    assert read_rows(tmp_path / "metrics.jsonl")[-1]["valid_loss"] < 1.88


RECIPES = [f"text:{family}" for family in text.FAMILIES] + [f"ptb:{name}" for name in ptb.RECIPES]
# GPT-2's is published. LLaMA's is 2Vd + d + 32 (4d^2 + 3 d 11008 + 2d), with V 32000 and d 4096.
SIZES = {"gpt2_124m": 124_439_808, "llama_7b": 6_738_415_616}


@pytest.mark.parametrize("name", RECIPES + sorted(set(builtin_configs()) - {"text", "ptb"}))
def test_every_recipe_assembles(name):
    config = lm.load_config(name, {"init": ""})  # Its model may be on the Hub.
    assert is_part(config.problem.call)
    if not config.problem.call.endswith("LanguageModelling"):
        return  # The others need data, and their own tests train them.
    assert is_neural(config) != name.endswith(("ngram", "kn5"))
    if is_neural(config):
        stepper = abstract_stepper(config, config.tokenizer.vocab_size or 100, 10)
        size = count(stepper.abstract_state.params)
        assert size == SIZES[name] if name in SIZES else size < 2e6
