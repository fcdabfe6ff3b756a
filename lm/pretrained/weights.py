"""Moves weights between our tree and their safetensors, by one table for both directions.

Only the part of a file that is asked for is read. NumPy reads bfloat16 because importing jax has
taught it that type.
"""

import collections
import dataclasses
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors
from flax import traverse_util

from lm.errors import UserError, require, require_finite
from lm.pretrained.family import Architecture, Family
from lm.pretrained.folder import Folder

WEIGHTS_FILE = "model.safetensors"
INDEX_FILE = f"{WEIGHTS_FILE}.index.json"
_PICKLES = ("pytorch_model.bin", "pytorch_model.bin.index.json")
_FLOATS = ("F64", "F32", "F16", "BF16")
_NARROW = {"F16": jnp.float16, "BF16": jnp.bfloat16}

Slice = Any  # What `safe_open(...).get_slice` gives. The library does not export its class.
Tree = dict[str, Any]

_LEAVES = {"kernel": "weight", "scale": "weight", "bias": "bias"}
_NUMBER = re.compile(r"(?<=layer_)\d+|(?<=expert_)\d+")
_MOST_LISTED = 6


@dataclasses.dataclass(frozen=True, eq=False)
class Tensor:
    """A float32 array that stays on disk. Slicing reads and checks that block, for one shard."""

    name: str  # For a message.
    stored: Slice
    shape: tuple[int, ...]
    transposed: bool = False
    columns: np.ndarray | None = None  # Its places on the last axis, if it shares a tensor.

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
        own = None if self.columns is None else self.columns[given[-1]]
        if own is not None:
            spans[-1] = range(int(own[0]), int(own[-1]) + 1)
        block = [slice(span.start, span.stop, span.step) for span in spans]
        if self.transposed:
            values = self.stored[tuple(reversed(block))].T
        else:
            ones = [slice(None)] * (len(self.stored.get_shape()) - self.ndim)
            values = self.stored[(*ones, *block)].reshape([len(span) for span in spans])
        if own is not None and len(own) < values.shape[-1]:
            values = values[..., own - own[0]]
        return require_finite(np.ascontiguousarray(values, self.dtype), self.name)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[()], dtype)


@dataclasses.dataclass(frozen=True, eq=False)
class _Stack(Tensor):
    """A layer's experts, which they store one by one. `stored` is the first of them."""

    matrices: tuple[Tensor, ...] = ()

    def __getitem__(self, index: slice | tuple[slice, ...]) -> np.ndarray:
        first, *rest = (index if isinstance(index, tuple) else (index,)) or (slice(None),)
        return np.stack([matrix[tuple(rest)] for matrix in self.matrices[first]])


@dataclasses.dataclass(frozen=True, eq=False)
class _Expert:
    """One matrix of a stack, which may be on disk, or only a shape."""

    stack: Any
    number: int

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.stack.shape[1:])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.stack[self.number : self.number + 1, :, :][0], dtype)


def unstacked(tree: Tree) -> dict[str, Any]:
    """Each leaf by its path. The matrices of a stack `mlp/up` are `mlp/expert_0/up` and so on."""
    leaves = {}
    for path, x in traverse_util.flatten_dict(tree, sep="/").items():
        if "/mlp/" in path and len(x.shape) == 3:
            for number in range(x.shape[0]):
                leaves[path.replace("/mlp/", f"/mlp/expert_{number}/")] = _Expert(x, number)
        else:
            leaves[path] = x
    return leaves


def _stacked(leaves: Mapping[str, Any]) -> Tree:
    """Undoes `unstacked`, for `Tensor`s."""
    groups = collections.defaultdict(list)
    for path in sorted(leaves, key=lambda path: list(map(int, _NUMBER.findall(path)))):
        groups[re.sub(r"expert_\d+/", "", path)].append(leaves[path])
    whole = {
        path: x
        if path in leaves
        else _Stack(x.name, x.stored, (len(others) + 1, *x.shape), matrices=(x, *others))
        for path, (x, *others) in groups.items()
    }
    tree: Tree = traverse_util.unflatten_dict(whole, sep="/")
    return tree


def open_tensors(folder: Folder) -> dict[str, Slice]:
    """Every tensor by its name. Only the files' headers are read."""
    return open_files(folder, _weight_files(folder))


def has_weights(folder: Folder) -> bool:
    return folder.has(WEIGHTS_FILE) or folder.has(INDEX_FILE)


def open_files(folder: Folder, files: Iterable[str]) -> dict[str, Slice]:
    tensors: dict[str, Slice] = {}
    for file in files:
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
    return first.get_shape() == second.get_shape() and np.array_equal(
        first[:], second[:], equal_nan=True
    )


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


@dataclasses.dataclass(frozen=True)
class _Place:
    """One tensor of theirs, and the weights of ours that lie side by side in it."""

    parts: dict[str, Any]
    transposed: bool
    row: bool
    heads: int = 1  # The parts take turns, with so many pieces each.

    @property
    def shape(self) -> tuple[int, ...]:
        shapes = [part.shape for part in self.parts.values()]
        shape = (*shapes[0][:-1], sum(shape[-1] for shape in shapes))
        return (1, *shape) if self.row else shape[::-1] if self.transposed else shape

    def columns(self) -> list[np.ndarray]:
        """Where each part lies, along our last axis."""
        ends = np.cumsum([part.shape[-1] for part in self.parts.values()])
        by_head = np.arange(ends[-1]).reshape(self.heads, -1)
        return [own.ravel() for own in np.split(by_head, ends[:-1] // self.heads, 1)]

    def interleaved(self, joined: np.ndarray) -> np.ndarray:
        """Columns in the order of the parts -> in theirs."""
        return joined[..., np.concatenate(self.columns()).argsort()] if self.heads > 1 else joined

    def joined(self) -> np.ndarray:
        joined = np.concatenate([np.asarray(x, np.float32) for x in self.parts.values()], -1)
        joined = self.interleaved(joined)
        return np.ascontiguousarray(joined.T if self.transposed else joined.reshape(self.shape))


def plain_name(name: str, family: Family) -> str:
    """One spelling for a tensor: that of a text model with no head, with no TensorFlow in it."""
    name = name.replace("language_model.", "").replace("embed_out.", "lm_head.")
    name = name.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")
    return name.removeprefix(family.prefix)


def stores_own_output(tensors: Mapping[str, Slice], family: Family) -> bool:
    """Whether there is an output layer that is no mere copy of the embedding table."""
    given = {plain_name(name, family): stored for name, stored in tensors.items()}
    output, table = given.get("lm_head.weight"), given.get(family.copies["lm_head.weight"])
    return output is not None and table is not None and not are_equal(output, table)


def read_weights(
    tensors: Mapping[str, Slice],
    shapes: Tree,
    family: Family,
    architecture: Architecture,
    model: str,
) -> Tree:
    """A tree like `shapes`, of `Tensor`s. Raises one error that names all that do not fit."""
    places = {
        plain_name(n, family): (n, p) for n, p in places_of(shapes, family, architecture).items()
    }
    given = {plain_name(name, family): name for name in tensors}
    extra = [name for name in tensors if given[plain_name(name, family)] != name]
    for copy, original in family.copies.items():
        if copy in given and copy not in places:
            name = given.pop(copy)
            if not are_equal(tensors[name], tensors[given.setdefault(original, name)]):
                extra.append(name)
    unread = given.keys() - places.keys()
    extra += [given[plain] for plain in unread if not re.fullmatch(family.spare, plain)]

    leaves: dict[str, Any] = {}
    missing, misshapen = [], []
    for plain, (name, place) in places.items():
        stored = tensors[given[plain]] if plain in given else None
        if stored is None and place.row:
            leaves |= {path: np.zeros(x.shape, np.float32) for path, x in place.parts.items()}
        elif stored is None:
            missing.append(name)
        elif tuple(stored.get_shape()) != place.shape:
            misshapen.append(f"{given[plain]} is {stored.get_shape()}, not {list(place.shape)}")
        elif not is_float(stored):
            misshapen.append(f"{given[plain]} holds {stored.get_dtype()}, not 16- or 32-bit floats")
        else:
            shares = place.columns() if len(place.parts) > 1 else [None]
            for (path, part), columns in zip(place.parts.items(), shares, strict=True):
                leaves[path] = Tensor(
                    f"{given[plain]} of {model}", stored, part.shape, place.transposed, columns
                )
    faults = {"Missing": missing, "Extra": extra, "Misshapen": misshapen}
    if any(faults.values()):
        raise UserError(" ".join(f"{kind}: {_listed(n)}." for kind, n in faults.items() if n))
    return _stacked(leaves)


def named_weights(
    params: Tree, family: Family, architecture: Architecture
) -> Iterator[tuple[str, np.ndarray]]:
    """Their tensors, in float32, made one at a time."""
    for name, place in places_of(params, family, architecture).items():
        bare = architecture.task == "embed"
        yield plain_name(name, family) if bare else name, require_finite(place.joined(), name)


def places_of(tree: Tree, family: Family, architecture: Architecture) -> dict[str, _Place]:
    table = {**family.weights, **{f"head/{our}": n for our, n in architecture.weights.items()}}
    order = {ours: index for index, ours in enumerate(table)}
    found = []
    leaves = unstacked(tree)
    if any("/gate/" in path for path in leaves):
        table |= {
            ours.replace("gated_", ""): name for ours, name in table.items() if "gated_" in ours
        }
    for path, leaf in leaves.items():
        pattern = _NUMBER.sub("{}", path.removeprefix("body/"))
        layer, _, last = pattern.rpartition("/")
        if pattern not in table and layer not in table:
            raise UserError(f"{family.model_type} has no place for the weight {path}.")
        ours, suffix = (pattern, "") if pattern in table else (layer, "." + _LEAVES[last])
        name = table[ours].format(*_NUMBER.findall(path)) + suffix
        found.append((order[ours], name, path, leaf))
    places: dict[str, _Place] = {}
    for _, name, path, leaf in sorted(found, key=lambda entry: entry[:2]):
        # An output layer is `[V, D]` in every family, so that it can be tied.
        transposed = path.endswith("kernel") and (family.transposed or "unembedding" in path)
        heads = family.heads if re.search(family.by_head, name) else 1
        place = places.setdefault(
            name, _Place({}, transposed, name in family.zero_if_absent, heads)
        )
        place.parts[path] = leaf
    return places


def _listed(names: Iterable[str]) -> str:
    ordered = sorted(names)
    more = len(ordered) - _MOST_LISTED
    return "; ".join(ordered[:_MOST_LISTED]) + (f"; and {more} more" if more > 0 else "")
