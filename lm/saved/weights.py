"""A stored model's weights: in a run's checkpoints, by `lm.save`, in a mixture, or quantized."""

import contextlib
import hashlib
import json
from collections.abc import Mapping
from typing import Any

import numpy as np
from etils import epath

from lm import storage
from lm.config.names import resolve
from lm.config.specs import called
from lm.config.trust import require_sizes, stored_config
from lm.errors import UserError, require, require_finite
from lm.saved.directory import RunDirectory, write_code
from lm.saved.stored import Stored, Tree
from lm.text import load_tokenizer
from lm.training.manifest import Damaged

FORMAT = 1
DESCRIPTION, WEIGHTS = "quantized.json", "quantized.safetensors"

_KEYS = ("bits", "config", "facts", "tokenizer", "is_kernel", "sha256")


def write_network(stored: Stored, run: RunDirectory) -> None:
    """As a run that has float32 weights in place of checkpoints."""
    from lm.layers.weights import unpacked

    digest = _write_arrays(run.weights, unpacked(stored.params), np.float32)
    write_code(stored.parts, run.code)
    run.write(stored.config, stored.facts, {}, stored.tokenizer, [], weights=digest)


def write_fitted(model: Any, stored: Stored, run: RunDirectory) -> None:
    """As `write_network`, for a `model` that saves itself."""
    model.save(run.fitted)
    write_code(stored.parts, run.code)
    run.write(stored.config, stored.facts, {}, stored.tokenizer, [])


def write_quantized(origin: Stored, params: Tree, bits: int, folder: epath.Path) -> None:
    """`origin`, with `params` in place of its own."""
    from flax import traverse_util

    from lm.models.quantization import Int8

    assert origin.tokenizer is not None, "a network has a tokenizer"
    origin.tokenizer.save(folder / "tokenizer")
    write_code(origin.parts, folder / "code")
    leaves = traverse_util.flatten_dict(params, sep="/")
    description = {
        "format": FORMAT,
        "bits": bits,
        "config": origin.config,
        "facts": origin.facts,
        "tokenizer": origin.tokenizer.digest,
        "is_kernel": {name: x.is_kernel for name, x in leaves.items() if isinstance(x, Int8)},
        "sha256": _write_arrays(folder / WEIGHTS, params),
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
    require_sizes(name, saved["config"]["model"], shapes_in(folder / WEIGHTS))
    tokenizer = load_tokenizer(folder / "tokenizer")
    require(
        tokenizer.digest == saved["tokenizer"],
        f"The tokenizer in {folder} is damaged or another model's. Quantize the model again.",
    )
    contents = tokenizer, saved["facts"], lambda: _read_params(folder / WEIGHTS, saved)
    return Stored(name, saved["config"], *contents)


def shapes_in(file: epath.Path) -> dict[str, list[int]]:
    """By its header alone. None are found in a damaged file, which `read_arrays` then refuses."""
    with contextlib.suppress(FileNotFoundError, ValueError, KeyError, TypeError, AttributeError):
        with file.open("rb") as reader:
            header = reader.read(min(int.from_bytes(reader.read(8), "little"), 1 << 27))
        return {name: entry["shape"] for name, entry in json.loads(header).items()}
    return {}


def read_arrays(file: epath.Path, digest: str) -> Tree:
    import safetensors.numpy
    from flax import traverse_util

    content = file.read_bytes() if file.exists() else b""
    require(
        hashlib.sha256(content).hexdigest() == digest,
        f"{file} is missing or damaged. Restore it from a copy, or write the model again.",
    )
    arrays = safetensors.numpy.load(content)
    for name, x in arrays.items():
        if x.dtype.kind == "f":
            require_finite(x, f"{name} of {file}")
    return traverse_util.unflatten_dict(arrays, sep="/")


def trained_params(directory: RunDirectory, record: Mapping[str, Any]) -> Tree:
    """Those of the checkpoint that loads, as the trainer held them, less any teacher's."""
    from lm.tasks.distil import without_teacher
    from lm.tasks.frozen import from_arrays
    from lm.training.checkpoints import Checkpoints

    saved = Checkpoints(directory.path, lazy=True)
    count = record["config"]["train"].get("average", 1)
    if directory.checkpoint:
        try:
            params = saved.params(saved.find(directory.checkpoint))
        except Damaged as error:
            raise UserError(f"{directory.name} is damaged: {error}. Give another step.") from error
    else:
        params = saved.mean_params(count) if count > 1 else saved.best_params()[1]
    return from_arrays(without_teacher(params), record["facts"].get("roles"))


def digest_of(params: Tree) -> str:
    """That of the file which `write_network` would write."""
    from lm.layers.weights import unpacked

    return hashlib.sha256(_serialized(unpacked(params), np.float32)).hexdigest()


def _write_arrays(file: epath.Path, params: Tree, dtype: Any = None) -> str:
    content = _serialized(params, dtype)
    storage.write_bytes(file, content)
    return hashlib.sha256(content).hexdigest()


def _serialized(params: Tree, dtype: Any) -> bytes:
    import safetensors.numpy

    from lm.training.trees import named

    arrays = {name: np.asarray(x, dtype, order="C") for name, x in named(params).items()}
    return safetensors.numpy.save({name: require_finite(x, name) for name, x in arrays.items()})


def _read_params(file: epath.Path, saved: dict[str, Any]) -> Tree:
    from flax import traverse_util

    from lm.layers.weights import takes_weights, unpacked
    from lm.models.quantization import BY_BITS

    leaves = traverse_util.flatten_dict(
        read_arrays(file, saved["sha256"]),
        is_leaf=lambda path, _: "/".join(path) in saved["is_kernel"],
        sep="/",
    )
    for name, is_kernel in saved["is_kernel"].items():
        leaves[name] = BY_BITS[saved["bits"]](**leaves[name], is_kernel=is_kernel)
    params = traverse_util.unflatten_dict(leaves, sep="/")
    parts = called([saved["config"]["model"], saved["config"]["head"]])
    classes = [resolve(name) for name in parts]
    return params if takes_weights(classes) else unpacked(params)
