"""Every family, in and out, against what `transformers` computed for `references.json`."""

import json

import numpy as np
import pytest
import safetensors.numpy
from check_pretrained import our_outputs, problem_of, their_model, their_outputs
from tiny_models import IDS, TARGET, references, sample, weights, write_json, write_model

import lm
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


@pytest.mark.parametrize("family", ["mistral_window", "gemma3"])
def test_decoding_beyond_the_window_gives_the_same_predictions(family, tmp_path):
    folder, ids = write_model(tmp_path, family), np.array([IDS])
    logits, model = our_outputs(open_stored(folder), IDS, TARGET)["logits"], lm.load(folder).model
    expected = logits - np.logaddexp.reduce(logits, -1, keepdims=True)
    found, state = model.start(ids[:, :7], np.ones((1, 7), bool), len(IDS))
    for index in range(7, len(IDS)):
        np.testing.assert_allclose(found, expected[:, index - 1], atol=2e-5)
        found, state = model.step(state, ids[:, index])


# What `transformers` 4 wrote, in place of `rope_parameters` and `layer_types`.
YARN = {"type": "yarn", "factor": 4.0, "beta_fast": 2.0, "beta_slow": 0.25}
OLD_SPELLINGS = {
    "qwen2": {"rope_theta": 50, "rope_scaling": YARN | {"original_max_position_embeddings": 20}},
    "gemma2": {"rope_theta": 10000.0, "hidden_act": "gelu", "sliding_window_size": 5},
    "gemma3": {
        "rope_theta": 500,
        "rope_scaling": {"rope_type": "linear", "factor": 3.0},
        "rope_local_base_freq": 20,
        "sliding_window_pattern": 2,
    },
    "neox": {"rotary_emb_base": 100, "rotary_pct": 0.5},
    "modernbert_masked": {
        "global_rope_theta": 160000.0,
        "local_rope_theta": 20.0,
        "global_attn_every_n_layers": 2,
        "position_embedding_type": "absolute",
    },
}


@pytest.mark.parametrize("family", OLD_SPELLINGS)
def test_the_older_spelling_gives_the_same_network(family, tmp_path):
    spelling = {"rope_parameters": None, "layer_types": None} | OLD_SPELLINGS[family]
    old, new = write_model(tmp_path / "old", family, **spelling), write_model(tmp_path, family)
    assert open_stored(old).config["model"] == open_stored(new).config["model"]


def test_the_language_model_is_read_from_a_gemma_that_also_sees(tmp_path):
    tensors = {f"language_model.{key}": x for key, x in weights("gemma3").items()}
    write_model(tmp_path, "gemma3", tensors | {"vision_tower.head.weight": np.ones(3, np.float32)})
    outer = {"model_type": "gemma3", "architectures": ["Gemma3ForConditionalGeneration"]}
    write_json(tmp_path / "config.json", outer | {"text_config": references()["gemma3"]["config"]})
    assert_as_recorded(our_outputs(open_stored(tmp_path), IDS, TARGET), "gemma3")


@pytest.mark.peer
@pytest.mark.parametrize(
    "more",
    [
        {"original_max_position_embeddings": 4096},
        {"original_max_position_embeddings": 100, "truncate": False, "attention_factor": 1.5},
        {"mscale": 1.0, "mscale_all_dim": 0.7, "beta_fast": 4.0},
    ],
)
def test_yarn_turns_as_in_transformers(more, tmp_path):
    transformers = pytest.importorskip("transformers")
    rope = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 8.0} | more
    folder = write_model(tmp_path, "qwen3", rope_parameters=rope)
    config = transformers.AutoConfig.from_pretrained(folder)
    frequencies, gain = transformers.modeling_rope_utils.ROPE_INIT_FUNCTIONS["yarn"](config)
    firsts = np.repeat(np.float32([1, 0]), 4).reshape(1, 1, 1, 8)
    turned = open_stored(folder).network().positions.rotate(firsts, np.array([[50]]))
    angles = 50 * frequencies.numpy()
    expected = gain * np.append(np.cos(angles), np.sin(angles))
    np.testing.assert_allclose(turned.ravel(), expected, atol=1e-5)


@pytest.mark.peer
def test_transformers_computes_the_same_from_an_export(name, stored, exported):
    pytest.importorskip("transformers")
    model = their_model(str(exported), problem_of(stored))
    assert_as_recorded(their_outputs(model, IDS, TARGET), name)
