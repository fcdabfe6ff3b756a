"""How a sweep measures each kind of network, tried on the stored ones to spare training."""

import shutil

import pytest

import lm
from lm.config import build
from lm.config.specs import completed, from_plain, plain
from lm.experiment import base_config
from lm.experiment.run import read_data
from lm.experiment.sweeps.runner import measure
from lm.saved.record import read_record
from support import ROOT


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    shutil.unpack_archive(ROOT / "tests/frozen/artefacts/0.1.0.tar.xz", folder)
    return folder


@pytest.fixture
def read(stored, monkeypatch):
    monkeypatch.chdir(stored)

    def read(name):
        config = from_plain(completed(read_record(name).config, plain(base_config())))
        data, model = read_data(config)[1], lm.load(name)
        reading = measure(build(config.problem), model, data, name, 10_000)
        return reading.figures, reading, model, data

    return read


@pytest.mark.parametrize(
    ("name", "metric", "settings"),
    [
        ("tagger", "accuracy", {}),
        ("translator", "chrf", {"beams": 1}),
        ("lora", "bits_per_byte", {}),
    ],
)
def test_the_metric_is_that_of_eval_on_the_validation_data(read, name, metric, settings):
    figures, _, model, data = read(name)
    assert next(iter(figures)) == metric
    assert figures[metric] == getattr(lm.evaluate(model, data.valid, **settings), metric)


def test_an_encoder_is_judged_by_the_partners_that_it_finds(read):
    figures, reading, _, data = read("contrast")
    assert reading.answers == len(data.valid)
    assert figures["recall_at_1"] * reading.answers in range(reading.answers + 1)


def test_a_loss_of_training_is_unsmoothed_and_compared_only_with_its_like(read, stored):
    assert read("spans")[0] == {"valid_loss": read_record("spans").rows[-1]["valid_nll"]}
    figures, usual, *_ = read("word2vec")
    assert figures == {"valid_loss": read_record("word2vec").rows[-1]["valid_loss"]}
    file = stored / "word2vec" / "config.json"
    for old, new, comparable in [('"b2": 0.99', '"b2": 0.9', True), ("skipgram", "cbow", False)]:
        assert old in file.read_text()
        file.write_text(file.read_text().replace(old, new))
        assert (read("word2vec")[1].conditions == usual.conditions) == comparable
