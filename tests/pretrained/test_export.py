"""Exports of models that were trained here."""

import json
from unittest import mock

import jax
import numpy as np
import pytest
from check_pretrained import our_outputs, their_model, their_outputs, tune
from hypothesis import given
from hypothesis import strategies as st
from tiny_models import IDS, TARGET, weight, write_model

import lm
from lm.config import spec
from lm.config.specs import plain
from lm.errors import UserError
from lm.kinds.language_model import LanguageModelling
from lm.layers import LSTM, MLP, Attention
from lm.models import Decoder
from lm.pretrained import writing
from lm.pretrained.vocabularies import portable
from lm.saved.imported import export_network
from lm.saved.loading import open_stored
from lm.saved.stored import Stored
from lm.text import ByteTokenizer, fit_tokenizer
from lm.text.wrappers import WithMask
from support import call_lm, made_up_prose

PROSE = made_up_prose(150)


def untrained(tokenizer, read_params=dict, **settings):
    config = {"model": plain(spec(Decoder, **settings)), "head": None, "data": {"context": 32}}
    config["problem"] = plain(spec(LanguageModelling))
    return Stored("run", config, tokenizer, {}, read_params)


@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_a_lora_run_is_exported_with_its_adapters_merged(tmp_path, family):
    origin = write_model(tmp_path / "origin", family)
    with mock.patch.object(LanguageModelling, "summary"):
        run = tune(
            str(origin), tmp_path / "tuned", {"lora.rank": 2, "optimizer.learning_rate": 0.01}
        )
    done = call_lm("export", f"--model={run}", f"--output={tmp_path / 'out'}", "--json")
    assert json.loads(done.stdout)["format"] == "safetensors"
    before, tuned, exported = (
        our_outputs(open_stored(model), IDS, TARGET)["logits"]
        for model in (origin, run, tmp_path / "out")
    )
    np.testing.assert_allclose(exported, tuned, atol=1e-5)
    assert np.abs(tuned - before).max() > 0.01


@pytest.mark.peer
def test_transformers_reads_a_model_and_a_tokenizer_that_were_made_here(tmp_path):
    transformers = pytest.importorskip("transformers")

    def random_params():
        one = np.zeros((1, 1), int)
        shapes = jax.eval_shape(stored.network().init, jax.random.key(0), one, one)["params"]
        return jax.tree.map_with_path(lambda path, x: weight(str(path), x.shape), shapes)

    tokenizer, text = fit_tokenizer([PROSE], len(PROSE)), "the old  owl sees é"
    mlp = spec(MLP, ratio=2.7, activation="squared_relu", gated=True)
    stored = untrained(tokenizer, random_params, width=8, layers=1, mlp=mlp)
    export_network(stored, tmp_path)
    ids = transformers.AutoTokenizer.from_pretrained(tmp_path)(text).input_ids
    assert ids == [tokenizer.bos_id, *tokenizer.encode(text)]
    theirs = their_outputs(their_model(str(tmp_path), "LanguageModelling"), ids, TARGET)
    np.testing.assert_allclose(
        our_outputs(stored, ids, TARGET)["logits"], theirs["logits"], atol=1e-5
    )


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"mixer": spec(LSTM)}, "model.mixer is LSTM"),
        ({"mlp": None}, "model.mlp is None"),
        ({}, "llama, which needs model.mlp.gated=True, not False. "),
        (
            {
                "mixer": spec(Attention, scaled=False),
                "mlp": spec(MLP, gated=True),
                "output_bias": True,
            },
            "model.mixer.scaled=True, not False; model.output_bias=False, not True. ",
        ),
        (
            {
                "mixer": spec(Attention, bias=True),
                "mlp": spec(MLP, bias=True),
                "norm": "layer",
                "norm_bias": True,
                "positions": "sinusoidal",
            },
            "gpt2, which needs model.positions=Learned, not Sinusoidal. ",
        ),
    ],
)
def test_the_settings_that_fit_no_family_are_named(tmp_path, settings, said):
    with pytest.raises(UserError) as refusal:
        export_network(untrained(ByteTokenizer(), **settings), tmp_path / "out")
    assert said in str(refusal.value)
    assert not (tmp_path / "out").exists()


def test_an_export_is_sharded_whole_or_absent_and_overwrites_nothing(tmp_path, monkeypatch):
    origin, output = open_stored(write_model(tmp_path / "origin", "llama")), tmp_path / "out"
    monkeypatch.setattr(writing, "SHARD_BYTES", 2000)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(lm.storage, "write_json", mock.Mock(side_effect=KeyboardInterrupt))
        export_network(origin, output)
    assert not output.exists()
    export_network(origin, output)
    assert len(list(output.glob("*.safetensors"))) > 1
    jax.tree.map(np.testing.assert_array_equal, open_stored(output).params, origin.params)
    with pytest.raises(UserError, match="not an empty directory"):
        export_network(origin, output)


@pytest.fixture(scope="module", params=["bytes", "chars", "words", "bpe", "unigram"])
def pair(request):
    text = PROSE + "a  b   c    d\n\n" * 20
    ours = WithMask(
        fit_tokenizer([text], len(text), request.param, lowercase=request.param == "words")
    )
    return ours, portable(ours, causal=False)


@given(
    st.lists(
        st.sampled_from([*PROSE.split()[:20], *" \n\t\xa0é▁🙂", " ", "The", "<0x41>", "</s>"])
    ).map("".join)
)
def test_our_tokenizers_keep_their_ids_in_the_other_library(pair, text):
    ours, theirs = pair
    ids = ours.framed(text)
    assert theirs.framed(text).tolist() == ids.tolist()
    assert theirs.mask_id == ours.mask_id
    if ours.kind != "chars":  # The two show an unknown character differently.
        assert theirs.decode(ids) == ours.decode(ids)
