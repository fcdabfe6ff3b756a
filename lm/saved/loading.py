"""Opens any kind of model."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Collection, Mapping
from typing import Any

from etils import epath
from ml_collections import ConfigDict

from lm import storage
from lm.classical.arpa import open_arpa
from lm.config.names import edited_since
from lm.config.specs import called
from lm.config.trust import StoredName, require_sizes
from lm.data.formats.vector_files import holds_vectors, read_vectors
from lm.errors import UserError, require
from lm.hub import pinned_commits
from lm.inference import TextModel, WordVectors, mixture_of
from lm.inference.text_model import common_markers
from lm.saved.directory import RunDirectory
from lm.saved.placement import MeshLike, Placement, as_trained
from lm.saved.stored import Stored, Tree
from lm.saved.weights import is_quantized, open_quantized, read_arrays, shapes_in, trained_params
from lm.storage import HUB
from lm.training.manifest import CheckpointFiles, Damaged

FORMAT = 1
MIXTURE_FILE = "mixture.json"
COMPONENTS = "components"
ADAPTER_FILE = "adapter_config.json"  # By which a folder is known as peft's.


def load(
    model: storage.PathLike,
    trust_code: bool = False,
    kinds: Collection[str] = (),
    dtype: str = "auto",
    mesh: MeshLike = None,
) -> Any:
    """A run at its best checkpoint, a mixture, an ARPA or word2vec file, or a Hugging Face model.

    `RUN@STEP` is a run at another checkpoint that it has kept.

    A run whose config names code from outside lm runs that code, and so needs `trust_code`. Given
    `kinds`, such as `["language_model"]`, a model of another kind is refused.

    A network computes in `dtype`: "float32", "bfloat16" or "auto", which is float32 but for
    generating on an accelerator. A `mesh`, such as "fsdp=2,tensor=4", spreads it over the devices.
    """
    loaded = _load(model, trust_code, Placement.of(dtype, mesh))
    if kinds:
        require_kind(loaded, kinds)
    return loaded


def load_trained(workdir: storage.PathLike, config: ConfigDict, trust_code: bool) -> Any:
    """The run that was trained from the user's own `config`, whose code needs no `trust_code`.

    The directory may yet be a stranger's. So the user's files are run, and only if they equal its.
    """
    stored = open_stored(workdir, trust_code)
    code = RunDirectory(workdir).code
    own = {name: name for name in called(config) if not edited_since([name], code)}

    def vouched(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: vouched(inner) for key, inner in value.items()}
        if isinstance(value, list):
            return list(map(vouched, value))
        return own.get(value, value) if isinstance(value, StoredName) else value

    placement = as_trained(stored.config)
    return dataclasses.replace(stored, config=vouched(stored.config), placement=placement).load()


def require_kind(model: Any, kinds: Collection[str]) -> None:
    found, wanted = (text.replace("_", " ") for text in (model.kind, " or a ".join(kinds)))
    require(model.kind in kinds, f"{model.name} is a {found}, and this needs a {wanted}.")


def open_stored(model: storage.PathLike, trust_code: bool = False) -> Stored:
    """A model's config, tokenizer and facts. Its weights are read when they are asked for."""
    if str(model).startswith(HUB):
        return _open_on_hub(str(model), _open_imported)
    directory = RunDirectory.of_model(model)
    path = directory.path
    require(
        path.exists(),
        f"There is no model at {model}. Give a run's directory, an ARPA file, a folder in "
        "Hugging Face's layout, or hf:ORG/NAME.",
    )
    if directory.checkpoint:
        require(path.is_dir() and directory.has_begun, f"Only a run has steps, and {path} is none.")
        directory.checkpoint = CheckpointFiles(path).find(directory.checkpoint)
    require(path.is_dir(), f"{model} is a file, and this needs a model's directory.")
    require(not is_mixture(path), f"{model} is a mixture. Give one of its components.")
    if is_quantized(path):
        return open_quantized(path, str(model), trust_code)
    require(
        not directory.is_trainers,
        f"{model} has the checkpoints of lm.training.train, which do not say what model they are "
        "for. Write the model with lm.save(model, DIR).",
    )
    if directory.is_foreign or (not directory.has_begun and (path / ADAPTER_FILE).exists()):
        return _open_imported(model)
    return _open_run(directory, trust_code)


def open_placed(model: storage.PathLike, trust_code: bool, placement: Placement) -> Stored:
    """`open_stored`, for a model that is to be run."""
    return dataclasses.replace(open_stored(model, trust_code), placement=placement)


def open_origin(model: storage.PathLike, trust_code: bool) -> Stored:
    """`open_stored` for `init`, which both a config and its run need. The Hub is asked once.

    A `config.json` alone will do for a config, and so for a dry run. It has no `params` to give.
    """
    if str(model).startswith(HUB):
        return _open_on_hub(str(model), _open_imported_once)
    if RunDirectory(model).is_foreign:
        return _open_imported(model, may_be_bare=True)
    return open_stored(model, trust_code)


def is_stored(model: storage.PathLike) -> bool:
    """Whether it is for `open_stored`, and so neither a single file nor a mixture."""
    return not (storage.is_file(model) or is_mixture(model))


def _open_on_hub(name: str, open_model: Callable[[str], Stored]) -> Stored:
    commits = pinned_commits()
    stored = open_model(f"{name.partition('@')[0]}@{commits[name]}" if commits.get(name) else name)
    commits[name] = stored.commit
    return dataclasses.replace(stored, name=name)


def _open_imported(model: storage.PathLike, may_be_bare: bool = False) -> Stored:
    from lm.saved.imported import open_imported  # Imports jax.

    return open_imported(model, may_be_bare)


_open_imported_once = functools.lru_cache(maxsize=1)(_open_imported)


def _load(model: storage.PathLike, trust_code: bool, placement: Placement) -> Any:
    if is_stored(model):
        return open_placed(model, trust_code, placement).load()
    if is_mixture(model):
        return load_mixture(model, lambda component: _load(component, trust_code, placement))
    path = storage.as_path(model)
    if holds_vectors(path):
        return WordVectors(*read_vectors(path), name=str(model))
    ngram, tokenizer, reading = open_arpa(path)
    return TextModel(ngram, tokenizer, ngram.parameters, name=str(model), **reading)


def _open_run(directory: RunDirectory, trust_code: bool) -> Stored:
    record = directory.read(trust_code)
    fitted = directory.fitted if directory.fitted.exists() else None
    read_params = None if fitted else functools.partial(_read_params, directory, record)
    contents = record["config"], directory.tokenizer(), _facts(directory, record), read_params
    if not fitted:
        require_sizes(directory.name, record["config"]["model"], _shapes(directory))
    return Stored(directory.name, *contents, fitted)


def _facts(directory: RunDirectory, record: Mapping[str, Any]) -> dict[str, Any]:
    """With what validation chose for the checkpoint that loads."""
    facts, files = dict(record["facts"]), CheckpointFiles(directory.path)
    if "tuned" in facts and (step := directory.checkpoint or files.best()):
        with contextlib.suppress(Damaged):  # Reading its weights will say so.
            facts["tuned"] = facts["tuned"] | files.manifest(step).get("tuned", {})
    return facts


def _shapes(directory: RunDirectory) -> dict[str, list[int]]:
    files = CheckpointFiles(directory.path)
    for step in [] if directory.weights.exists() else files.steps()[::-1]:
        with contextlib.suppress(Damaged):
            return {name: row[0] for name, row in files.manifest(step)["arrays"].items()}
    return shapes_in(directory.weights)


def _read_params(directory: RunDirectory, record: Mapping[str, Any]) -> Tree:
    if "weights" in record:
        return read_arrays(directory.weights, record["weights"])
    return as_used(trained_params(directory, record), record["config"])


def as_used(params: Tree, config: Mapping[str, Any]) -> Tree:
    """The model's own parameters, from the trainer's: with any adapters merged in."""
    from lm.tasks.frozen import merged
    from lm.tasks.lora import ADAPTERS, attached

    if ADAPTERS in params:
        return merged(attached(params, config["lora"]["alpha"] / config["lora"]["rank"]))
    return merged(params) if config.get("freeze") else params


def is_mixture(model: storage.PathLike) -> bool:
    return (storage.as_path(model) / MIXTURE_FILE).exists()


def load_mixture(directory: storage.PathLike, load: Callable[[epath.Path], TextModel]) -> TextModel:
    """Reads what `mix` wrote. `load` reads one component."""
    path = storage.as_path(directory) / MIXTURE_FILE
    saved = storage.read_versioned(path, FORMAT)
    try:
        names = [component["name"] for component in saved["components"]]
        weights = [float(component["weight"]) for component in saved["components"]]
        split, text_field = saved["split"], saved["text_field"]
        require(
            split in ("file", "lines") and isinstance(text_field, str), "no such split or field"
        )
        require(min(weights) >= 0 and abs(sum(weights) - 1) < 1e-6, "the weights do not sum to 1")
        for name in names:
            require(name.strip(".") and "/" not in name, f"{name!r} is not a file's name")
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise UserError(f"{path} is damaged ({error}). Run `lm mix` again.") from error
    places = [path.parent / COMPONENTS / name for name in names]
    for place in places:
        require(place.exists(), f"{place} is missing. Copy a mixture's directory whole.")
    models = [load(place) for place in places]
    parameters = sum(model.parameters for model in models) + len(models) - 1
    mixture, name = mixture_of(models, weights), os.fspath(directory)
    loaded = TextModel(mixture, models[0].tokenizer, parameters, split, text_field, name)
    return dataclasses.replace(loaded, markers=common_markers(models))
