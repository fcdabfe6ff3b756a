"""The keys that all configs share, and finding a config by its name or file."""

import contextlib
import importlib
import inspect
import itertools
import os
import pkgutil
import traceback
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from ml_collections import ConfigDict

from lm import storage
from lm.config import build, section, spec
from lm.config.names import import_file, resolve
from lm.config.overrides import override
from lm.config.sections import given_keys, mark_builtin, mark_defaults
from lm.config.specs import called, completed, defaults, flatten, from_plain, plain
from lm.errors import UserError, require, require_choice
from lm.experiment.again import config_of_run, mark_original
from lm.kinds.language_model import LanguageModelling
from lm.problem import Setup
from lm.saved.directory import RunDirectory
from lm.saved.loading import open_origin
from lm.saved.stored import DATA_DEFAULTS, Stored
from lm.text import fit_tokenizer

_PACKAGE = Path(__file__).parent.parent
_NOT_BY_NAME = {
    "model": "Choose a family, as in --config=text:lstm or text:ngram, or set model.mixer.",
    "optimizer": "Set optimizer.name.",
    "problem": "Choose another --config.",
    "task": "Set it in a config file.",
}


def base_config() -> ConfigDict:
    """Every shared key, with a small Transformer. `docs/configs.md` explains them."""
    from lm import layers, models, tasks, training  # Imports jax, which a counted model can skip.

    schedule = defaults(training.Options)
    del schedule["seed"], schedule["loss_scaling"]
    config = section(
        seed=0,
        problem=spec(LanguageModelling),
        init="",
        branch="",
        benchmarks="",
        if_pretrained=(),
        freeze="",
        lora=section(rank=0, alpha=32.0, targets="stack"),
        distil=section(teacher="", trust_code=False, **defaults(tasks.Distil)),
        data=section(**DATA_DEFAULTS),
        tokenizer=section(**defaults(fit_tokenizer), source="", sampling=0.0, samples=8),
        model=spec(models.Decoder, mixer=spec(layers.Attention), mlp=spec(layers.MLP)),
        head=None,
        task=section(call=spec(tasks.NextToken).call),
        optimizer=spec(training.make_optimizer),
        train=section(**schedule, batch_size=16, epochs=1.0, max_flops=0.0),
        mesh=section(**defaults(training.MeshShape)),
        recovery=section(**defaults(training.RecoveryPolicy)),
        wandb=section(project="", entity="", group="", name=""),
    )
    return mark_defaults(config)


def load_config(
    name: storage.PathLike,
    overrides: Mapping[str, Any] | None = None,
    workdir: storage.PathLike | None = None,
    trust_code: bool = False,
) -> ConfigDict:
    """A built-in config or a `.py` file, as `NAME[:VARIANT]`, or a run, with `overrides` by key.

    If `init` names a model, its settings and tokenizer are the ones that overrides change. A run
    that has begun in `workdir` no longer needs that model. Its own code, a teacher's, or that of a
    run which is given as the config, needs `trust_code`.
    """
    name, overrides = os.fspath(name), overrides or {}
    if is_run := names_a_run(name):
        config = config_of_run(name, base_config(), overrides, trust_code)
    else:
        source, variant = split_name(name)
        config = _from_file(source, variant).lock()
        if not source.endswith(".py"):
            mark_builtin(config, name)
    if init := overrides.get("init", "" if is_run else config.init):  # A run has inherited already.
        given = set(given_keys(config))
        given.update(key for key, *_ in config.if_pretrained if "if_pretrained" in given)
        begun = workdir and RunDirectory(workdir).saved_tokenizer()
        _inherit(config, open_origin(workdir if workdir and begun else init, trust_code))
        mark_defaults(config, given)
    # A part is replaced before its own keys are set.
    for key in sorted(overrides, key=lambda key: key.count(".")):
        if key in _NOT_BY_NAME and isinstance(overrides[key], str):
            raise UserError(f"A flag cannot replace {key} as a whole. {_NOT_BY_NAME[key]}")
        override(config, key, overrides[key])
    if is_run:
        mark_original(config, name, overrides)
    if trust_code and config.distil.teacher:
        config.distil.trust_code = True
    return config


def if_pretrained(config: ConfigDict, settings: Mapping[str, Any]) -> None:
    """Other defaults, by dotted key, for when `init` names an imported model or its descendant.

    Call it last. A key that has been changed since then keeps its value.
    """
    usual = flatten(config)
    config.if_pretrained = tuple((key, usual[key], value) for key, value in settings.items())


def _inherit(config: ConfigDict, origin: Stored) -> None:
    saved = origin.config
    require(
        origin.fitted is None and isinstance(resolve(saved["model"]["call"]), type),
        f"{origin.name} is not a neural network, so no run can start from it. Leave out init.",
    )
    for call in called(saved["model"]):
        resolve(call)  # So that the new run finds the files to copy.
    config.model = from_plain(completed(saved["model"], {}))
    if "tokenizer" in saved:
        # These say how a run is trained, and not what its tokenizer is.
        own = {key: config.tokenizer[key] for key in ("source", "sampling", "samples")}
        theirs = completed(saved["tokenizer"], plain(base_config().tokenizer))
        config.tokenizer = from_plain(theirs | own)
    if "context" in saved["model"]:  # Only an imported model has its own.
        now = flatten(config)
        for key, usual, value in config.if_pretrained:
            if key in now and now[key] == usual:
                override(config, key, value)
    else:
        config.data.context = saved["data"]["context"]
    for key, value in build(config.problem).inherit(Setup.of(config), origin).items():
        override(config, key, value)


def split_name(name: str) -> tuple[str, str]:
    if ".py:" in name or name.endswith(".py"):
        file, _, variant = name.rpartition(".py")
        return f"{file}.py", variant.removeprefix(":")
    source, _, variant = name.partition(":")
    return source, variant


def names_a_run(name: str) -> bool:
    """Whether `--config=NAME` is a directory. A built-in config goes before one of its name."""
    source = split_name(name)[0]
    is_code = source.endswith(".py") or source in builtin_configs()
    return not is_code and ("/" in name or (bool(name) and storage.as_path(name).is_dir()))


def builtin_configs() -> list[str]:
    package = importlib.import_module("lm.configs")
    return sorted(module.name for module in pkgutil.iter_modules(package.__path__))


def config_module(name: str) -> ModuleType:
    """The file behind `NAME[:VARIANT]`."""
    source = split_name(name)[0]
    if source.endswith(".py"):
        with _explained(source):
            return import_file(source)
    require_choice("config", source, builtin_configs())
    return importlib.import_module(f"lm.configs.{source}")


def _from_file(source: str, variant: str) -> ConfigDict:
    module = config_module(source)
    with _explained(source):
        require(hasattr(module, "get_config"), f"{source} must define get_config().")
        takes_variant = inspect.signature(module.get_config).parameters
        require(takes_variant or not variant, f"{source} has no variants. Leave out :{variant}.")
        config = module.get_config(variant) if variant else module.get_config()
    require(
        isinstance(config, ConfigDict) and set(config) >= set(base_config()),
        f"get_config() in {source} must return a config that began as lm.load_config(NAME) or "
        "lm.experiment.base_config().",
    )
    return config


@contextlib.contextmanager
def _explained(source: str) -> Iterator[None]:
    """Turns a fault in a user's config file into a message with its line."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        frames, file = traceback.extract_tb(error.__traceback__), str(storage.as_path(source))
        lines = [f.lineno for f in frames if f.filename == file]
        below = itertools.takewhile(lambda f: f.filename != file, reversed(frames))
        # What lm.config raises is about a key or a value. Any other part of lm is itself at fault.
        folders = (Path(f.filename).parent for f in below)
        is_ours = any(p.is_relative_to(_PACKAGE) and p != _PACKAGE / "config" for p in folders)
        if not source.endswith(".py") or (lines and is_ours):
            raise
        line = lines[-1] if lines else getattr(error, "lineno", None)
        cause = " ".join(f"{type(error).__name__}: {error}".split())
        raise UserError(f"{source}, line {line}: {cause}. Mend the config file.") from error
