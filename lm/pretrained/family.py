"""A family of models: how it spells our settings, and what it calls our weights."""

import dataclasses
import logging
import reprlib
from collections.abc import Callable, Mapping
from typing import Any, Literal

from ml_collections import ConfigDict

from lm.errors import UserError

Config = dict[str, Any]  # What `config.json` holds.
Task = Literal["next_token", "masked_lm", "classify", "tag", "embed", "translate"]
BLOCK = "stack/layer_{}/"

_log = logging.getLogger(__name__)

_KINDS = {
    dict: "an object",
    list: "a list",
    str: "a string",
    int: "a whole number",
    float: "a fraction",
    bool: "true or false",
}
_ACTIVATIONS = {  # An export uses the first spelling.
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "relu": "relu",
    "relu2": "squared_relu",
    "silu": "silu",
    "swish": "silu",
    "tanh": "tanh",
}


@dataclasses.dataclass(frozen=True)
class Architecture:
    """One of `transformers`' classes: the family's network, under a head for one task."""

    task: Task
    head: Callable[[Config], ConfigDict] | None = None
    weights: Mapping[str, str] = dataclasses.field(default_factory=dict)  # The head's.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Family:
    """All that differs between families.

    architectures: By class name. The first serves a config that names none.
    defaults: The settings that `network` reads, with the values that absent ones have.
    fixed: Settings that are implemented for one value only.
    inert: A pattern for settings that do not change what these architectures compute.
    network: A config -> the `spec` of our network.
    config: Our network -> the nearest config. It fits if `network` gives that network back.
    weights: Our name -> theirs, of a layer or of one array. `{}` stands for a block's number.
      Several of ours with one name of theirs lie side by side, in this order. `gated_up` is
      `up` in an MLP that has a gate.
    prefix: What their names start with under a head, and not without one.
    transposed: Whether their kernels are `[out, in]`.
    copies: Their names for tied weights -> the name of the original.
    spare: A pattern for their tensors that these architectures never read.
    zero_if_absent: Their `[1, N]` rows that a checkpoint may leave out.
    roles: The special tokens that a tokenizer has unless it says otherwise.
    """

    model_type: str
    architectures: Mapping[str, Architecture]
    defaults: Config
    fixed: Config
    inert: str = "(?!)"
    network: Callable[[Config], ConfigDict]
    config: Callable[[Any], Config]
    weights: Mapping[str, str]
    prefix: str = ""
    transposed: bool = True
    copies: Mapping[str, str]
    spare: str = "(?!)"
    zero_if_absent: tuple[str, ...] = ()
    roles: Mapping[str, str]


class Unsupported(UserError):
    """A setting that would change what the model computes, and that lm does not implement."""

    def __init__(self, setting: str, value: object, implemented: object = None):
        only = "" if implemented is None else f" (only {implemented})"
        super().__init__(f"sets {setting} to {value!r}, which lm does not implement{only}")


class Malformed(UserError):
    """A value in one of a model's JSON files that no library could use."""


def expect(setting: str, value: Any, *kinds: type) -> Any:
    """`value`, which came from a file, if it is of one of the `kinds`."""
    if type(value) not in kinds:
        wanted = " or ".join(_KINDS[kind] for kind in kinds)
        raise Malformed(f"{setting} is {reprlib.repr(value)}, not {wanted}")
    return value


def our_activation(config: Config, setting: str) -> str:
    if config[setting] not in _ACTIVATIONS:
        raise Unsupported(setting, config[setting], ", ".join(_ACTIVATIONS))
    return _ACTIVATIONS[config[setting]]


def their_activation(ours: str) -> str:
    return next(theirs for theirs, name in _ACTIVATIONS.items() if name == ours)


def inner_width(network: Any) -> int:
    return max(round(float(network.mlp.ratio * network.width)), 1)


def head_width(network: Any) -> int:
    return int(network.mixer.head_width or network.width // network.mixer.heads)


def warn_if_training_differs(config: Config, setting: str, used: float) -> None:
    """For a kind of dropout that we lack. It is no reason to refuse a model for other uses."""
    if config[setting] != used:
        _log.warning(
            "The model's %s is %s. In lm, training uses %s.", setting, config[setting], used
        )


def within(ours: str, theirs: str, names: Mapping[str, str]) -> dict[str, str]:
    """A part of a table of weights, whose names have a common start."""
    return {ours + our: theirs + their for our, their in names.items()}
