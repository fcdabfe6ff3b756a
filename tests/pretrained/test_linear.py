"""Mamba-2 and Qwen3.5, beyond what `test_families.py` checks of every family."""

import dataclasses
import math

import numpy as np
import pytest
from check_pretrained import our_outputs, their_model, their_outputs
from tiny_models import IDS, TARGET, references, sample, weights, write_json, write_model

import lm
from lm.config import spec
from lm.config.specs import plain
from lm.errors import UserError
from lm.layers import GatedDeltaNet
from lm.pretrained.reading import read_pretrained
from lm.pretrained.writing import find_fit
from lm.saved.loading import open_stored


def test_of_a_qwen_that_reads_images_the_language_model_is_read(tmp_path):
    """This is the layout in which Qwen3.5 is published."""
    tensors = {
        k.replace("model.", "model.language_model."): x for k, x in weights("qwen3_5").items()
    }
    others = "model.visual.blocks.0.norm1.weight", "mtp.layers.0.input_layernorm.weight"
    write_model(tmp_path, "qwen3_5", tensors | dict.fromkeys(others, np.ones(8, np.float32)))
    text = {k: x for k, x in references()["qwen3_5"]["config"].items() if k != "architectures"}
    del text["layer_types"]
    text["rope_parameters"] = text["rope_parameters"] | {"mrope_section": [1, 1, 0]}
    text |= {"full_attention_interval": 2, "attn_output_gate": True}
    whole = {"model_type": "qwen3_5", "architectures": ["Qwen3_5ForConditionalGeneration"]}
    write_json(tmp_path / "config.json", whole | {"text_config": text, "vision_config": {}})
    for key, values in our_outputs(open_stored(tmp_path), IDS, TARGET).items():
        np.testing.assert_allclose(
            sample(values), references()["qwen3_5"]["outputs"][key], atol=2e-5
        )


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("mamba2", {"time_step_limit": [0.0, 0.1]}, "time_step_limit"),
        ("mamba2", {"hidden_act": "gelu"}, "hidden_act"),
        ("mamba2", {"num_heads": 3}, "num_heads times head_dim"),
        ("qwen3_5", {"hidden_act": "gelu"}, "hidden_act"),
        ("qwen3_5", {"layer_types": ["linear_attention", "sliding_attention"]}, "layer_types"),
    ],
)
def test_a_setting_that_would_change_the_logits_is_refused(tmp_path, name, changes, cause):
    with pytest.raises(UserError, match=cause):
        read_pretrained(write_model(tmp_path, name, **changes))


def test_the_older_spelling_of_no_limit_is_read(tmp_path):
    folder = write_model(tmp_path, "mamba2", time_step_limit=[0.0, math.inf])
    assert read_pretrained(folder).network["mixer"]["groups"] == 2


def test_networks_that_were_trained_here_find_their_family(tmp_path):
    qwen = read_pretrained(write_model(tmp_path, "qwen3_5"))

    def fit(network):
        return find_fit(dataclasses.replace(qwen, network=network)).config

    mamba = plain(lm.load_config("text:mamba").model) | {"vocab_size": 40, "context": 128}
    assert (
        fit(mamba).items()
        >= {"model_type": "mamba2", "head_dim": mamba["mixer"]["head_width"]}.items()
    )
    delta = plain(spec(GatedDeltaNet, heads=2, norm_epsilon=0.01))
    config = fit(qwen.network | {"mixer": qwen.network["mixer"] | {"delta": delta}})
    assert (config["linear_num_key_heads"], config["linear_key_head_dim"]) == (2, 4)


@pytest.mark.peer
@pytest.mark.parametrize("name", ["mamba2", "qwen3_5"])
def test_logits_equal_those_of_transformers_over_several_chunks(tmp_path, name):
    pytest.importorskip("transformers")
    folder, ids = write_model(tmp_path, name, max_position_embeddings=200), IDS * 8
    ours = our_outputs(open_stored(folder), ids, TARGET)
    theirs = their_outputs(their_model(str(folder), "LanguageModelling"), ids, TARGET)
    for key, values in theirs.items():
        np.testing.assert_allclose(ours[key], values, atol=1e-4)
