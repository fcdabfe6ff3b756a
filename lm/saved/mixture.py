"""A mixture at rest: `mixture.json`, and a copy of each component."""

import dataclasses
import os
from collections.abc import Callable

from etils import epath

from lm import storage
from lm.errors import UserError, require
from lm.inference import TextModel, mixture_of
from lm.inference.text_model import common_markers

FORMAT = 1
MIXTURE_FILE = "mixture.json"
COMPONENTS = "components"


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
