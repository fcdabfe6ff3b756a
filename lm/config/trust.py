"""What a config that was read from a model's files may call, and the sizes that it may claim.

Each name in such a config is a `StoredName`, and stays one wherever it is copied. `names.resolve`,
which alone turns a name into code, refuses any that is not allowed.
"""

import importlib
import importlib.util
import re
from collections.abc import Mapping, Sequence
from typing import Any

from etils import epath

from lm.config.moved import BEFORE_KEY, MOVED
from lm.config.rewards import REWARD
from lm.errors import require

CALL = "call"
TRUST = "trust_code"

_LAYER = re.compile(r"(?:params/)?(?:body/)?(?:(encoder/)|decoder/|forward/)?stack/layer_(\d+)/")
_LAYERS = r"lm\.(layers|models)"
# By the section of a config: the packages whose public classes it may name, at any depth.
_CLASSES = {
    "problem": r"lm\.kinds\.\w+",
    "model": _LAYERS,
    "head": _LAYERS,
    "task": r"lm\.tasks",
}
# These may be a section, and nothing deeper. Other functions, such as `write_arpa`, act on files.
_WHOLE_SECTIONS = {
    "lm.classical.fit_ngram": "model",
    "lm.classical.classifiers.fit_generative": "model",
    "lm.classical.classifiers.fit_linear": "model",
    "lm.classical.classifiers.fit_multilabel": "model",
    "lm.classical.classifiers.fit_perceptron": "model",
    "lm.classical.classifiers.fit_ridge": "model",
    "lm.classical.classifiers.fit_rules": "model",
    "lm.tasks.Word2Vec": "model",
    "lm.training.make_optimizer": "optimizer",
}


class StoredName(str):
    model: str  # Whose config it is from.
    place: tuple[str, ...]  # The keys that lead to it.
    code: epath.Path  # The folder of the files that it may name.
    trusted: bool  # Whether the user gave `trust_code`.

    def require_allowed(self) -> None:
        whose = "outside lm" if not self.startswith("lm.") else "a part of lm not meant for it"
        require(
            self.trusted or is_part(self, self.place),
            f"{self.model} runs code from {whose}: {self}. If you trust it, add --trust_code (in "
            "Python, trust_code=True).",
        )


def stored_config(config: Any, model: str, code: epath.Path, trust_code: bool) -> dict[str, Any]:
    """A plain `config` from the files of `model`, with each of its names marked as such."""

    def marked(value: Any, place: tuple[str, ...]) -> Any:
        if place[-1:] == (CALL,) or (place == ("task", REWARD) and isinstance(value, str)):
            name = StoredName(MOVED.get(str(value), value))
            name.model, name.place, name.code, name.trusted = model, place[:-1], code, trust_code
            return name
        if place[-1:] == (TRUST,):  # Only the user can give it, each time.
            return False
        if isinstance(value, Mapping):
            part = {key: marked(inner, (*place, key)) for key, inner in value.items()}
            return BEFORE_KEY.get(part.get(CALL) or ".".join(place), {}) | part
        if isinstance(value, list):
            return [marked(inner, (*place, str(i))) for i, inner in enumerate(value)]
        return value

    require(isinstance(config, Mapping), f"The config of {model} is damaged. Restore it.")
    return dict(marked(config, ()))


def require_sizes(
    model: str, network: Mapping[str, Any], shapes: Mapping[str, Sequence[int]]
) -> None:
    """Refuses a `network` that weights of these shapes cannot be for, before it is ever traced."""
    numbers = {n for name in shapes for n in re.findall(r"(?:/layer_|\.)(\d+)[/.]", name)}
    largest = max((size for shape in shapes.values() for size in shape), default=0)
    depth = len(numbers) or len(shapes)
    limits = {"layers": depth, "encoder_layers": depth, "vocab_size": largest, "width": largest}

    def check(part: Mapping[str, Any], prefix: str) -> None:
        is_ours = str(part.get(CALL, "lm.")).startswith("lm.")  # Else its keys may mean anything.
        for key, value in part.items() if is_ours else ():
            if isinstance(value, Mapping):
                check(value, f"{prefix}{key}.")
            elif type(value) is int or (key == "ratio" and type(value) is float):
                require(
                    value <= (limits if part is network else {}).get(key, 2**31 - 1),
                    f"The weights of {model} do not fit its config, which makes {prefix}{key} "
                    f"{value:,}. Give the weights and the config of one model.",
                )

    if shapes:  # If they are missing, reading them says so.
        check(network, "model.")
    for found in filter(None, map(_LAYER.match, shapes if "layers" in network else ())):
        key = "encoder_layers" if found[1] and network.get("encoder_layers") else "layers"
        require(
            not str(network[CALL]).startswith("lm.") or int(found[2]) < network[key],
            f"The weights of {model} have more layers than its config, which makes model.{key} "
            f"{network[key]:,}. Give the weights and the config of one model.",
        )


def is_part(name: str, place: tuple[str, ...] | None = None) -> bool:
    """Whether it is one of lm's own parts of a config and, given a `place`, belongs there."""
    if name in _WHOLE_SECTIONS:
        return place in (None, (_WHOLE_SECTIONS[name],))
    package, _, attribute = name.rpartition(".")
    sections = _CLASSES if place is None else place[:1]
    return (
        any(re.fullmatch(_CLASSES.get(section, ""), package) for section in sections)
        and package.startswith("lm.")
        and importlib.util.find_spec(package) is not None
        and attribute[:1].isupper()
        and attribute in importlib.import_module(package).__all__
    )
