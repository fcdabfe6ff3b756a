"""Arrays in a file, beside a description that holds its checksum."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from etils import epath

from lm import storage
from lm.errors import require


def save_arrays(path: epath.Path, arrays: Mapping[str, Any], description: dict[str, Any]) -> None:
    """Writes `path`, a .npz file, and then the .json file of the same name."""
    with storage.atomic_writer(path) as file:
        np.savez(file, **arrays)
    storage.write_json(path.with_suffix(".json"), description | {"sha256": storage.checksum(path)})


def load_arrays(
    path: epath.Path,
    newest: int,
    kind: str = "model",
    remedy: str = "Restore it from a copy, or train again in a new directory.",
) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    described = path.with_suffix(".json")
    description = storage.read_versioned(described, newest)
    require(
        path.exists() and storage.checksum(path) == description.get("sha256"),
        f"The {kind} is damaged: {path} is missing or does not match the checksum in "
        f"{described.name}. {remedy}",
    )
    with path.open("rb") as file, np.load(file) as arrays:
        return dict(arrays), description
