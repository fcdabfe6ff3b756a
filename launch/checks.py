"""Refuses bad options, and a run that would fail on its devices, before it waits for them.

Reading a config imports jax, but starts no device.
"""

import dataclasses
import functools
import logging
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

import lm
from lm import storage
from lm.errors import UserError, require
from lm.launch.train import flag_value, is_set, workdir
from lm.ui.flags import config_overrides

if TYPE_CHECKING:
    from ml_collections import ConfigDict


_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Devices:
    """What all processes of a run will have between them."""

    count: int  # 0 for a lone process on a CPU, which makes as many as its mesh asks for.
    kind: str  # GPU, TPU or CPU.


def cpu_devices(processes: int, environment: Mapping[str, str], alone: bool = False) -> Devices:
    """Each process has one, unless its environment asks jax for virtual ones."""
    flag = r"xla_force_host_platform_device_count=(\d+)"
    asked = re.findall(flag, environment.get("XLA_FLAGS", ""))
    asked += re.findall(r"^[1-9]\d*$", environment.get("JAX_NUM_CPU_DEVICES", ""))
    return Devices(processes * int(asked[-1]) if asked else 0 if alone else processes, "CPU")


def check_run(train_flags: Sequence[str], devices: Devices, own_files: bool = False) -> None:
    """Loads the config as `lm train` will, and checks it against `devices`.

    With `own_files`, the run will see files that this machine does not, such as a container's.
    """
    from lm.experiment.configs import split_name

    name = flag_value(train_flags, "config") or "demo"
    overrides = config_overrides(None, train_flags)
    source = split_name(name)[0]
    if own_files and source.endswith(".py") and not _is_here(source):
        _log.warning("%s is not on this machine, so the config cannot be checked.", source)
        return
    directory = workdir(train_flags) if _is_here(workdir(train_flags)) else None
    load = functools.partial(
        lm.load_config, name, workdir=directory, trust_code=is_set(train_flags, "trust_code")
    )
    from_hub = overrides.get("init", "").startswith(storage.HUB)
    spared = "It would be downloaded here for nothing." if own_files and from_hub else ""
    if not (trouble := spared or _trouble_with_init(load, overrides)):
        check_config(load(overrides), devices)
        return
    # The run may well find its `init`: on a volume, with a token, or from a job that precedes it.
    own = {k: v for k, v in overrides.items() if not k.startswith(("model.", "tokenizer."))}
    config = load(own | {"init": ""})
    if_imported = None if "train.batch_size" in overrides else _batch_size_if_imported(config)
    if if_imported and not from_hub:
        _log.warning("The batch size depends on init, and so cannot be checked. %s", trouble)
        config.train.batch_size = 0
    else:
        _log.warning("The config is checked without its init. %s", trouble)
        config.train.batch_size = if_imported or config.train.batch_size
    check_config(config, devices)


def check_config(config: "ConfigDict", devices: Devices) -> None:
    """Refuses a malformed mixture, and a mesh or a batch that does not fit `devices`."""
    from lm.data.mix import Mix
    from lm.experiment.assembly import options_for
    from lm.saved.stored import is_neural

    if not is_neural(config):
        return
    if config.data.mix:
        Mix.parse(config.data.mix, config.data.weights)
    options = options_for(config, steps=1)
    mesh, microbatches = options.mesh, options.microbatches
    count = devices.count or max(abs(mesh.data * mesh.fsdp * mesh.tensor * mesh.expert), 1)
    try:
        # A batch size of 0 is left to the problem, which chooses one from its data.
        mesh.sizes(count, config.train.batch_size or count * microbatches, microbatches)
    except UserError as error:
        raise UserError(f"This launch has {count} {devices.kind} device(s). {error}") from error


def _trouble_with_init(load: Callable[..., object], overrides: Mapping[str, str]) -> str:
    """Why this machine cannot open the model that the run starts from, if it cannot."""
    init = overrides.get("init", "")
    if storage.is_remote(init):
        return "It is in a bucket."
    try:
        load({"init": init} if "init" in overrides else {})
    except UserError as error:
        if _is_here(init):
            raise
        return str(error)  # If the config itself is at fault, it will not load without init either.
    return ""


def _is_here(path: str) -> bool:
    return bool(path) and not storage.is_remote(path) and os.path.exists(os.path.expanduser(path))


def _batch_size_if_imported(config: "ConfigDict") -> int | None:
    """The one that `if_pretrained` would put in place of the config's, if any."""
    now = "train.batch_size", config.train.batch_size
    return next((value for key, usual, value in config.if_pretrained if (key, usual) == now), None)


def require_at_least(least: int, **options: int) -> None:
    for name, value in options.items():
        require(value >= least, f"--{name} is {value}. Make it {least} or more.")


def require_dns_label(name: str, longest: int) -> None:
    require(
        re.fullmatch(r"[a-z]([-a-z0-9]*[a-z0-9])?", name) and len(name) <= longest,
        f"--name={name!r} cannot be part of a host name. Use up to {longest} lower-case letters, "
        "digits and hyphens, starting with a letter and not ending with a hyphen.",
    )


def parse_pairs(option: str, pairs: Iterable[str], key: str = r"[^=\s]+") -> dict[str, str]:
    """Reads the `KEY=VALUE` texts of a repeated flag. `key` is the pattern of a valid key."""
    parsed = {}
    for pair in pairs:
        name, equals, value = pair.partition("=")
        require(equals and re.fullmatch(key, name), f"Write --{option}={pair!r} as NAME=VALUE.")
        parsed[name] = value
    return parsed


def parse_environment(pairs: Iterable[str]) -> dict[str, str]:
    return parse_pairs("env", pairs, key=r"[A-Za-z_][A-Za-z0-9_]*")
