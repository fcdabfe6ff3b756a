"""A run directory: what it holds, and whether a config may go on in it."""

import datetime
import hashlib
import importlib.metadata
import json
import logging
import os
import platform
import re
import sys
from collections.abc import Collection, Mapping
from typing import Any

from etils import epath

import lm
from lm import storage
from lm.config.names import source_files
from lm.config.specs import called, completed, flatten
from lm.config.trust import stored_config
from lm.errors import UserError, require
from lm.text import Tokenizer, load_tokenizer

FORMAT = 1
LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "sentencepiece", "numpy")
DATA_PATHS = tuple(
    f"data.{key}" for key in ("train", "valid", "train_targets", "valid_targets", "unlabelled")
)

# These change how a run is carried out or watched, and not what it computes. The data's content is
# compared in place of its paths, and `train.steps` may rise.
_FREE_KEYS = (
    *DATA_PATHS,
    "if_pretrained",
    "mesh",
    "recovery",
    "model.remat",
    "model.mixer.kernel",
    "train.deterministic",
    *(
        f"train.{key}"
        for key in ("steps", "epochs", "max_flops", "microbatches", "keep", "average")
    ),
    *(f"train.{key}_every" for key in ("log", "eval", "checkpoint")),
)

_PARTS = {
    "train": "training data (data.train)",
    "valid": "validation data (data.valid)",
    "unlabelled": "unlabelled text (data.unlabelled)",
    "teacher": "teacher (distil.teacher)",
}

_log = logging.getLogger(__name__)


class RunDirectory:
    def __init__(self, path: storage.PathLike):
        self.name, self.path = str(path), storage.as_path(path)
        self.code = self.path / "code"
        self.fitted = self.path / "checkpoints" / "fitted"
        self.weights = self.path / "weights.safetensors"
        self._record, self._tokenizer = self.path / "config.json", self.path / "tokenizer"
        self._provenance = self.path / "provenance.jsonl"

    @property
    def has_begun(self) -> bool:
        return self._record.exists()

    @property
    def is_foreign(self) -> bool:
        """Whether `config.json` is another program's, and not a run's, whole or damaged."""
        ours = self._provenance.exists() or not self.has_begun
        return not ours and b'"first_steps"' not in self._record.read_bytes()

    def read(self, trust_code: bool = False) -> dict[str, Any]:
        """`config`, `facts`, the hashes of the `data` and `tokenizer`, and the first length."""
        require(self.path.exists(), f"{self.path} does not exist. Give a run's directory.")
        require(self.has_begun, f"{self.path} is not a run: it has no config.json. Check the path.")
        record = storage.read_versioned(self._record, FORMAT)
        require(
            all(key in record for key in ("config", "facts", "data", "tokenizer", "first_steps")),
            f"{self._record} is not that of a run. Choose another directory.",
        )
        return record | {
            "config": stored_config(record["config"], self.name, self.code, trust_code)
        }

    @property
    def is_trainers(self) -> bool:
        """Whether `lm.training.train` alone wrote here: checkpoints and metrics, but no config."""
        return not self.has_begun and (self.path / "metrics.jsonl").exists()

    def commits(self) -> dict[str, str]:
        """That of each model on the Hub that the run has used."""
        is_run = self.has_begun and not self.is_foreign
        return dict(self.read().get("commits", {})) if is_run else {}

    def read_weights(self) -> Any:
        """Those of a directory that `lm.save` wrote."""
        import safetensors.numpy
        from flax import traverse_util

        content = self.weights.read_bytes() if self.weights.exists() else b""
        require(
            hashlib.sha256(content).hexdigest() == self.read()["weights"],
            f"{self.weights} is missing or damaged. Restore it from a copy.",
        )
        return traverse_util.unflatten_dict(safetensors.numpy.load(content), sep="/")

    def builtin(self) -> str | None:
        """The built-in config that the run began as, "" for none, or None if it does not say."""
        if "builtin" in (record := self.read()):
            return str(record["builtin"])
        first_start = next(iter(storage.read_rows(self._provenance)), {})
        named = re.search(r"--config[= ]([\w:]+)(?!\S)", " ".join(first_start.get("command", ())))
        return named and named[1]

    def tokenizer(self) -> Tokenizer | None:
        if self.read()["tokenizer"] is None:
            return None
        tokenizer = load_tokenizer(self._tokenizer)
        require(
            tokenizer.digest == self.read()["tokenizer"],
            f"The tokenizer in {self.path} is damaged or another run's. Restore it from a copy.",
        )
        return tokenizer

    def saved_tokenizer(self) -> Tokenizer | None:
        """None until the run has one, which it gets just after its config."""
        saved = self.has_begun and (self._tokenizer / "tokenizer.json").exists()
        return self.tokenizer() if saved else None

    def check(self, config: dict[str, Any], data: dict[str, str], base: dict[str, Any]) -> None:
        """Refuses anything but an empty directory or this same run. Writes nothing.

        A key that is newer than the run counts as its default, which may be in `base`.
        """
        self._check_writable()
        if not self.has_begun or b'"format"' not in self._record.read_bytes():
            others = stray_files(self.path)
            require(
                not others,
                f"{self.path} holds unrelated files ({', '.join(others[:3])}) and no run. Choose a "
                "new or empty --workdir.",
            )
            return
        saved = self.read()
        require(
            "weights" not in saved,
            f"{self.path} holds a saved model, not a run. Choose another --workdir. To train it "
            "further, give it as --config.init.",
        )
        changes = differences(completed(saved["config"], base), completed(config, base), _FREE_KEYS)
        old_steps, new_steps = saved["first_steps"], config["train"]["steps"]
        if 0 < new_steps < old_steps:
            changes.append(f"train.steps: {old_steps} there, {new_steps} here (it may only rise)")
        require(
            not changes,
            f"{self.path} holds a different run. Choose another --workdir, or give these keys the "
            "values that they have there:\n  " + "\n  ".join(changes),
        )
        for part, digest in data.items():
            require(
                digest == saved["data"].get(part),
                f"The {_PARTS.get(part, part)} has "
                f"changed since the run in {self.path} began. Restore it, or choose another "
                "--workdir. To go on from these weights with new data, set --config.init.",
            )

    def write(
        self,
        config: dict[str, Any],
        facts: Mapping[str, Any],
        data: dict[str, str],
        tokenizer: Tokenizer | None,
        devices: list[str],
        **more: Any,
    ) -> None:
        """`more` may be the `builtin` config, the Hub's `commits`, or the hash of `weights`."""
        digest = tokenizer and tokenizer.digest
        record = {"format": FORMAT, "config": config, "data": data, "tokenizer": digest, **more}
        require(
            not self.has_begun or self.read()["tokenizer"] == digest,
            f"The tokenizer of {self.path} is missing. Restore it from a copy.",
        )
        first_steps = self.read()["first_steps"] if self.has_begun else config["train"]["steps"]
        storage.write_json(
            self._record, record | {"first_steps": first_steps, "facts": dict(facts)}
        )
        if tokenizer and self.saved_tokenizer() is None:
            tokenizer.save(self._tokenizer)
        start = {
            "time": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
            "command": sys.argv,
            "versions": versions(),
            "devices": devices,
            "data": data,
        }
        earlier = self._provenance.read_bytes() if self._provenance.exists() else b""
        storage.write_bytes(self._provenance, earlier + json.dumps(start).encode() + b"\n")

    def copy_code(self, config: dict[str, Any], replace: bool) -> None:
        """Keeps the user's files that `config` names, so that the run loads anywhere."""
        for source in {file for name in called(config) for file in source_files(name)}:
            copy, content = self.code / source.name, source.read_bytes()
            old = copy.read_bytes() if copy.exists() else None
            if old not in (None, content):
                _log.warning("%s has changed since this run last used it.", source)
            if old is None or (replace and old != content):
                if old is not None:
                    version = hashlib.sha256(old).hexdigest()[:8]
                    copy.with_name(f"{copy.name}.{version}").write_bytes(old)
                storage.write_bytes(copy, content)

    def has_code_of(self, name: str) -> bool:
        """Whether the run's copies of the user's files behind `name` equal those files."""
        copies = {file: self.code / file.name for file in source_files(name)}
        return all(c.read_bytes() == file.read_bytes() for file, c in copies.items() if c.exists())

    def _check_writable(self) -> None:
        if storage.is_remote(self.path):
            return
        nearest = next(p for p in (self.path, *self.path.parents) if os.path.exists(p))
        require(nearest.is_dir(), f"{nearest} is a file. Choose a directory as --workdir.")
        if not os.access(nearest, os.W_OK | os.X_OK):
            raise UserError(f"{nearest} is read-only. Choose a --workdir that you can write to.")


def stray_files(folder: epath.Path) -> list[str]:
    """The names in `folder`, less those that a start which was cut short may have left."""
    ours = (".lock", ".DS_Store", storage.PARTIAL_SUFFIX)
    present = storage.children(folder) if folder.exists() else []
    return sorted(child.name for child in present if not child.name.endswith(ours))


def differences(there: dict[str, Any], here: dict[str, Any], free: Collection[str]) -> list[str]:
    """A line for each key that differs, unless it or its section is `free`."""
    old, new = flatten(there), flatten(here)
    return [
        f"{key}: {old.get(key, 'unset')!r} there, {new.get(key, 'unset')!r} here"
        for key in sorted(old.keys() | new.keys())
        if old.get(key) != new.get(key) and key not in free and key.partition(".")[0] not in free
    ]


def versions() -> dict[str, str]:
    libraries = {name: importlib.metadata.version(name) for name in LIBRARIES}
    return {"lm": lm.__version__, "python": platform.python_version(), **libraries}
