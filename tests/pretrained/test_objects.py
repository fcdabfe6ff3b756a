"""A model that is in memory is saved, exported, quantized and mixed with the weights it has now."""

import dataclasses
import json
import shutil
import types
from pathlib import Path

import jax
import numpy as np
import pytest
from check_pretrained import our_outputs, problem_of, their_model, their_outputs
from tiny_models import IDS, TARGET, write_json, write_model

import lm
from lm.data.batches.windows import TokenBatch
from lm.errors import UserError
from lm.inference import TextModel
from lm.models import Decoder, NeuralLM
from lm.saved.loading import open_stored
from lm.tasks import NextToken
from lm.text import ByteTokenizer
from lm.training import Checkpoints, Options, make_optimizer, train
from lm.training.trees import named
from support import ROOT, call_lm, made_up_prose

KINDS = ["llama", "bert", "bert_masked", "bert_classifier", "bert_tagger", "t5"]


@pytest.fixture(autouse=True)
def beside_a_text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("text.txt").write_text(made_up_prose(2))


def tuned(model):
    """As a loop of one's own would leave it."""
    if not hasattr(model, "params"):
        return dataclasses.replace(model, model=tuned(model.model))
    return dataclasses.replace(model, params=jax.tree.map(lambda x: x / 2, model.params))


def arrays(model):
    return {name: np.asarray(x) for name, x in named(open_stored(model).params).items()}


def assert_halved(model, origin):
    expected = {name: x / 2 for name, x in arrays(origin).items()}
    jax.tree.map(np.testing.assert_array_equal, arrays(model), expected)


@pytest.mark.parametrize("name", KINDS)
def test_each_kind_is_written_with_the_objects_weights(name):
    model = tuned(lm.load(write_model(Path("origin"), name)))
    lm.export(model, "exported")
    lm.save(model, "saved")
    for folder in ("exported", "saved"):
        assert_halved(folder, "origin")
        assert lm.load(folder).kind == model.kind


@pytest.mark.peer
@pytest.mark.parametrize("name", KINDS)
def test_transformers_computes_what_the_object_does(name):
    pytest.importorskip("transformers")
    stored = open_stored(write_model(Path("origin"), name))
    lm.export(tuned(stored.load()), "exported")
    halved = jax.tree.map(lambda x: np.asarray(x) / 2, stored.params)
    ours = our_outputs(dataclasses.replace(stored, read_params=lambda: halved), IDS, TARGET)
    theirs = their_outputs(their_model("exported", problem_of(stored)), IDS, TARGET)
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, atol=1e-5), ours, theirs)


def test_an_export_keeps_the_generation_settings_and_the_prefix():
    write_model(Path("origin"), "t5", repetition_penalty=1.5)
    write_json(Path("origin/generation_config.json"), {"num_beams": 4})
    lm.save(lm.load("origin").with_prefix("sum up: "), "saved")
    lm.export("saved", "exported")
    settings = json.loads(Path("exported/generation_config.json").read_text())
    assert (settings["num_beams"], settings["repetition_penalty"]) == (4, 1.5)
    assert lm.load("exported").format.prefix == "sum up: "


def test_an_object_is_quantized_and_mixed():
    model = tuned(lm.load(write_model(Path("origin"), "llama")))
    own = model.evaluate("text.txt").perplexity
    report = lm.quantize(model, "small", data="text.txt")
    assert report.before["perplexity"] == pytest.approx(own)
    assert report.after["perplexity"] == pytest.approx(own, rel=0.01)
    fit = lm.mix([model, "origin", "small"], "text.txt", "mixed")
    assert_halved("mixed/components/1-origin", "origin")
    assert lm.load("mixed").evaluate("text.txt").perplexity == pytest.approx(fit.perplexity)


def test_weights_that_are_not_finite_are_not_written():
    model = lm.load(write_model(Path("origin"), "bert"))
    model = dataclasses.replace(model, params=jax.tree.map(lambda x: x / 0, model.params))
    for write in (lm.save, lm.export):
        with pytest.raises(UserError, match="holds a NaN or an infinity"):
            write(model, "out")
    assert not Path("out").exists()


def test_a_model_from_ones_own_loop_is_saved_beside_its_checkpoints():
    tokenizer = ByteTokenizer()
    network = Decoder(vocab_size=tokenizer.vocab_size, context=8, width=8, layers=1)
    ids = np.arange(4 * 9, dtype=np.int32).reshape(4, 9)
    batch = TokenBatch(ids[:, :-1], ids[:, 1:], ids[:, :-1] % 9)
    batches = types.SimpleNamespace(
        batch_size=4,
        rows_in=lambda cursor, shuffle: 4,
        batch=lambda cursor, shuffle, rows: jax.tree.map(lambda x: x[rows], batch),
    )
    for steps in (1, 2):
        train(
            NextToken(network),
            batches,
            make_optimizer(steps, "sgd"),
            Options(steps=steps),
            workdir="run",
        )
        lm.report("run", "page.html", models=0)
        assert f"{steps} step" in Path("page.html").read_text()
        params = Checkpoints("run").params(steps)
        model = TextModel(NeuralLM(network, params), tokenizer, 0)
        lm.save(model, "run")
        jax.tree.map(np.testing.assert_array_equal, arrays("run"), named(params))
    assert lm.load("run").evaluate("text.txt").perplexity == model.evaluate("text.txt").perplexity


@pytest.fixture
def released():
    shutil.unpack_archive(ROOT / "tests/frozen/artefacts/0.1.0.tar.xz")


def test_a_mixture_takes_nothing_but_its_models(released):
    Path("diary").write_text("private")
    for folder in Path("mixture").glob("**/"):
        (folder / "notes.py").write_text("private")
        (folder / "link").symlink_to(Path("diary").absolute())
    parts = [path for path in Path("mixture/components").iterdir() if path.name[0].isdigit()]
    lm.mix(["mixture", *parts], "text.txt", "new")
    files = [path for path in Path("new").rglob("*") if path.is_file()]
    assert files and not any(b"private" in path.read_bytes() for path in files)
    assert lm.load("new").parameters > lm.load("mixture").parameters


@pytest.mark.parametrize("file", ["llama/config.json", "int8/quantized.json"])
@pytest.mark.parametrize(
    ("key", "size"), [("layers", 10**7), ("layers", 0), ("vocab_size", 10**10)]
)
def test_a_claim_that_the_weights_do_not_bear_out_is_refused(released, file, key, size):
    record = json.loads(Path(file).read_text())
    record["config"]["model"][key] = size
    write_json(Path(file), record)
    said = call_lm("generate", f"--model={Path(file).parent}", status=2).stderr
    assert f"model.{key} {size:,}" in said


def test_a_checkpoint_that_holds_a_nan_is_refused(tmp_path):
    saved = Checkpoints(tmp_path)
    saved.save(1, {"params": {"kernel": np.array([1, np.nan], np.float32)}}, lambda: None)
    saved.wait()
    with pytest.raises(UserError, match=r"params/kernel of .*checkpoints/1 holds a NaN"):
        saved.params(1)
