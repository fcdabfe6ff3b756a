"""From one of our models to a folder that `transformers` loads, if some family can describe it."""

import dataclasses
import logging
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import safetensors.numpy
from etils import epath
from flax import linen as nn
from flax import traverse_util

from lm import storage
from lm.config import build
from lm.config.specs import foreign_calls
from lm.errors import UserError, require
from lm.layers import Attention, Block, GatedDeltaNet, Positions
from lm.layers.positions import position_encoding
from lm.layers.weights import full, unpacked
from lm.models import Encoder, EncoderDecoder
from lm.pretrained.adapters import ADAPTER_WEIGHTS, adapter_of
from lm.pretrained.family import Architecture, Config, Family, Pretrained, checked, inner_width
from lm.pretrained.folder import ADAPTER_FILE, CONFIG_FILE, GENERATION_FILE
from lm.pretrained.reading import SORTED_LABELS, WRITTEN, open_folder, read_pretrained
from lm.pretrained.sentences import sentence_files, sentence_head
from lm.pretrained.uses import USES
from lm.pretrained.vocabularies import (
    TEMPLATE_FILE,
    TOKENIZER_FILE,
    TOKENIZER_SETTINGS_FILE,
    portable,
)
from lm.pretrained.weights import INDEX_FILE, WEIGHTS_FILE, Tree, named_weights
from lm.text.imported import ImportedTokenizer

SHARD_BYTES = 2 * 10**9  # About this much is in memory, twice, while a file is written.
# These change how a model is trained or run, and not the function that it computes.
_INCIDENTAL = {"parent", "name", "dropout", "locked_dropout", "word_dropout", "embedding_std"}
_INCIDENTAL |= {"zero_init", "remat", "scan", "dtype", "kernel", "chunk", "outputs", "balance"}
_AS_IT_IS = "To move or share it as it is, copy its directory, which is self-contained."

_log = logging.getLogger(__name__)


def write_pretrained(model: Pretrained, output: storage.PathLike) -> None:
    """Writes float32 weights."""
    storage.new_folder(output)
    fit = find_fit(model)
    files = _files(model, fit)
    params = unpacked(model.read_params())
    with storage.output_folder(output, last=CONFIG_FILE) as folder:
        _write_weights(folder, named_weights(params, fit.family, fit.architecture))
        _write_files(folder, files)


def write_adapter(
    base: Pretrained, factors: Tree, scale: float, origin: str, output: storage.PathLike
) -> None:
    """Writes `scale * down @ up` for `peft`, as an adapter of the model `origin`.

    If that is not `base`, as a quantized folder or a run is not, `base` is written too.
    """
    final = storage.new_folder(output)
    fit, params = find_fit(base), base.read_params()
    files = _files(base, fit)
    shapes = jax.eval_shape(unpacked, params) | {"head": unpacked(params.get("head", {}))}
    config, tensors = adapter_of(shapes, factors, scale, fit.family, fit.architecture)
    with storage.output_folder(output, last=ADAPTER_FILE) as folder:
        if not _is_same(origin, base):
            _log.info("transformers cannot load the run's base as it is. It goes in base/.")
            write_pretrained(base, folder / "base")
            origin = os.fspath(final / "base")
        name, revision = os.fspath(storage.as_path(origin)), ""
        if origin.startswith(storage.HUB):
            name, _, revision = origin.removeprefix(storage.HUB).partition("@")
        config |= {"base_model_name_or_path": name, "revision": revision or None}
        del files[CONFIG_FILE]  # With one, transformers would look here for the base's weights.
        _write_files(folder, files | {ADAPTER_FILE: config})
        content = safetensors.numpy.save(tensors, {"format": "pt"})
        storage.write_bytes(folder / ADAPTER_WEIGHTS, content)


def _is_same(origin: str, base: Pretrained) -> bool:
    """Whether `origin` is a whole model in their layout, and is `base` but for a head's weights."""

    def described(model: Pretrained) -> tuple[Any, ...]:
        head = model.head and _settings(build(model.head), "head")
        return model.task, model.labels, _network_settings(build(model.network)), head

    def body(model: Pretrained) -> dict[str, Any]:
        return traverse_util.flatten_dict((params := model.read_params()).get("body", params))

    try:
        if open_folder(origin).surely_has(ADAPTER_FILE):
            return False
        other = read_pretrained(origin)
        theirs, ours = body(other), body(base)
    except UserError:
        if origin.startswith(storage.HUB):  # It is there, and only out of reach.
            raise
        return False
    return described(other) == described(base) and all(
        np.array_equal(theirs[name], np.asarray(full(x), np.float32)) for name, x in ours.items()
    )


def _files(model: Pretrained, fit: "Fit") -> dict[str, Any]:
    """All but the weights, by name: a text, or else JSON."""
    family, config = fit.family, dict(fit.config)
    tokenizer = portable(model.tokenizer, causal=model.task == "next_token")
    require(
        config.get("pad_token_id", tokenizer.pad_id) == tokenizer.pad_id,
        f"{model.name} cannot be written for transformers: {family.model_type} counts positions "
        "from its padding token's id. Train it with model.positions.offset=0.",
    )
    ids = _token_ids(model, tokenizer)
    config |= ids | {"eos_token_id": tokenizer.eos_id, "dtype": "float32"}
    files: dict[str, Any] = {TOKENIZER_SETTINGS_FILE: _tokenizer_settings(model, tokenizer)}
    if model.labels:
        config["id2label"] = dict(enumerate(model.labels))
        config["label2id"] = {label: id for id, label in enumerate(model.labels)}
        config |= {} if model.numbered else {SORTED_LABELS: True}
    if model.task in ("next_token", "translate"):
        own = getattr(model.tokenizer, "inner", model.tokenizer)
        files[GENERATION_FILE] = {**getattr(own, "generation", {}), **ids}
    if model.uses:
        config[USES] = model.uses
    if model.prefix:
        config["prefix"] = model.prefix
    if model.task == "embed" and model.head:
        files |= sentence_files(
            build(model.head), model.network["width"], model.length, model.prompts
        )
    files |= {TEMPLATE_FILE: tokenizer.chat_template} if tokenizer.chat_template else {}
    return files | {TOKENIZER_FILE: tokenizer.definition, CONFIG_FILE: config}


def _write_files(folder: epath.Path, files: Mapping[str, Any]) -> None:
    for name, content in files.items():
        if isinstance(content, str):
            storage.write_bytes(folder / name, content.encode())
        else:
            storage.write_json(folder / name, content)


def _token_ids(model: Pretrained, tokenizer: ImportedTokenizer) -> Config:
    stops = list(tokenizer.stop_ids)
    ids = {"bos_token_id": tokenizer.bos_id, "pad_token_id": tokenizer.pad_id}
    if model.task == "translate":
        prompt = model.decoder_prompt or (tokenizer.bos_id,)
        ids |= zip(("decoder_start_token_id", "forced_bos_token_id"), prompt, strict=False)
        if tokenizer.pad_id is None:  # An encoder-decoder of theirs cannot train without one.
            ids["pad_token_id"] = tokenizer.eos_id
    return ids | {"eos_token_id": stops if len(stops) > 1 else stops[0]}


def _tokenizer_settings(model: Pretrained, tokenizer: ImportedTokenizer) -> dict[str, Any]:
    segments = ["token_type_ids"] if model.network.get("segments", 0) > 1 else []
    return {
        "tokenizer_class": "PreTrainedTokenizerFast",  # Runs tokenizer.json as it stands.
        "model_max_length": model.length,
        "model_input_names": ["input_ids", *segments, "attention_mask"],
        "clean_up_tokenization_spaces": False,
        **tokenizer.roles,
    }


def _write_weights(folder: epath.Path, tensors: Iterable[tuple[str, np.ndarray]]) -> None:
    files: dict[str, str] = {}
    size = 0
    for number, shard in enumerate(_shards(tensors), 1):
        file = f"model-{number:05}.safetensors"
        storage.write_bytes(folder / file, safetensors.numpy.save(shard, {"format": "pt"}))
        files |= dict.fromkeys(shard, file)
        size += sum(tensor.nbytes for tensor in shard.values())
    if number == 1:
        (folder / file).replace(folder / WEIGHTS_FILE)
    else:
        storage.write_json(
            folder / INDEX_FILE, {"metadata": {"total_size": size}, "weight_map": files}
        )


def _shards(tensors: Iterable[tuple[str, np.ndarray]]) -> Iterator[dict[str, np.ndarray]]:
    shard: dict[str, np.ndarray] = {}
    for name, tensor in tensors:
        if shard and sum(x.nbytes for x in (tensor, *shard.values())) > SHARD_BYTES:
            yield shard
            shard = {}
        shard[name] = tensor
    yield shard


class Fit(NamedTuple):
    family: Family
    architecture: Architecture
    config: Config
    misfits: list[str]


def find_fit(
    model: Pretrained, families: Sequence[Family] = WRITTEN, reader: str = "transformers"
) -> Fit:
    """The first of `families` that computes what `model` does. Else it names what is in the way."""
    refusal = f"{model.name} cannot be written for {reader}"
    foreign = foreign_calls([model.network, model.head])
    require(not foreign, f"{refusal}: it has code of its own ({', '.join(foreign)}). {_AS_IT_IS}")
    network, head = build(model.network), model.head and build(model.head)
    names = {
        family.model_type: next(
            (n for n, a in family.architectures.items() if a.task == model.task), ""
        )
        for family in families
    }
    families = [family for family in families if names[family.model_type]]
    if isinstance(network, Encoder):  # BART has a classifier too, but over both of its halves.
        families = [
            f for f in families if all(a.task != "translate" for a in f.architectures.values())
        ]
    mixers = network.mixers() if hasattr(network, "mixers") else [None]
    for part, values in (("mixer", mixers), ("mlp", [getattr(network, "mlp", None)])):
        kinds = {type(value) for value in values}
        families = [family for family in families if kinds <= {*getattr(family, f"{part}s")}]
        shown = " with ".join(dict.fromkeys(map(_shown, values)))
        require(
            families,
            f"{refusal}: its model.{part} is {shown}, which no family has in such a network. "
            f"{_AS_IT_IS}",
        )
    require(
        not head or isinstance(network, Encoder),
        f"{refusal}: it has a head on a {_shown(network)}, not on an Encoder. {_AS_IT_IS}",
    )
    fits = [_try(family, names[family.model_type], network, head) for family in families]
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
    uniform = network.clone(mixer=network.mixers()[0], pattern="") if network.layers else network
    config |= family.config(network if len(family.mixers) > 1 else uniform)
    config |= architecture.config(head)
    complete = checked(config, family)
    ours = _network_settings(network)
    theirs = _network_settings(build(family.network(complete), vocab_size=network.vocab_size))
    if architecture.head:
        nearest = (
            sentence_head(head) if architecture.task == "embed" else architecture.head(complete)
        )
        ours, theirs = ours | _settings(head, "head"), theirs | _settings(build(nearest), "head")
    misfits = dict.fromkeys(
        f"{_as_typed(key, network)}={_shown(theirs[key])}, not {_shown(value)}"
        for key, value in ours.items()
        if theirs.get(key, value) != value
    )
    return Fit(family.sized(complete), architecture, config, list(misfits))


def _as_typed(key: str, network: Any) -> str:
    """A key of `_network_settings`, with the name of a layer's mixer for the layer's number."""
    names = [f".{name.strip()}" for name in network.pattern.split(",")] if network.pattern else [""]
    return re.sub(r"#(\d+)", lambda number: names[int(number[1]) % len(names)], key)


def _network_settings(network: Any) -> dict[str, Any]:
    if isinstance(network, EncoderDecoder):
        own = ("model.layers", "model.mixer", "model.positions")
        encoder = _network_settings(network.encoder()).items()
        return _network_settings(network.decoder()) | {
            key.replace(".", ".encoder_", 1): value for key, value in encoder if key.startswith(own)
        }
    positions = position_encoding(network.positions, network.causal)
    # Where there are two ways to say one thing, say it in one.
    settings: dict[str, Any] = {}
    for index, mixer in enumerate(network.mixers()):
        settings |= _settings(_spelled_out(mixer, network.width, positions), f"model.mixer#{index}")
    parts = {
        "positions": positions,
        "block": network.block or Block(),
        "mixer": None,
        "pattern": "",
    }
    if hasattr(network, "cross"):
        parts["cross"] = _spelled_out(network.cross, network.width, positions)
    settings |= _settings(network.clone(**parts), "model")
    if "model.mlp.ratio" in settings:
        settings["model.mlp.ratio"] = inner_width(network) / network.width
    if "model.mlp.gates" in settings:
        settings["model.mlp.gates"] = (
            "renormalized" if network.mlp.renormalizes else "probabilities"
        )
    settings["model.norm_bias"] &= network.norm == "layer"
    return settings


def _spelled_out(mixer: Any, width: int, positions: Positions) -> Any:
    """With its sizes filled in, and the default for each setting that it never reads."""
    if isinstance(mixer, GatedDeltaNet):
        return mixer.spelled_out(width)
    if not isinstance(mixer, Attention):
        return mixer
    head_width = mixer.head_width or width // mixer.heads
    unread = () if mixer.query_key_norm else ("norm", "norm_epsilon", "norm_across_heads")
    return mixer.clone(
        kv_heads=mixer.kv_heads or mixer.heads,
        head_width=head_width,
        scale_width=mixer.scale_width if mixer.scale_width != head_width else 0,
        out_bias=mixer.out_bias or not mixer.bias,
        positions=None if mixer.positions == positions else mixer.positions,
        **{setting: getattr(Attention, setting) for setting in unread},
    )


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
    if isinstance(value, nn.Module):
        return type(value).__name__
    return value.__name__ if isinstance(value, type) else repr(value)
