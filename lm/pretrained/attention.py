"""What families with rotary positions spell alike: their scaling, and which layers are local."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ml_collections import ConfigDict

from lm.config import spec
from lm.layers import Attention, LocalAttention, Rotary, YaRN
from lm.pretrained.family import Config, Malformed, Unsupported, expect

FULL, LOCAL = "full_attention", "sliding_attention"  # Their `layer_types`.
ROTARY_DEFAULTS = {"rope_theta": 10_000.0, "rope_scaling": {}, "rope_parameters": {}}

_MOST_LAYERS = 10**4
_ORIGINAL = "original_max_position_embeddings"
# For each kind of scaling, their settings -> those of `Rotary`.
_SCALINGS: dict[str, dict[str, str]] = {
    "default": {},
    "linear": {"factor": "stretch"},
    "llama3": {
        "factor": "stretch",
        _ORIGINAL: "original_context",
        "low_freq_factor": "low_turns",
        "high_freq_factor": "high_turns",
    },
    "yarn": {
        "factor": "stretch",
        _ORIGINAL: "original_context",
        "beta_slow": "low_turns",
        "beta_fast": "high_turns",
        "attention_factor": "gain",
        "truncate": "truncate",
    },
}


def our_rotary(c: Config) -> ConfigDict:
    """A family that can turn a part of each head has `partial_rotary_factor` in its defaults."""
    setting = "rope_scaling" if c["rope_scaling"] else "rope_parameters"  # transformers 4 and 5.
    rope = {key: value for key, value in c[setting].items() if value is not None}
    kind = str(rope.pop("rope_type", rope.pop("type", "default")))
    if kind not in _SCALINGS:
        raise Unsupported(f"the rope_type of {setting}", kind, ", ".join(_SCALINGS))
    if not all(type(x) in (int, float, bool) and 0 <= x < math.inf for x in rope.values()):
        raise Unsupported(setting, c[setting], "numbers from 0 up")
    ours = {"base": float(rope.pop("rope_theta", c["rope_theta"]))}
    if "partial_rotary_factor" in c:
        ours["fraction"] = float(rope.pop("partial_rotary_factor", c["partial_rotary_factor"]))
    rope = _with_yarn_defaults(rope, c["max_position_embeddings"]) if kind == "yarn" else rope
    if lacking := [theirs for theirs in _SCALINGS[kind] if theirs not in rope]:
        raise Malformed(f"{setting} lacks {', '.join(map(repr, lacking))}")
    ours |= {our: rope.pop(theirs) for theirs, our in _SCALINGS[kind].items()}
    for key, value in rope.items():
        if (key, value) != ("partial_rotary_factor", 1):
            raise Unsupported(f"{setting}.{key}", value)
    return spec(YaRN if kind == "yarn" else Rotary, **ours)


def _with_yarn_defaults(given: Config, context: int) -> Config:
    rope = {_ORIGINAL: context, "beta_slow": 1.0, "beta_fast": 32.0, "truncate": True} | given
    rope.pop("finetuned", None)
    factor = rope.setdefault("factor", context / max(rope[_ORIGINAL], 1))
    rates = [rope.pop(key, 0) for key in ("mscale", "mscale_all_dim")]
    above, below = (1 + rate * math.log(max(factor, 1)) / 10 for rate in rates)
    return {"attention_factor": above / below if all(rates) else 0.0} | rope


def rotary_of_layers(c: Config, kind: str, base: float, scaled: bool) -> ConfigDict:
    """Where each `kind` of layer has its own. `base` and `scaled` read the older spelling."""
    by_kind = c["rope_parameters"]
    if others := sorted(by_kind.keys() - {FULL, LOCAL}):
        raise Unsupported("the keys of rope_parameters", others, f"{FULL} and {LOCAL}")
    rope = expect(f"rope_parameters.{kind}", by_kind.get(kind) or {}, dict)
    rope = rope | (c["rope_scaling"] if scaled else {})
    return our_rotary(c | {"rope_theta": base, "rope_scaling": {}, "rope_parameters": rope})


def rotary_in(network: Any, mixer: Any = None) -> Rotary:
    """That of `mixer`, or else of the network. With other positions, the nearest."""
    positions = getattr(mixer, "positions", None) or network.positions
    return positions if isinstance(positions, Rotary) else Rotary()


def their_rotary(rotary: Rotary) -> Config:
    """The older spelling, which both versions of `transformers` read."""
    kind = "default" if rotary.stretch == 1 else "llama3" if rotary.original_context else "linear"
    kind = "yarn" if isinstance(rotary, YaRN) else kind
    scaling = {theirs: getattr(rotary, ours) for theirs, ours in _SCALINGS[kind].items()}
    if not scaling.get("attention_factor"):
        scaling.pop("attention_factor", None)
    return {
        "rope_theta": rotary.base,
        "rope_scaling": {"rope_type": kind, **scaling} if scaling else None,
    }


def layer_types(c: Config, usual: Callable[[int], str]) -> list[str]:
    """Each layer's. A config that does not list them has the `usual` one for each number."""
    layers = c["num_hidden_layers"]
    if layers > _MOST_LAYERS:
        raise Malformed(f"num_hidden_layers is {layers:,}")
    types = c["layer_types"] or [usual(index) for index in range(layers)]
    if len(types) != layers:
        raise Malformed(f"layer_types lists {len(types)} layers, and num_hidden_layers is {layers}")
    return [expect("a layer's type", kind, str) for kind in types]


def in_pattern(types: Sequence[str], mixers: Mapping[str, tuple[str, ConfigDict]]) -> Config:
    """A network's `mixer` and `pattern`, given our name and mixer for each of their `types`."""
    if unknown := sorted(set(types) - mixers.keys()):
        raise Unsupported("layer_types", unknown[0], ", ".join(mixers))
    if len(set(types)) == 1:
        return {"mixer": mixers[types[0]][1], "pattern": ""}
    period = next(n for n in range(1, len(types) + 1) if types[n:] == types[: len(types) - n])
    return {
        "mixer": dict(mixers[kind] for kind in sorted(set(types))),
        "pattern": ",".join(mixers[kind][0] for kind in types[:period]),
    }


def windowed(types: Sequence[str], settings: Config, window: int | None, **local: Any) -> Config:
    """`in_pattern`, for attention with these `settings`. Local layers have `local` ones too."""
    if LOCAL in types and not window:
        raise Malformed("it has sliding layers, and no window")
    nearby = spec(LocalAttention, **settings, **local, window=window or 1)
    return in_pattern(
        types, {FULL: ("full", spec(Attention, **settings)), LOCAL: ("local", nearby)}
    )


def local_mixer(network: Any) -> LocalAttention | None:
    return next((m for m in network.mixers() if isinstance(m, LocalAttention)), None)


def their_layer_types(network: Any) -> list[str]:
    return [LOCAL if isinstance(m, LocalAttention) else FULL for m in network.mixers()]
