"""Safetensors files, of which only the part that is asked for is read.

NumPy reads their bfloat16 because importing jax has taught it that type.
"""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors

from lm.errors import UserError, require
from lm.pretrained.folder import Folder

WEIGHTS_FILE = "model.safetensors"
INDEX_FILE = f"{WEIGHTS_FILE}.index.json"
_PICKLES = ("pytorch_model.bin", "pytorch_model.bin.index.json")
_FLOATS = ("F64", "F32", "F16", "BF16")
_NARROW = {"F16": jnp.float16, "BF16": jnp.bfloat16}

Slice = Any  # What `safe_open(...).get_slice` gives. The library does not export its class.


@dataclasses.dataclass(frozen=True)
class Tensor:
    """A float32 array that stays on disk. Indexing by slices reads that block, for one shard."""

    stored: Slice
    shape: tuple[int, ...]
    transposed: bool = False
    offset: int = 0  # Along the last axis, where several weights are stored side by side.

    dtype = np.dtype(np.float32)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return int(np.prod(self.shape))

    @property
    def narrowest(self) -> np.dtype:
        """The smallest type that holds it exactly."""
        return np.dtype(_NARROW.get(self.stored.get_dtype(), self.dtype))

    def __getitem__(self, index: slice | tuple[slice, ...]) -> np.ndarray:
        given = index if isinstance(index, tuple) else (index,)
        given += (slice(None),) * (self.ndim - len(given))
        spans = [range(size)[part] for size, part in zip(self.shape, given, strict=True)]
        shifts = [0] * (self.ndim - 1) + [self.offset]
        block = [
            slice(s.start + by, s.stop + by, s.step) for s, by in zip(spans, shifts, strict=True)
        ]
        if self.transposed:
            values = self.stored[tuple(reversed(block))].T
        else:
            ones = [slice(None)] * (len(self.stored.get_shape()) - self.ndim)
            values = self.stored[(*ones, *block)].reshape([len(span) for span in spans])
        return np.ascontiguousarray(values, self.dtype)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[()], dtype)


def open_tensors(folder: Folder) -> dict[str, Slice]:
    """Every tensor by its name. Only the files' headers are read."""
    tensors: dict[str, Slice] = {}
    for file in _weight_files(folder):
        path = folder.path(file)
        try:
            opened = safetensors.safe_open(path, "numpy")
        except (safetensors.SafetensorError, OSError) as error:
            pointer = (
                path.is_file() and path.stat().st_size < 200 and b"git-lfs" in path.read_bytes()
            )
            raise folder.damaged(file, "it is a Git LFS pointer" if pointer else error) from error
        for name in opened.keys():  # noqa: SIM118  It is no dict.
            require(name not in tensors, f"{folder} holds {name} twice. Get a fresh copy of it.")
            tensors[name] = opened.get_slice(name)
    return tensors


def is_float(stored: Slice) -> bool:
    return stored.get_dtype() in _FLOATS


def are_equal(first: Slice, second: Slice) -> bool:
    return first.get_shape() == second.get_shape() and np.array_equal(first[:], second[:])


def _weight_files(folder: Folder) -> list[str]:
    if folder.has(WEIGHTS_FILE):
        return [WEIGHTS_FILE]
    if folder.has(INDEX_FILE):
        shards = folder.json(INDEX_FILE).get("weight_map")
        if not isinstance(shards, dict) or any("/" in str(file) for file in shards.values()):
            raise folder.damaged(INDEX_FILE, "its weight_map must name files beside it")
        files = sorted(set(map(str, shards.values())))
        missing = ", ".join(file for file in files if not folder.has(file))
        require(not missing, f"{folder} is missing {missing}. Get a fresh copy of it.")
        return files
    if pickle := next(filter(folder.has, _PICKLES), None):
        raise UserError(
            f"{folder} is stored only as a pickle ({pickle}), which lm does not open because it "
            "can run code. Convert it to safetensors: load it in transformers, and save_pretrained."
        )
    raise UserError(f"{folder} has no {WEIGHTS_FILE}. Give a model that is stored as safetensors.")
