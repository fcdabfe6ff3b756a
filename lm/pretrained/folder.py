"""A model's files, on a disk or in a bucket. They are a stranger's, and may name others."""

import json
import tempfile
from pathlib import Path, PureWindowsPath
from typing import Any

from lm import storage
from lm.errors import UserError, require

CONFIG_FILE, GENERATION_FILE = "config.json", "generation_config.json"
ADAPTER_FILE = "adapter_config.json"


class Folder:
    """A local folder."""

    commit = ""  # Only the Hub has them.

    def __init__(self, name: str):
        self.name = name

    def __str__(self) -> str:
        return self.name

    def has(self, file: str) -> bool:
        return (storage.as_path(self.name) / self.inside(file)).exists()

    def surely_has(self, file: str) -> bool:
        """`has`, but False if nobody can say. Only for a file that would change no result."""
        return self.has(file)

    def path(self, file: str) -> Path:
        """Where to read a file that the folder `has`."""
        root = Path(storage.as_path(self.name))
        path = root / self.inside(file)
        target = path.resolve()
        # Text from a private file would go on into runs and exports. The links that are meant
        # lead to another model's file, or to the blobs of the Hub's cache.
        meant = target.name == path.name or "blobs" in target.parts or path.suffix == ".safetensors"
        require(
            meant or target.is_relative_to(root.resolve()),
            f"{file} of {self} is a link to {target}, which is outside the folder. If that is "
            "meant, put a copy of the file in its place.",
        )
        if not target.is_file():
            raise self.damaged(file, "it is not a regular file")
        return path

    def inside(self, file: str) -> str:
        """`file`, unless that name could lead out of the folder on any system."""
        name = PureWindowsPath(file)  # It splits at either slash, and knows drives.
        require(
            name.parts and not name.anchor and ".." not in name.parts and file.isprintable(),
            f"{self} names the file {file!r}, which is not inside it. Do not use this model.",
        )
        return file

    def text(self, file: str) -> str:
        path = self.path(file)
        try:
            return path.read_text("utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise self.damaged(file, error) from error

    def json(self, file: str, kind: type = dict) -> Any:
        """What the file holds, which must be a `kind`. If it is absent, an empty one."""
        if not self.has(file):
            return kind()
        text = self.text(file)
        try:
            value = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise self.damaged(file, error) from error
        if not isinstance(value, kind):
            raise self.damaged(file, f"it holds a {type(value).__name__}, not a {kind.__name__}")
        return value

    def damaged(self, file: str, cause: object) -> UserError:
        return UserError(f"{file} of {self} cannot be read ({cause}). Get a fresh copy of it.")

    def lacks(self, file: str) -> UserError:
        return UserError(
            f"{self} has no {file}, so it is not a model in Hugging Face's layout. Give a whole "
            "model, or a peft adapter, and not a GGUF file."
        )


class BucketFolder(Folder):
    def __init__(self, name: str):
        super().__init__(name)
        self._copies = tempfile.TemporaryDirectory(prefix="lm-model-")

    def path(self, file: str) -> Path:
        copy = Path(self._copies.name, self.inside(file))
        if not copy.exists():
            copy.parent.mkdir(parents=True, exist_ok=True)
            (storage.as_path(self.name) / file).copy(copy)
        return copy
