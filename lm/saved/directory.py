"""A run directory: what it holds, and whether a config may go on in it."""

import datetime
import functools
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
from lm.config.names import code_of, edited_since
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
    "data.encoding",
    "data.former_reading",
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

_ORIGINS = ("init", "vectors", "distil.teacher")  # The keys that name another model.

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

    @property
    def has_weights(self) -> bool:
        folder = self.fitted.parent
        names = [child.name for child in storage.children(folder)] if folder.exists() else []
        whole = (n for n in names if n.isdecimal() and f"{n}.pending" not in names)
        return self.fitted.name in names or any(whole)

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
        if not self.has_weights:
            code_of(called(config))  # Refuses code that cannot be stored.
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
        self.require_same_sources(config)

    def require_same_sources(self, config: Any) -> None:
        """Refuses a config whose own code, or a model that it names, is not what the run had."""
        edited = self.has_weights and self.code.exists() and edited_since(called(config), self.code)
        require(
            not edited,
            f"The code in {', '.join(edited or ())} has changed since it trained {self.path}. "
            f"Choose another --workdir, or restore it from {self.code}. With --trust_code, the run "
            "still loads with its own.",
        )
        then = self.read().get("origins", {})
        for key, digest in (_origins(config) if then else {}).items():
            require(
                then.get(key, digest) == digest,
                f"{flatten(config)[key]} ({key}) is not the model that {self.path} began with. "
                "Choose another --workdir. To go on with this run, restore that model"
                + (", or move the new one away." if key == "init" else "."),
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
        first = {"first_steps": config["train"]["steps"]}
        first = self.read() if self.has_begun else first | {"origins": _origins(config)}
        require(
            first.get("tokenizer", digest) == digest,
            f"The tokenizer of {self.path} is missing. Restore it from a copy.",
        )
        record |= {key: first[key] for key in ("first_steps", "origins") if key in first}
        storage.write_json(self._record, record | {"facts": dict(facts)})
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

    def copy_code(self, config: dict[str, Any], replace: bool = True) -> None:
        """Keeps the user's code that `config` needs, so that the run loads anywhere."""
        if not self.has_weights:
            write_code(config, self.code)

    def _check_writable(self) -> None:
        if storage.is_remote(self.path):
            return
        nearest = next(p for p in (self.path, *self.path.parents) if os.path.exists(p))
        require(nearest.is_dir(), f"{nearest} is a file. Choose a directory as --workdir.")
        if not os.access(nearest, os.W_OK | os.X_OK):
            raise UserError(f"{nearest} is read-only. Choose a --workdir that you can write to.")


def write_code(config: Any, folder: epath.Path) -> None:
    if files := code_of(called(config)):
        _log.info("The model keeps a copy of your code, in code/: %s.", ", ".join(sorted(files)))
    for name, content in files.items():
        storage.write_bytes(folder / name, content)


def _origins(config: Any) -> dict[str, str]:
    """A hash of each model that `config` names and that is there. The Hub's have commits."""
    leaves = flatten(config)
    paths = {key: storage.as_path(leaves[key]) for key in _ORIGINS if leaves.get(key)}
    return {key: _model_hash(path) for key, path in paths.items() if path.exists()}


def _model_hash(path: epath.Path) -> str:
    """A run's manifests have the checksums of its weights. Other models must be read."""
    run = RunDirectory(path)
    if not path.is_dir():
        files = [path] * (storage.is_remote(path) or os.path.isfile(path))  # Not a pipe.
    elif run.fitted.exists():
        files = list(storage.files_under(run.fitted))
    elif run.has_weights and not run.weights.exists():
        from lm.training import Checkpoints  # Imports jax.

        saved, count = Checkpoints(path), run.read()["config"]["train"].get("average", 1)
        steps, manifests = (
            saved.steps()[-count:] if count > 1 else saved.ranked()[:1],
            saved.manifests(),
        )
        arrays = (manifests.get(step, {}).get("arrays", {}).items() for step in steps)
        sums = [sorted(row for row in rows if row[0].startswith("params/")) for rows in arrays]
        return hashlib.sha256(json.dumps(sums).encode()).hexdigest()
    else:
        files = [c for c in storage.children(path) if c.suffix == ".safetensors"]
        files += [c for name in ("config.json", "tokenizer.json") if (c := path / name).exists()]
    stamp = {f: f.stat().mtime if storage.is_remote(f) else os.stat(f).st_ctime_ns for f in files}
    return hashlib.sha256(b"".join(_file_hash(f, stamp[f]) for f in sorted(files))).hexdigest()


@functools.cache
def _file_hash(file: epath.Path, changed_at: int) -> bytes:
    digest = hashlib.sha256()
    with file.open("rb") as reader:
        while block := reader.read(1 << 24):
            digest.update(block)
    return digest.digest()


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
