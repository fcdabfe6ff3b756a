"""Finds the family that can describe one of our models, or says which settings none can."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from flax import linen as nn

from lm.config import build
from lm.config.specs import foreign_calls
from lm.errors import UserError, require
from lm.layers import MLP, Attention, Positions
from lm.layers.positions import position_encoding
from lm.models import Encoder, EncoderDecoder
from lm.pretrained.families import WRITTEN
from lm.pretrained.family import Architecture, Config, Family, inner_width
from lm.pretrained.model import Pretrained
from lm.pretrained.sentences import sentence_head
from lm.pretrained.settings import checked

# These change how a model is trained or run, and not the function that it computes.
_INCIDENTAL = {"parent", "name", "dropout", "locked_dropout", "word_dropout", "embedding_std"}
_INCIDENTAL |= {"zero_init", "remat", "scan", "dtype", "kernel", "outputs"}
_AS_IT_IS = "To move or share it as it is, copy its directory, which is self-contained."


class Fit(NamedTuple):
    family: Family
    architecture: Architecture
    config: Config
    misfits: list[str]


def find_fit(model: Pretrained) -> Fit:
    refusal = f"{model.name} cannot be written for transformers"
    foreign = foreign_calls([model.network, model.head])
    require(not foreign, f"{refusal}: it has code of its own ({', '.join(foreign)}). {_AS_IT_IS}")
    network, head = build(model.network), model.head and build(model.head)
    for part, kind in (("mixer", Attention), ("mlp", MLP)):
        value = getattr(network, part, None)
        require(
            type(value) is kind,
            f"{refusal}: its model.{part} is {_shown(value)}, and every family's is "
            f"{kind.__name__}. {_AS_IT_IS}",
        )
    require(
        not head or isinstance(network, Encoder),
        f"{refusal}: it has a head on a {_shown(network)}, not on an Encoder. {_AS_IT_IS}",
    )
    fits = [
        _try(family, name, network, head)
        for family in WRITTEN
        for name in [n for n, a in family.architectures.items() if a.task == model.task][:1]
    ]
    best = min(fits, key=lambda fit: len(fit.misfits))
    if best.misfits:
        raise UserError(
            f"{refusal}. The nearest family is {best.family.model_type}, which needs "
            f"{'; '.join(best.misfits)}. Train it with those settings. {_AS_IT_IS}"
        )
    return best


def _try(family: Family, name: str, network: Any, head: Any) -> Fit:
    """Writes the config, reads it back, and sees what has changed."""
    architecture = family.architectures[name]
    config = {
        "architectures": [name],
        "model_type": family.model_type,
        "vocab_size": network.vocab_size,
    }
    config |= family.config(network)
    complete = checked(config, family)
    ours = _network_settings(network)
    theirs = _network_settings(build(family.network(complete), vocab_size=network.vocab_size))
    if architecture.head:
        nearest = (
            sentence_head(head) if architecture.task == "embed" else architecture.head(complete)
        )
        ours, theirs = ours | _settings(head, "head"), theirs | _settings(build(nearest), "head")
    misfits = [
        f"{key}={_shown(theirs[key])}, not {_shown(value)}"
        for key, value in ours.items()
        if theirs.get(key, value) != value
    ]
    return Fit(family, architecture, config, misfits)


def _network_settings(network: Any) -> dict[str, Any]:
    if isinstance(network, EncoderDecoder):
        own = ("model.layers", "model.mixer", "model.positions")
        encoder = _network_settings(network.encoder()).items()
        return _network_settings(network.decoder()) | {
            key.replace(".", ".encoder_", 1): value for key, value in encoder if key.startswith(own)
        }
    positions = position_encoding(network.positions, network.causal)
    settings = _settings(network.clone(positions=positions), "model")
    # Where there are two ways to say one thing, say it in one.
    for part in ("model.mixer", "model.cross"):
        if heads := settings.get(f"{part}.heads"):
            for key, usual in (("kv_heads", heads), ("head_width", network.width // heads)):
                settings[f"{part}.{key}"] = settings.get(f"{part}.{key}") or usual
    settings["model.mlp.ratio"] = inner_width(network) / network.width
    settings["model.norm_bias"] &= network.norm == "layer"
    return settings


def _settings(value: Any, key: str) -> dict[str, Any]:
    """Every setting by its dotted key. That of a part itself gives the part's class."""
    if not isinstance(value, nn.Module | Positions):
        return {key: value}
    settings = {key: type(value)}
    for field in dataclasses.fields(value):
        if field.name not in _INCIDENTAL:
            settings |= _settings(getattr(value, field.name), f"{key}.{field.name}")
    return settings


def _shown(value: Any) -> str:
    if isinstance(value, Mapping):
        return "a pattern of several"
    if isinstance(value, nn.Module):
        return type(value).__name__
    return value.__name__ if isinstance(value, type) else repr(value)
