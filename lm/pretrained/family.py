"""A family of models: how it spells our settings, and what it calls our weights."""

import dataclasses
import logging
import math
import re
import reprlib
from collections.abc import Callable, Mapping
from typing import Any, Literal

from ml_collections import ConfigDict

from lm.data.batches.texts import Prompts
from lm.errors import UserError
from lm.layers import MLP, Attention
from lm.text import Tokenizer

Config = dict[str, Any]  # What `config.json` holds.
Task = Literal["next_token", "masked_lm", "classify", "tag", "embed", "translate", "answer"]
BLOCK = "stack/layer_{}/"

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
_DECODING = re.compile(
    r"do_sample|temperature|top_[kp]|(typical|min)_p|num_(beams|beam_groups|return_sequences)"
    r"|(max|min)_(length|new_tokens)|\w+_penalty|early_stopping|(encoder_)?no_repeat_ngram_size"
    r"|bad_words_ids|(begin_)?suppress_tokens|remove_invalid_values|forced_eos_token_id"
)
# Read beside the family's own settings.
_GENERAL = re.compile(r".*_token_id|architectures|id2label|num_labels|force_bos_token_\w+")
# `transformers` ignores a key that the family lacks. These, when they are on, show that a model
# was made with another architecture than its `model_type` says.
_FOREIGN = re.compile(
    r"\w*softcap\w*|(attention|embedding|residual|logits?)_(multiplier|scale|scaling)|clip_qkv"
    r"|(use_)?(alibi|qk_norm)|num_(\w+_)?experts|attention_chunk_size|sliding_window|rope_scaling"
)
# For these, null does not stand for the default.
_NULLABLE = re.compile(r"sliding_window|\w+_softcapping|num_key_value_heads|local_rope_theta")
_FIXED = {
    "add_cross_attention": False,
    "is_decoder": False,
    "is_encoder_decoder": False,
    "tie_encoder_decoder": False,
    "pruned_heads": {},
    "problem_type": "single_label_classification",
    "auto_map": {},
    "quantization_config": {},
}

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Architecture:
    """One of `transformers`' classes: the family's network, under a head for one task."""

    task: Task
    head: Callable[[Config], ConfigDict] | None = None
    weights: Mapping[str, str] = dataclasses.field(default_factory=dict)  # The head's.
    config: Callable[[Any], Config] = lambda head: {}  # Our head -> the nearest settings.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Family:
    """All that differs between families.

    architectures: By class name. The first serves a config that names none.
    defaults: The settings that `network` reads, with the values that absent ones have.
    fixed: Settings that are implemented for one value only.
    network: A config -> the `spec` of our network.
    config: Our network -> the nearest config. It fits if `network` gives that network back.
    mixers, mlps: The classes of those that `config` can be given.
    weights: Our name -> theirs, of a layer or of one array. `{}` stands for a block's number,
      and then an expert's. Several of ours with one name of theirs lie side by side, in this
      order. `gated_up` is `up` in an MLP that has a gate.
    respelled: A file's tensors by name -> the same weights, as `weights` names them.
    by_head: A pattern for their tensors in which ours take turns, head by head, instead.
    heads: One model's number of heads, which `sized` fills in.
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
    network: Callable[[Config], ConfigDict]
    config: Callable[[Any], Config]
    mixers: tuple[type, ...] = (Attention,)
    mlps: tuple[type, ...] = (MLP,)
    weights: Mapping[str, str]
    respelled: Callable[[Mapping[str, Any]], dict[str, Any]] = dict
    by_head: str = "(?!)"
    heads: int = 1
    prefix: str = ""
    transposed: bool = True
    copies: Mapping[str, str]
    spare: str = "(?!)"
    zero_if_absent: tuple[str, ...] = ()
    roles: Mapping[str, str]

    def sized(self, config: Config) -> "Family":
        return dataclasses.replace(self, heads=config.get("num_attention_heads", 1))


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


def attention_in(network: Any) -> Attention:
    """Its first attention, or else the default one."""
    return next((m for m in network.mixers() if isinstance(m, Attention)), Attention())


def head_width(network: Any) -> int:
    attention = attention_in(network)
    return int(attention.head_width or network.width // attention.heads)


def warn_if_training_differs(config: Config, setting: str, used: float) -> None:
    """For a kind of dropout that we lack. It is no reason to refuse a model for other uses."""
    if config[setting] != used:
        _log.warning(
            "The model's %s is %s. In lm, training uses %s.", setting, config[setting], used
        )


def within(ours: str, theirs: str, names: Mapping[str, str]) -> dict[str, str]:
    """A part of a table of weights, whose names have a common start."""
    return {ours + our: theirs + their for our, their in names.items()}


def checked(given: Config, family: Family) -> Config:
    """The settings of `given` that matter, with the family's defaults for those that it lacks."""
    fixed = _FIXED | family.fixed
    config = dict(family.defaults)
    for setting, value in given.items():
        if value is None and not _NULLABLE.fullmatch(setting):
            continue
        if setting in family.defaults:
            _check_type(setting, value, family.defaults[setting])
        elif setting in fixed and value != fixed[setting]:
            raise Unsupported(
                setting, value, repr(fixed[setting]) if fixed[setting] != {} else None
            )
        elif _FOREIGN.fullmatch(setting) and value and (value is True or value != 1):
            raise Unsupported(setting, value)
        if setting in family.defaults or _GENERAL.fullmatch(setting):
            config[setting] = value
    return config


def decoding_settings(config: Config) -> Config:
    """Those that suggest how to decode."""
    return {k: value for k, value in config.items() if _DECODING.fullmatch(k) and value is not None}


def _check_type(setting: str, value: object, default: object) -> None:
    """A default of 0 stands for a size that follows from the others."""
    if value is None or default is None:
        return
    if isinstance(default, float):
        wanted = "a number, 0 or more"
        fits = type(value) in (int, float) and 0 <= value < math.inf  # type: ignore[operator]
    elif type(default) is int:
        least = 0 if setting.endswith(("_id", "max_window_layers")) else 1
        wanted, fits = f"a whole number from {least} up", type(value) is int and value >= least
    else:
        wanted, fits = f"a {type(default).__name__}", type(value) is type(default)
    if not fits:
        raise Malformed(f"{setting} is {value!r}, not {wanted}")


@dataclasses.dataclass(frozen=True, eq=False)
class Pretrained:
    name: str
    task: Task
    network: Mapping[str, Any]  # A plain `spec`, with its `vocab_size` and `context`.
    head: Mapping[str, Any] | None  # A plain `spec`. With labels, its `outputs` is their number.
    tokenizer: Tokenizer
    read_params: Callable[[], dict[str, Any]]  # With a head, {"body": ..., "head": ...}.
    length: int  # The most tokens that it is meant to read.
    labels: tuple[str, ...] = ()
    decoder_prompt: tuple[int, ...] = ()  # What an encoder-decoder's output starts with.
    prefix: str = ""  # What is put before each of its sources.
    commit: str = ""  # The Hub commit that was read. A folder has none.
    prompts: Prompts = Prompts()  # noqa: RUF009
    numbered: bool = True  # Whether the order of `labels` is that of a data set, and not ours.
    uses: Mapping[str, Any] = dataclasses.field(default_factory=dict, kw_only=True)  # See uses.py.
