"""Every family, in and out, against what `transformers` computed for `references.json`."""

import json

import numpy as np
import pytest
import safetensors.numpy
from check_pretrained import our_outputs, problem_of, their_model, their_outputs
from tiny_models import IDS, TARGET, references, sample, weights, write_model

from lm.saved.imported import export_network
from lm.saved.loading import open_stored


@pytest.fixture(scope="module", params=references())
def name(request):
    return request.param


@pytest.fixture(scope="module")
def stored(name, tmp_path_factory):
    return open_stored(write_model(tmp_path_factory.mktemp(name), name))


@pytest.fixture(scope="module")
def exported(stored, tmp_path_factory):
    folder = tmp_path_factory.mktemp("exported")
    export_network(stored, folder)
    return folder


def assert_as_recorded(outputs, name):
    expected = references()[name]["outputs"]
    assert outputs.keys() == expected.keys()
    for key, values in outputs.items():
        np.testing.assert_allclose(sample(values), expected[key], atol=2e-5)


def test_an_imported_model_computes_what_transformers_does(name, stored):
    assert problem_of(stored) == references()[name]["problem"]
    assert_as_recorded(our_outputs(stored, IDS, TARGET), name)
    if "labels" in stored.facts:
        assert stored.facts["labels"] == ["O", "B-PER", "I-PER"]


def test_an_export_holds_the_same_tensors_under_the_same_names(name, exported):
    written = safetensors.numpy.load_file(exported / "model.safetensors")
    original = {key: x for key, x in weights(name).items() if not key.startswith("pooler.")}
    assert written.keys() == original.keys()
    for key, values in original.items():
        np.testing.assert_array_equal(written[key], values)
    config, before = (
        json.loads((exported / "config.json").read_text()),
        references()[name]["config"],
    )
    if name not in ("mistral", "xlm_classifier", "flan"):  # Written as Llama, RoBERTa and untied.
        filled_in = {"pad_token_id", "n_inner", "forced_eos_token_id", "max_window_layers"}
        shared = config.keys() & before.keys() - filled_in
        assert {key: config[key] for key in shared} == {key: before[key] for key in shared}


@pytest.mark.peer
def test_transformers_computes_the_same_from_an_export(name, stored, exported):
    pytest.importorskip("transformers")
    model = their_model(str(exported), problem_of(stored))
    assert_as_recorded(their_outputs(model, IDS, TARGET), name)
