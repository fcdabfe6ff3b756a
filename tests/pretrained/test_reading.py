"""The ways that a model may be stored, and those in which it may be wrong."""

import json
import re
import subprocess
import sys
from unittest import mock

import jax
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from tiny_models import references, sentence_model, weights, write_json, write_model

from lm.errors import UserError
from lm.pretrained import read_pretrained
from lm.training.trees import named
from support import call_lm, user_environment


def params_of(folder):
    return {key: np.asarray(x) for key, x in named(read_pretrained(folder).read_params()).items()}


def assert_equal(first, second):
    assert first.keys() == second.keys()
    for key in first:
        np.testing.assert_array_equal(first[key], second[key], strict=True)


def test_shards_of_bfloat16_are_read_as_float32(tmp_path):
    halves = {key: x.astype(ml_dtypes.bfloat16) for key, x in weights("llama").items()}
    rounded = {key: x.astype(np.float32) for key, x in halves.items()}
    folder = write_model(tmp_path, "llama", rounded)
    expected = params_of(folder)
    (folder / "model.safetensors").unlink()
    files = {key: f"part-{index % 2}.safetensors" for index, key in enumerate(halves)}
    for file in set(files.values()):
        safetensors.numpy.save_file(
            {k: halves[k] for k in files if files[k] == file}, folder / file
        )
    write_json(folder / "model.safetensors.index.json", {"weight_map": files})
    assert_equal(params_of(folder), expected)
    (folder / "part-1.safetensors").unlink()
    with pytest.raises(UserError, match=r"is missing part-1\.safetensors"):
        read_pretrained(folder)


@pytest.mark.parametrize(
    ("name", "stored", "whole"),
    [
        ("gpt2_untied", "transformer.h.0.attn.c_attn.weight", lambda x: x[:, 8:16]),
        ("llama", "model.layers.0.self_attn.k_proj.weight", np.transpose),
    ],
)
def test_each_device_is_given_its_own_block(tmp_path, name, stored, whole):
    params = read_pretrained(write_model(tmp_path, name)).read_params()
    kernel = params["stack"]["layer_0"]["mixer"]["key"]["kernel"]
    assert not isinstance(kernel, np.ndarray)
    mesh = Mesh(np.reshape(jax.devices(), (2, 2)), ("rows", "columns"))
    sharding = NamedSharding(mesh, PartitionSpec("rows", "columns"))
    placed = jax.make_array_from_callback(kernel.shape, sharding, kernel.__getitem__)
    np.testing.assert_array_equal(placed, whole(weights(name)[stored]))


def test_older_spellings_of_tensors_are_read(tmp_path):
    expected, new = params_of(write_model(tmp_path / "new", "bert_masked")), weights("bert_masked")
    old = {
        key.replace("Norm.weight", "Norm.gamma")
        .replace("Norm.bias", "Norm.beta")
        .removeprefix("bert."): x
        for key, x in new.items()
    }
    old["cls.predictions.decoder.weight"] = old.pop("embeddings.word_embeddings.weight")
    old["cls.predictions.decoder.bias"] = old["cls.predictions.bias"].copy()
    old |= {
        "embeddings.position_ids": np.arange(40)[None],
        "cls.seq_relationship.bias": np.zeros(2),
    }
    assert_equal(params_of(write_model(tmp_path / "old", "bert_masked", old)), expected)


def test_an_output_layer_is_tied_unless_it_differs_from_the_table(tmp_path):
    tensors = weights("gpt2")
    for factor, tied in ((1, True), (2, False)):
        tensors["lm_head.weight"] = tensors["transformer.wte.weight"] * factor
        assert (
            read_pretrained(write_model(tmp_path / str(factor), "gpt2", tensors)).network["tied"]
            is tied
        )


def test_transformers_4_and_5_spell_one_model(tmp_path):
    def network(folder, name, **changes):
        return read_pretrained(write_model(tmp_path / folder, name, **changes)).network

    for name, key in (("llama", "rope_type"), ("llama_tied", "type")):
        scaling = dict(references()[name]["config"]["rope_parameters"])
        scaling[key] = scaling.pop("rope_type")
        old = {
            "rope_theta": scaling.pop("rope_theta"),
            "rope_scaling": scaling,
            "rope_parameters": None,
        }
        assert network("old", name, **old) == network("new", name)
    old = dict.fromkeys(("scale_decoder_outputs", "dense_act_fn", "is_gated_act"))
    assert network("old", "flan", **old, tie_word_embeddings=False) == network("new", "flan")
    assert network("old", "t5", **old) == network("new", "t5")


def test_missing_extra_and_misshapen_tensors_are_named_together(tmp_path):
    tensors = weights("gpt2_untied")
    del tensors["transformer.ln_f.bias"]
    tensors["transformer.h.7.ln_1.weight"] = np.ones(8, np.float32)
    tensors["transformer.wpe.weight"] = np.ones((39, 8), np.float32)
    tensors["lm_head.weight"] = tensors["lm_head.weight"].astype(np.int8)
    folder = write_model(tmp_path, "gpt2_untied", tensors)
    message = call_lm("generate", f"--model={folder}", "--prompt=a", status=2).stderr
    assert "Missing: transformer.ln_f.bias. Extra: transformer.h.7.ln_1.weight. " in message
    assert "transformer.wpe.weight is [39, 8], not [40, 8]" in message
    assert "lm_head.weight holds I8" in message


@pytest.mark.parametrize(
    ("name", "changes", "said"),
    [
        ("gpt2", {"model_type": "mamba"}, "family 'mamba', which is not supported"),
        ("gpt2", {"architectures": ["GPT2DoubleHeadsModel"]}, "GPT2DoubleHeadsModel"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
        ("gpt2", {"activation_function": "mish"}, "activation_function to 'mish'"),
        ("gpt2", {"logit_softcapping": 30.0}, "logit_softcapping"),
        ("gpt2", {"num_attention_heads": 1}, "num_attention_heads"),
        ("gpt2", {"n_layer": 10**7}, "model.layers 10,000,000"),
        ("gpt2", {"vocab_size": 10**10}, "model.vocab_size 10,000,000,000"),
        ("gpt2", {"n_positions": 10**10}, "model.context 10,000,000,000"),
        ("t5", {"num_layers": 10**7}, "model.encoder_layers 10,000,000"),
        ("llama", {"intermediate_size": 10**20}, "model.mlp.ratio"),
        ("bert_classifier", {"id2label": None, "num_labels": 10**10}, "num_labels"),
        ("gpt2", {"n_embd": "8"}, "n_embd is '8', not a whole number"),
        ("gpt2", {"n_head": 0}, "n_head is 0"),
        ("gpt2", {"n_head": 3}, "3 heads do not divide"),
        ("gpt2", {"vocab_size": 20}, "has 34 tokens, and its model only 20"),
        ("llama", {"rope_parameters": {"rope_type": "longrope", "factor": 2}}, "'longrope'"),
        ("qwen2", {"layer_types": ["full_attention"]}, "layer_types lists 1 layers"),
        ("qwen2", {"layer_types": ["full_attention", "chunked"]}, "layer_types to 'chunked'"),
        ("gemma2", {"num_hidden_layers": 10**9}, "num_hidden_layers is 1,000,000,000"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3", {"sliding_window": None}, "sliding layers, and no window"),
        ("llama", {"rope_scaling": {"type": "linear"}}, "lacks 'factor'"),
        ("llama", {"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ("llama", {"rope_interleaved": True}, "rope_interleaved"),
        ("llama", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("llama", {"auto_map": {"AutoModel": "theirs.Model"}}, "auto_map"),
        ("llama", {"sliding_window": 16}, "sliding_window to 16"),
        ("bert", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ("bert", {"is_decoder": True}, "is_decoder"),
        ("bert_classifier", {"problem_type": "multi_label_classification"}, "problem_type"),
        ("bert_classifier", {"id2label": {"0": "score"}}, "id2label"),
        ("bart", {"scale_embedding": True}, "scale_embedding"),
        ("bart", {"encoder_ffn_dim": 4}, "encoder_ffn_dim"),
        ("t5", {"decoder_start_token_id": 99}, "decoder_start_token_id"),
    ],
)
def test_a_setting_that_is_not_implemented_is_refused_by_name(tmp_path, name, changes, said):
    with pytest.raises(UserError, match=re.escape(said)):
        read_pretrained(write_model(tmp_path, name, **changes)).read_params()


@pytest.mark.parametrize("name", ["gpt2", "llama", "distilbert_masked", "t5"])
def test_a_key_that_changes_nothing_is_passed_over(tmp_path, name):
    notes = {"trained_by": "us", "do_lower_case": True, "use_qk_norm": False, "layer_norm_eps": 0.5}
    noted, usual = (
        read_pretrained(write_model(tmp_path / str(len(more)), name, **more))
        for more in (notes, {})
    )
    assert (noted.network, noted.head) == (usual.network, usual.head)


@pytest.mark.parametrize(
    ("name", "value", "command"),
    [
        ("bert_classifier", np.nan, "predict --input=-"),
        ("bert", np.inf, "embed --input=-"),
        ("llama", -np.inf, "export --output=out"),
        ("llama", np.nan, "quantize --output=out"),
    ],
)
def test_one_weight_that_is_not_finite_is_named(tmp_path, monkeypatch, name, value, command):
    monkeypatch.chdir(tmp_path)
    tensors = weights(name)
    key = max(tensors, key=len)
    tensors[key].flat[-1] = value
    folder = write_model(tmp_path / "model", name, tensors)
    said = call_lm(*command.split(), f"--model={folder}", input="a b\n", status=2).stderr
    assert f"{key} of {folder} holds a NaN" in said and not (tmp_path / "out").exists()


def test_what_only_training_or_decoding_would_notice_is_mentioned(tmp_path, caplog):
    folder = write_model(tmp_path, "bart", encoder_layerdrop=0.2)
    write_json(folder / "generation_config.json", {"num_beams": 4, "forced_bos_token_id": 0})
    with caplog.at_level("INFO", "lm"):
        assert read_pretrained(folder).decoder_prompt == (2, 0)
    assert "encoder_layerdrop is 0.2" in caplog.text and "num_beams=4" in caplog.text


@pytest.mark.parametrize(
    ("file", "content", "said"),
    [
        ("config.json", b"{", "config.json of .* cannot be read"),
        ("config.json", b"[]", "holds a list"),
        ("config.json", b"{}", "no model_type"),
        ("model.safetensors", b"", "model.safetensors of .* cannot be read"),
        ("model.safetensors", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("model.safetensors", None, "has no model.safetensors"),
        ("tokenizer.json", b"{}", "tokenizer of .* cannot be read"),
        ("tokenizer.json", None, "has no tokenizer"),
        ("tokenizer_config.json", b"\xff", "tokenizer_config.json of .* cannot be read"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, file, content, said):
    path = write_model(tmp_path, "gpt2") / file
    path.unlink() if content is None else path.write_bytes(content)
    with pytest.raises(UserError, match=said):
        read_pretrained(tmp_path)


@pytest.mark.parametrize(
    "pooling",
    [{"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, {"pooling_mode": "cls"}],
)
def test_a_sentence_model_keeps_its_pooling_length_and_case_through_an_export(tmp_path, pooling):
    folder = sentence_model(tmp_path / "model", pooling)
    call_lm("export", f"--model={folder}", f"--output={tmp_path / 'out'}")
    for model in map(read_pretrained, (folder, tmp_path / "out")):
        assert (model.task, model.length) == ("embed", 24)
        assert (model.head["pooling"], model.head["unit_length"]) == ("first", True)
        assert model.tokenizer.decode(model.tokenizer.encode("Ab")) == "ab"


def test_other_sentence_modules_are_refused(tmp_path):
    both = {"pooling_mode_cls_token": True, "pooling_mode_max_tokens": True}
    with pytest.raises(UserError, match="pooling_mode"):
        read_pretrained(sentence_model(tmp_path, both))
    with pytest.raises(UserError, match="Dense"):
        read_pretrained(sentence_model(tmp_path, {}, ("Transformer", "Pooling", "Dense")))


@pytest.mark.parametrize("name", ["llama", "bart", "bert_classifier", None])
def test_any_value_in_any_file_is_used_or_refused_with_a_message(tmp_path, name):
    if name:
        write_model(tmp_path, name)
    else:
        sentence_model(tmp_path, {"pooling_mode": "cls"})
    more = {
        "config.json": "num_labels id2label classifier_dropout force_bos_token_to_be_generated",
        "tokenizer_config.json": "chat_template added_tokens_decoder additional_special_tokens",
        "added_tokens.json": "word",
    }
    refusals = 0
    every = {*more, *(str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*.json"))}
    for file in ["config.json"] if name else sorted(every - {"config.json"}):
        path = tmp_path / file
        whole = json.loads(path.read_text()) if path.exists() else {}
        last = whole[-2] if isinstance(whole, list) else whole
        for key in [*last, *more.get(file, "").split()]:
            for value in (None, -1, "x", [[]], {"type": [], "1": 1}):
                with mock.patch.dict(last, {key: value}):
                    write_json(path, whole)
                try:
                    read_pretrained(tmp_path)
                except UserError:
                    refusals += 1
        write_json(path, whole)
    assert refusals > 50


@pytest.mark.parametrize("error", [AttributeError, KeyError, TypeError, ValueError])
@pytest.mark.parametrize(
    "ours", ["pretrained.gpt2.spec", "text.definitions.add_tokens", "text.definitions.define"]
)
def test_an_error_of_ours_is_not_blamed_on_the_model(tmp_path, ours, error):
    write_model(tmp_path, "gpt2")
    with mock.patch(f"lm.{ours}", side_effect=error), pytest.raises(error) as raised:
        read_pretrained(tmp_path)
    assert type(raised.value) is error


@pytest.mark.parametrize("name", ["..", "../other", "", "{root}", "..\\other", "a/../..", "\0"])
def test_a_model_cannot_name_a_file_outside_its_folder(tmp_path, name):
    name = name.format(root=tmp_path)
    for outside in (tmp_path, tmp_path / "other"):
        write_json(outside / "config.json", {"pooling_mode": "cls"})
    folder = sentence_model(tmp_path / "model", {"pooling_mode": "cls"})
    (folder / "model.safetensors").rename(tmp_path / "other/model.safetensors")
    write_json(folder / "model.safetensors.index.json", {"weight_map": {"a": name}})
    with pytest.raises(UserError, match=r"not inside it|must name files beside it"):
        read_pretrained(folder)
    write_json(
        folder / "modules.json", [{"type": "Transformer"}, {"type": "Pooling", "path": name}]
    )
    with pytest.raises(UserError, match="not inside it"):
        read_pretrained(folder)


def test_a_link_may_lead_to_another_models_file_but_not_to_a_private_one(tmp_path):
    origin, linked = write_model(tmp_path / "origin", "gpt2"), tmp_path / "linked"
    linked.mkdir()
    for file in origin.iterdir():
        (linked / file.name).symlink_to(file)
    assert_equal(params_of(linked), params_of(origin))
    (tmp_path / "diary").write_text("private")
    (linked / "chat_template.jinja").symlink_to(tmp_path / "diary")
    with pytest.raises(UserError, match="outside the folder"):
        read_pretrained(linked)


@pytest.mark.parametrize("version", ["1.0", "2.0"])
@pytest.mark.parametrize("key", ["vocab", "files"])
def test_a_tokenizer_cannot_name_a_file_for_its_vocabulary(tmp_path, version, key):
    folder = write_model(tmp_path / "model", "gpt2")
    write_json(tmp_path / "words.json", {"<unk>": 0, "</s>": 1})
    model = {"type": "WordLevel", "unk_token": "<unk>", key: str(tmp_path / "words.json")}
    write_json(folder / "tokenizer.json", {"version": version, "model": model})
    with pytest.raises(UserError, match="cannot be read"):
        read_pretrained(folder)


def test_a_config_from_a_pretrained_model_starts_no_device_and_imports_no_torch(tmp_path):
    script = (
        "import sys, jax, lm; lm.load_config('text', {'init': sys.argv[1]}); "
        "jax.config.update('jax_num_cpu_devices', 3); "
        "print([jax.device_count(), int('torch' in sys.modules or 'transformers' in sys.modules)])"
    )
    command = [sys.executable, "-c", script, write_model(tmp_path, "gpt2")]
    assert json.loads(subprocess.check_output(command, env=user_environment())) == [3, 0]
