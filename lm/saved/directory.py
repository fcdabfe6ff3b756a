"""A run directory: what it holds, and whether a config may go on in it. It needs no jax."""

import functools
import hashlib
import json
import logging
import os
import re
from collections.abc import Collection, Mapping
from typing import Any

from etils import epath

from lm import storage
from lm.config.names import code_of, edited_since
from lm.config.rewards import terms_in
from lm.config.specs import called, completed, flatten
from lm.config.trust import TRUST, stored_config
from lm.errors import UserError, require
from lm.saved import provenance
from lm.text import Tokenizer, load_tokenizer
from lm.training.manifest import CheckpointFiles, Damaged

FORMAT = 1
DATA_PATHS = tuple(
    f"data.{key}"
    for key in ("train", "mix", "valid", "train_targets", "valid_targets", "unlabelled")
)

# These change how a run is carried out or watched, and not what it computes. The data's content is
# compared in place of its paths, and `train.steps` may rise.
_FREE_KEYS = (
    *DATA_PATHS,
    "data.encoding",
    "data.former_reading",
    "benchmarks",
    "if_pretrained",
    "mesh",
    "wandb",
    "recovery",
    "model.remat",
    "model.mixer.kernel",
    "train.deterministic",
    "train.stop_at",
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
_MIXED = {"train": "training data (data.mix and its weights)"}

# The keys that name another model.
ORIGINS = ("init", "vectors", "distil.teacher", "tokenizer.source")
_AT_STEP = re.compile(r"(.+?)/*@(\d+(?:\.[\w.-]+)?)")
_DESCRIBING = ("config.json", "adapter_config.json", "tokenizer.json")  # An imported model.

_log = logging.getLogger(__name__)


class RunDirectory:
    def __init__(self, path: storage.PathLike):
        self.checkpoint = ""  # The one that a model's name asks for, in place of the best.
        self.name, self.path = str(path), storage.as_path(path)
        self.code = self.path / "code"
        self.fitted = self.path / "checkpoints" / "fitted"
        self.weights = self.path / "weights.safetensors"
        self._record, self._tokenizer = self.path / "config.json", self.path / "tokenizer"

    @classmethod
    def of_model(cls, model: storage.PathLike) -> "RunDirectory":
        """That of `RUN` or of `RUN@STEP`. A path that exists is taken as it is, @ and all."""
        found = _AT_STEP.fullmatch(os.fspath(model))
        if not found or str(model).startswith(storage.HUB) or storage.as_path(model).exists():
            return cls(model)
        run = cls(found[1])
        run.name, run.checkpoint = str(model), found[2]
        return run

    @property
    def has_begun(self) -> bool:
        return self._record.exists()

    @property
    def is_foreign(self) -> bool:
        """Whether `config.json` is another program's, and not a run's, whole or damaged."""
        ours = (self.path / provenance.FILE).exists() or not self.has_begun
        return not ours and b'"first_steps"' not in self._record.read_bytes()

    @property
    def is_run(self) -> bool:
        """Whether a run has begun here, or a model was saved here, by lm and no other program."""
        return self.has_begun and not self.is_foreign

    def read(self, trust_code: bool = False) -> dict[str, Any]:
        """`config`, `facts`, the hashes of the `data` and `tokenizer`, and the first length."""
        record = self.read_plain()
        return record | {
            "config": stored_config(record["config"], self.name, self.code, trust_code)
        }

    def read_plain(self) -> dict[str, Any]:
        """As it is written, to be copied. Nothing marks its config's names as a stranger's."""
        require(self.path.exists(), f"{self.path} does not exist. Give a run's directory.")
        require(self.has_begun, f"{self.path} is not a run: it has no config.json. Check the path.")
        record = storage.read_versioned(self._record, FORMAT)
        require(
            all(key in record for key in ("config", "facts", "data", "tokenizer", "first_steps")),
            f"{self._record} is not that of a run. Choose another directory.",
        )
        return record

    @property
    def is_trainers(self) -> bool:
        """Whether `lm.training.train` alone wrote here: checkpoints and metrics, but no config."""
        return not self.has_begun and (self.path / "metrics.jsonl").exists()

    @property
    def has_weights(self) -> bool:
        return self.fitted.exists() or bool(CheckpointFiles(self.path).steps())

    def commits(self) -> dict[str, str]:
        """That of each model on the Hub that the run has used, or that its sweep uses."""
        if self.is_run:
            return dict(self.read().get("commits", {}))
        runs = self.path.parent.parent  # A launcher may start a sweep's run at any time.
        if runs.name == "runs" and (sweep := runs.parent / "sweep.json").exists():
            return dict(json.loads(sweep.read_bytes()).get("commits", {}))
        return {}

    def builtin(self) -> str | None:
        """The built-in config that the run began as, "" for none, or None if it does not say."""
        if "builtin" in (record := self.read()):
            return str(record["builtin"])
        first_start = next(iter(provenance.starts(self.path)), {})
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
            code_of(called(config) + _rewards(config))  # Refuses code that cannot be stored.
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
        free = (*_FREE_KEYS, *["init"] * self._is_own_init(config))
        changes = differences(completed(saved["config"], base), completed(config, base), free)
        old_steps, new_steps = saved["first_steps"], config["train"]["steps"]
        if 0 < new_steps < old_steps:
            changes.append(f"train.steps: {old_steps} there, {new_steps} here (it may only rise)")
        cause = f"{self.path} holds a different run. Choose another --workdir, or give"
        if "branch" in saved and not provenance.starts(self.path):
            cause = f"A branch keeps the settings of {saved['config']['branch']}. Give"
        require(
            not changes,
            f"{cause} these keys the values that they have there:\n  " + "\n  ".join(changes),
        )
        parts = _PARTS | (_MIXED if config["data"].get("mix") else {})
        for part, digest in data.items():
            require(
                digest == saved["data"].get(part),
                f"The {parts.get(part, part)} has "
                f"changed since the run in {self.path} began. Restore it, or choose another "
                "--workdir. To go on from these weights with new data, set --config.init.",
            )
        self.require_same_sources(config)

    def require_same_sources(self, config: Any, is_in_sweep: bool = False) -> None:
        """Refuses a config whose own code, or a model that it names, is not what the run had."""
        names = called(config) + ([] if self._has_failed else _rewards(config))
        edited = self.has_weights and self.code.exists() and edited_since(names, self.code)
        require(
            not edited,
            f"The code in {', '.join(edited or ())} has changed since it trained {self.path}. "
            f"Choose another --workdir. To go on with this run, undo the edit. {self.code} has "
            "what the model needs of the old code, and a flag may name that copy. With "
            "--trust_code, the run still loads with it.",
        )
        then, models = self.read().get("origins", {}), _origin_names(config)
        for key, digest in (origin_hashes(config) if then else {}).items():
            remedy = (
                "To go on with this run, restore that model. A new run can have this one as init."
            )
            if key == "init" and self.has_weights and not is_in_sweep:
                remedy = f"To go on with this run, which needs it no more, set init={self.name}."
            require(
                then.get(key, digest) == digest or (key == "init" and self._is_own_init(config)),
                f"{models[key]} ({key}) is not the model that {self.path} began with. Choose "
                f"another --workdir. {remedy}",
            )

    def _is_own_init(self, config: Any) -> bool:
        """Whether `init` names the run itself, which then goes on whatever became of the first."""
        return (
            bool(config["init"])
            and self.has_weights
            and self.path == storage.as_path(config["init"])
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
        """`more` is kept too, such as the Hub's `commits` or the hash of `weights`."""
        digest = tokenizer and tokenizer.digest
        record = {"format": FORMAT, "config": config, "data": data, "tokenizer": digest, **more}
        if self.has_begun:
            first = self.read()
            record["config"] = config | {"init": first["config"].get("init", "")}
        else:  # One with no data is only a model, and never resumes.
            first = {
                "first_steps": config["train"]["steps"],
                "origins": data and origin_hashes(config),
            }
        require(
            first.get("tokenizer", digest) == digest,
            f"The tokenizer of {self.path} is missing. Restore it from a copy.",
        )
        kept = ("first_steps", "origins", "branch", "settled")
        record |= {key: first[key] for key in kept if key in first}
        storage.write_json(self._record, record | {"facts": dict(facts)})
        if tokenizer and self.saved_tokenizer() is None:
            tokenizer.save(self._tokenizer)
        provenance.note_start(self.path, devices, data)

    def copy_code(self, config: dict[str, Any]) -> None:
        """Keeps the user's code that `config` needs, so that the run loads anywhere."""
        if not self.has_weights:
            write_code(config, self.code, _rewards(config))
        elif self._has_failed and (mended := edited_since(_rewards(config), self.code)):
            earlier = self.path / f"code.until-{CheckpointFiles(self.path).steps()[-1]}"
            for name in mended:
                if (self.code / name).exists() and not (earlier / name).exists():
                    storage.write_bytes(earlier / name, (self.code / name).read_bytes())
            _log.info("The reward has been mended. What it was is kept in %s.", earlier)
            write_code(config, self.code, _rewards(config))

    @property
    def _has_failed(self) -> bool:
        """Whether a reward stopped it where it now stands, so that the reward may be mended."""
        events = storage.read_rows(self.path / "events.jsonl")
        failed = {event["step"] for event in events if event.get("event") == "failed"}
        return bool(failed and failed.intersection(CheckpointFiles(self.path).steps()[-1:]))

    def _check_writable(self) -> None:
        if storage.is_remote(self.path):
            return
        nearest = next(p for p in (self.path, *self.path.parents) if os.path.exists(p))
        require(nearest.is_dir(), f"{nearest} is a file. Choose a directory as --workdir.")
        if not os.access(nearest, os.W_OK | os.X_OK):
            raise UserError(f"{nearest} is read-only. Choose a --workdir that you can write to.")


def write_code(config: Any, folder: epath.Path, more: Collection[str] = ()) -> None:
    if files := code_of([*called(config), *more]):
        _log.info("The model keeps a copy of your code, in code/: %s.", ", ".join(sorted(files)))
    for name, content in files.items():
        storage.write_bytes(folder / name, content)


def _rewards(config: Any) -> list[str]:
    """The user's functions that score a run's samples. Its model has no need of them."""
    return [term.name for term in terms_in(config.get("task")) if term.is_function]


def _origin_names(config: Any) -> dict[str, str]:
    leaves, models = flatten(config), (term.model for term in terms_in(config.get("task")))
    judges = {f"model {n} of task.reward": name for n, name in enumerate(filter(None, models), 1)}
    return {key: leaves[key] for key in ORIGINS if leaves.get(key)} | judges


def origin_hashes(config: Any) -> dict[str, str]:
    """A hash of each model that `config` names and that is there. The Hub's have commits."""
    runs = {key: RunDirectory.of_model(name) for key, name in _origin_names(config).items()}
    hashes = {key: _model_hash(run) for key, run in runs.items() if run.path.exists()}
    return {key: digest for key, digest in hashes.items() if digest}


def _model_hash(run: RunDirectory) -> str:
    """A run's manifests have the checksums of its weights. Other models must be read."""
    path = run.path
    if run.checkpoint:
        try:
            saved = CheckpointFiles(path)
            return _weights_hash([saved.manifest(saved.find(run.checkpoint))])
        except (UserError, Damaged):  # Its run has pruned it since.
            return ""
    if not path.is_dir():
        files = [path] * (storage.is_remote(path) or os.path.isfile(path))  # Not a pipe.
    elif run.fitted.exists():
        files = list(storage.files_under(run.fitted))
    elif run.has_weights and not run.weights.exists():
        saved, count = CheckpointFiles(path), run.read()["config"]["train"].get("average", 1)
        steps = saved.to_average()[:count] if count > 1 else saved.ranked()[:1]
        manifests = saved.manifests()
        return _weights_hash([manifests.get(step, {}) for step in steps])
    else:
        files = [c for c in storage.children(path) if c.suffix == ".safetensors"]
        files += [c for name in _DESCRIBING if (c := path / name).exists()]
    stamp = {f: f.stat().mtime if storage.is_remote(f) else os.stat(f).st_ctime_ns for f in files}
    return hashlib.sha256(b"".join(_file_hash(f, stamp[f]) for f in sorted(files))).hexdigest()


def _weights_hash(manifests: list[dict[str, Any]]) -> str:
    arrays = (saved.get("arrays", {}).items() for saved in manifests)
    sums = [sorted(row for row in rows if row[0].startswith("params/")) for rows in arrays]
    return hashlib.sha256(json.dumps(sums).encode()).hexdigest()


@functools.cache
def _file_hash(file: epath.Path, changed_at: int) -> bytes:
    return bytes.fromhex(storage.checksum(file))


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
        if not key.endswith(TRUST)
    ]
