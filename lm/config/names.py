"""Names for callables that outlast a process: `lm.layers.LSTM`, or `my_mixer.py:MyMixer`."""

import functools
import hashlib
import importlib
import os
import sys
import sysconfig
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from lm import storage
from lm.config.moved import offer_moved_names
from lm.config.trust import StoredName
from lm.errors import UserError, did_you_mean, require

_INSTALLED = tuple(sysconfig.get_path(kind) for kind in ("stdlib", "purelib", "platlib"))
_folders: set[str] = set()  # Those that this module has put on the path.


def name_of(target: Callable[..., Any]) -> str:
    """The shortest import path, or the file's name for code that is not installed."""
    name, module = target.__qualname__, target.__module__
    require("<" not in name, f"A config cannot name {name}. Define it at the top of a module.")
    file = getattr(sys.modules[module], "__file__", None)
    loose = file and "." not in module and not file.endswith("__init__.py")
    if file and loose and not file.startswith(_INSTALLED):
        return f"{Path(file).name}:{name}"
    parts = module.split(".")
    packages = (".".join(parts[:length]) for length in range(1, len(parts) + 1))
    public = (p for p in packages if getattr(sys.modules[p], name, None) is target)
    return f"{next(public, module)}.{name}"


def resolve(name: str) -> Any:
    """What `name` stands for. A file is a stored model's own, or else one that was imported."""
    if isinstance(name, StoredName):
        name.require_allowed()
    if ":" in name:
        file, _, attribute = name.rpartition(":")
        if isinstance(name, StoredName):
            offer_moved_names()
            module = import_file(name.code / file)
        else:
            module = loaded_module(file) or import_file(file)
    else:
        package, _, attribute = name.rpartition(".")
        try:
            module = importlib.import_module(package)
        except (ImportError, ValueError) as error:
            raise UserError(
                f"Cannot import {name}: {error}. Install it, or mend the name."
            ) from error
    try:
        return functools.reduce(getattr, attribute.split("."), module)
    except AttributeError:
        known = getattr(module, "__all__", None) or dir(module)
        raise UserError(f"There is no {name}. {did_you_mean(attribute, known)}") from None


def import_file(path: storage.PathLike) -> ModuleType:
    """Runs a Python file, once for each content. It can import the files beside it."""
    file = storage.as_path(path)
    require(file.exists(), f"{file} does not exist. Check the path.")
    source, script = file.read_bytes(), getattr(sys.modules["__main__"], "__file__", "")
    if os.path.basename(script) == file.name and Path(script).read_bytes() == source:
        return sys.modules["__main__"]
    name = f"lm_file_{hashlib.sha256(os.fsencode(file) + source).hexdigest()[:12]}"
    if name in sys.modules:
        sys.modules[name] = sys.modules.pop(name)  # Now the latest, for `loaded_module`.
        return sys.modules[name]
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(file)
    _prefer_siblings(Path(file.parent))
    try:
        exec(compile(source, str(file), "exec"), vars(module))
    except BaseException:
        del sys.modules[name]
        raise
    return module


def loaded_module(file_name: str) -> ModuleType | None:
    """The latest of the user's modules that came from a file of this name."""
    found = [module for module, file in _loose_modules() if file.name == file_name]
    return found[-1] if found else None


def source_files(name: str) -> list[Path]:
    """The user's files that `name` needs: its own, and those imported from beside it."""
    module = loaded_module(name.rpartition(":")[0])
    if module is None:
        return []
    folder = Path(str(module.__file__)).parent
    return [file for _, file in _loose_modules() if file.parent == folder]


def _prefer_siblings(folder: Path) -> None:
    """Two runs may each have a `helper.py`, and the second must not be given the first's."""
    for module, file in _loose_modules():
        twin = folder / file.name
        stale = module.__name__ == file.stem and twin.exists() and twin != file
        if stale and not (file.exists() and file.read_bytes() == twin.read_bytes()):
            del sys.modules[module.__name__]
    # After what is installed, but before the folders of earlier files.
    place = min((i for i, entry in enumerate(sys.path) if entry in _folders), default=len(sys.path))
    sys.path.insert(place, str(folder))
    _folders.add(str(folder))


def _loose_modules() -> list[tuple[ModuleType, Path]]:
    return [
        (module, Path(file))
        for name, module in list(sys.modules.items())
        if "." not in name
        and (file := getattr(module, "__dict__", {}).get("__file__") or "").endswith(".py")
        and not file.startswith(_INSTALLED)
    ]
