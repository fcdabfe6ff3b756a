"""A quantized model at rest: `quantized.json`, one file of weights, the tokenizer and any code."""

import hashlib
from typing import Any

from etils import epath

from lm import storage
from lm.config.names import resolve
from lm.config.specs import called
from lm.config.trust import stored_config
from lm.errors import require
from lm.saved.directory import write_code
from lm.saved.stored import Stored, Tree
from lm.text import load_tokenizer

FORMAT = 1
DESCRIPTION, WEIGHTS = "quantized.json", "quantized.safetensors"

_KEYS = ("bits", "config", "facts", "tokenizer", "is_kernel", "sha256")


def write_quantized(origin: Stored, params: Tree, bits: int, folder: epath.Path) -> None:
    """`origin`, with `params` in place of its own. The description comes last, and completes it."""
    import safetensors.numpy
    from flax import traverse_util

    from lm.models.quantization import Int8
    from lm.training.trees import named

    assert origin.tokenizer is not None, "a network has a tokenizer"
    content = safetensors.numpy.save(named(params))
    storage.write_bytes(folder / WEIGHTS, content)
    origin.tokenizer.save(folder / "tokenizer")
    write_code([origin.config[key] for key in ("problem", "model", "head")], folder / "code")
    leaves = traverse_util.flatten_dict(params, sep="/")
    description = {
        "format": FORMAT,
        "bits": bits,
        "config": origin.config,
        "facts": origin.facts,
        "tokenizer": origin.tokenizer.digest,
        "is_kernel": {name: x.is_kernel for name, x in leaves.items() if isinstance(x, Int8)},
        "sha256": hashlib.sha256(content).hexdigest(),
    }
    storage.write_json(folder / DESCRIPTION, description)


def is_quantized(model: storage.PathLike) -> bool:
    return any((storage.as_path(model) / name).exists() for name in (DESCRIPTION, WEIGHTS))


def open_quantized(folder: epath.Path, name: str, trust_code: bool) -> Stored:
    saved = storage.read_versioned(folder / DESCRIPTION, FORMAT)
    require(
        all(key in saved for key in _KEYS) and saved["bits"] in (4, 8),
        f"{folder / DESCRIPTION} is damaged. Quantize the model again.",
    )
    saved["config"] = stored_config(saved["config"], name, folder / "code", trust_code)
    tokenizer = load_tokenizer(folder / "tokenizer")
    require(
        tokenizer.digest == saved["tokenizer"],
        f"The tokenizer in {folder} is damaged or another model's. Quantize the model again.",
    )
    contents = tokenizer, saved["facts"], lambda: _read_params(folder / WEIGHTS, saved)
    return Stored(name, saved["config"], *contents, code=folder / "code")


def _read_params(file: epath.Path, saved: dict[str, Any]) -> Tree:
    import safetensors.numpy
    from flax import traverse_util

    from lm.layers.weights import takes_weights, unpacked
    from lm.models.quantization import BY_BITS

    content = file.read_bytes() if file.exists() else b""
    require(
        hashlib.sha256(content).hexdigest() == saved["sha256"],
        f"{file} is missing or damaged. Restore it from a copy, or quantize the model again.",
    )
    leaves = traverse_util.flatten_dict(
        traverse_util.unflatten_dict(safetensors.numpy.load(content), sep="/"),
        is_leaf=lambda path, _: "/".join(path) in saved["is_kernel"],
        sep="/",
    )
    for name, is_kernel in saved["is_kernel"].items():
        leaves[name] = BY_BITS[saved["bits"]](**leaves[name], is_kernel=is_kernel)
    params = traverse_util.unflatten_dict(leaves, sep="/")
    parts = called([saved["config"]["model"], saved["config"]["head"]])
    classes = [resolve(name) for name in parts]
    return params if takes_weights(classes) else unpacked(params)
