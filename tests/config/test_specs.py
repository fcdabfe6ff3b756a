import json

import pytest

import lm
from lm.config import build, section, spec
from lm.config.names import import_file
from lm.config.overrides import override
from lm.config.specs import flatten, from_plain, plain
from lm.config.trust import is_part
from lm.errors import UserError
from lm.layers import LSTM, Bidirectional, Block, LocalAttention, Rotary
from lm.models import Encoder


def test_a_spec_names_a_public_path_and_survives_json():
    mixers = {"both": spec(Bidirectional, mixer=spec(LSTM, hidden=7))}
    config = spec(Encoder, mixer=mixers, positions=spec(Rotary, base=5.0))
    assert (config.call, config.width) == ("lm.models.Encoder", Encoder.width)
    saved = from_plain(json.loads(json.dumps(plain(config))))
    model = build(saved, vocab_size=3, context=4)
    assert (model.mixer["both"].mixer.hidden, model.positions) == (7, Rotary(5.0))


def test_a_typo_cannot_add_a_key():
    with pytest.raises(UserError, match="Did you mean hidden"):
        spec(LSTM, hiden=3)
    with pytest.raises(AttributeError):
        spec(LSTM).hiden = 3


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("n", "1e3", 1000),
        ("n", "-1_000", -1000),
        ("x", "2", 2.0),
        ("flag", "true", True),
        ("text", "1,$x 'None'", "1,$x 'None'"),
        ("sizes", "(3, 4)", (3, 4)),
        ("mixer", "None", None),
    ],
)
def test_text_takes_the_type_of_the_key(key, text, value):
    config = section(n=1, x=0.5, flag=False, text="", sizes=(1,), mixer=spec(LSTM))
    override(config, key, text)
    assert (config[key], type(config[key])) == (value, type(value))


@pytest.mark.parametrize(
    ("key", "text", "message"),
    [
        ("train.steps", "1.5", "a whole number"),
        ("model.dropout", "nan", "a finite number"),
        ("model.tied", "maybe", "True or False"),
        ("train.stepz", "1", "Did you mean train.steps"),
        ("model.heads", "1", "Did you mean model.mixer.heads"),
        ("seed.x.y", "1", "no key seed.x.y"),
        ("train", "1", "is a section"),
        ("optimizer", "sgd", "Set optimizer.name"),
        ("model", "LSTM", "text:lstm"),
        ("model.mixer", "LSMT", "Did you mean LSTM"),
    ],
)
def test_a_bad_override_names_the_remedy(key, text, message):
    with pytest.raises(UserError, match=message):
        lm.load_config("text", {key: text})


def test_a_flag_swaps_the_mixer():
    config = lm.load_config("text", {"model.mixer.window": "9", "model.mixer": "LocalAttention"})
    assert build(config.model.mixer) == LocalAttention(window=9)


def test_each_file_gets_the_helper_that_lies_beside_it(tmp_path):
    for number in (1, 2):
        (folder := tmp_path / str(number)).mkdir()
        (folder / "helper_of_mine.py").write_text(f"NUMBER = {number}")
        (folder / "main.py").write_text("from helper_of_mine import NUMBER")
        assert number == import_file(folder / "main.py").NUMBER


@pytest.mark.parametrize(
    "name",
    ["os.system", "lm.data.fetch_data_set", "lm.layers.attention.jax", "lm.classical.write_arpa"],
)
def test_only_public_building_blocks_are_trusted(name):
    assert all(is_part(v) for k, v in flatten(lm.load_config("text")).items() if "call" in k)
    assert not is_part(name)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("config.train.stpes = 3; return config", r"mine.py, line 4: .*stpes"),
        ("return (", r"mine.py, line 4: SyntaxError"),
        ("return {}", "must return a config"),
    ],
)
def test_a_broken_config_file_names_its_line(tmp_path, body, message):
    path = tmp_path / "mine.py"
    path.write_text(
        f"import lm\ndef get_config():\n    config = lm.load_config('text')\n    {body}"
    )
    with pytest.raises(UserError, match=message):
        lm.load_config(str(path))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("shakespear", "Did you mean shakespeare"),
        ("text:lsmt", "Did you mean lstm"),
        ("demo:big", "no variants"),
        ("nowhere.py:a", "does not exist"),
    ],
)
def test_an_unknown_config_suggests_the_nearest(name, message):
    with pytest.raises(UserError, match=message):
        lm.load_config(name)


def test_naming_the_class_that_a_config_has_keeps_its_settings():
    usual = plain(lm.load_config("text"))
    assert usual["model"]["mixer"]["query_key_norm"]
    for name in ("Attention", "lm.layers.attention.Attention"):
        assert plain(lm.load_config("text", {"model.mixer": name, "model.mlp": "MLP"})) == usual


def test_a_flag_can_name_a_block_whose_other_settings_stay_the_networks():
    config = lm.load_config("text", {"model.block": "Block"})
    own = {"parallel": False, "input_norm": True, "output_norm": False}  # No network has these.
    assert plain(config.model.block) == {"call": "lm.layers.Block", **own}
    config = lm.load_config("text")
    config.model.block = spec(Block)  # As a config file would.
    with pytest.raises(KeyError, match="locked"):
        config.model.block["norm"] = "layer"
