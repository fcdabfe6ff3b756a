"""Names for callables that outlast a process: `lm.layers.LSTM`, or `my_mixer.py:MyMixer`.

A user's files are imported apart from all others, folder by folder, so that one process can hold
two versions of `helper.py`: a run's copy, and the one that has been edited since.
"""

import builtins
import functools
import importlib
import importlib.util
import itertools
import os
import sys
import sysconfig
from collections.abc import Callable, Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

from etils import epath

from lm import storage
from lm.config.code import Needed, file_of, notebook_source
from lm.config.moved import offer_moved_names
from lm.config.trust import StoredName
from lm.errors import UserError, did_you_mean, require

_MAIN = "__main__.py"
_numbers = itertools.count()


class _Name(str):
    module: str  # Its key in `sys.modules`, since several files may have one name.


def name_of(target: Callable[..., Any]) -> str:
    """The shortest import path, or the file's name for a module of the user's in no package."""
    attribute, module = target.__qualname__, sys.modules[target.__module__]
    require(
        "<" not in attribute, f"A config cannot name {attribute}. Define it at the top of a module."
    )
    parts, file = module.__name__.split("."), getattr(module, "__file__", None)
    start = int(isinstance(module.__loader__, _Folder))  # Which has a prefix of its own.
    if len(parts) == start + 1 and _is_users(file) and not str(file).endswith("__init__.py"):
        name = _Name(f"{Path(str(file)).name}:{attribute}")
    else:
        packages = (sys.modules[".".join(parts[: end + 1])] for end in range(start, len(parts)))
        module = next((p for p in packages if getattr(p, attribute, None) is target), module)
        name = _Name(".".join([*module.__name__.split(".")[start:], attribute]))
    name.module = module.__name__
    return str(name) if parts[0] == "lm" else name


def resolve(name: str) -> Any:
    """What `name` stands for. A stored model's own code is its copy of it."""
    module, attribute = _module_of(name), _attribute(name)
    try:
        return functools.reduce(getattr, attribute.split("."), module)
    except AttributeError:
        known = getattr(module, "__all__", None) or dir(module)
        raise UserError(f"There is no {name}. {did_you_mean(attribute, known)}") from None


def import_file(path: storage.PathLike) -> ModuleType:
    """Runs a Python file, and again only after an edit. It can import the files beside it."""
    file = storage.as_path(path)
    require(file.exists(), f"{file} does not exist. Check the path.")
    if os.path.abspath(getattr(sys.modules["__main__"], "__file__", "")) == str(file):
        return sys.modules["__main__"]
    return _Folder.at(file.parent).run(file.name)


def code_of(names: Iterable[str]) -> dict[str, bytes]:
    """The user's files that these names need, by their paths in a run's `code/`."""
    needs, files = _needed(names), dict[str, bytes]()
    while needs:
        needed = needs.pop()
        for other in list(needs):  # Such as a file, and its earlier copy in `init`.
            if both := needed.joined(other) or other.joined(needed):
                needed = both
                needs.remove(other)
        for file, content in needed.files().items():
            require(
                files.setdefault(file, content) == content,
                f"This model needs two different files named {file}. Rename one.",
            )
    return files


def edited_since(names: Iterable[str], copies: epath.Path) -> list[str]:
    """The files in which what `names` need differs from its copy. Files with no copy pass."""
    read = _Folder(copies).read
    return sorted({file for needed in _needed(names) for file in needed.edited_since(read)})


class _Folder:
    """The user's modules under one root, as they were when each was first read."""

    _latest: dict[epath.Path, "_Folder"] = {}  # noqa: RUF012

    def __init__(self, root: epath.Path):
        self.root, self._prefix = root, f"lm_file_{next(_numbers)}"
        self._sources: dict[str, bytes | None] = {}
        self._builtins = vars(builtins) | {"__import__": self._import}

    @classmethod
    def at(cls, root: epath.Path) -> "_Folder":
        known = cls._latest.get(root)
        if not known or any(_read(root / f) != old for f, old in known._sources.items()):
            cls._latest[root] = cls(root)
        return cls._latest[root]

    def read(self, file: str) -> bytes | None:
        if file not in self._sources:
            self._sources[file] = _read(self.root / file)
        return self._sources[file]

    def own(self, file: str) -> bytes | None:
        """`read` for an import, in which an installed package goes before a file of its name."""
        return None if _roots(file) is None else self.read(file)

    def run(self, file: str) -> ModuleType:
        """The module of a file, which is taken for an empty one if it is absent."""
        *packages, stem = file.removesuffix(".py").split("/")
        path = packages if stem == "__init__" else [*packages, stem.replace(".", "_")]
        parent = self.run("/".join([*path[:-1], "__init__.py"])) if path else None
        name = ".".join([self._prefix, *path])
        if name not in sys.modules:
            module = sys.modules[name] = ModuleType(name)
            vars(module).update(
                __file__=str(self.root / file),
                __package__=".".join(packages),
                __loader__=self,
                __builtins__=self._builtins,
            )
            if str(self.root) not in sys.path:  # For `importlib.import_module`.
                sys.path.append(str(self.root))
            try:
                source = (parent and self.read(file)) or b""
                exec(compile(source, str(self.root / file), "exec"), vars(module))
            except BaseException:
                del sys.modules[name]
                raise
            if parent:
                setattr(parent, path[-1], module)
        return sys.modules[name]

    def _import(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> ModuleType:
        if level:
            name = importlib.util.resolve_name("." * level + name, globals["__package__"])
        file = file_of(name, self.own)
        inner = {each: file_of(f"{name}.{each}", self.own) for each in fromlist or ()}
        if not file and not any(inner.values()):
            return builtins.__import__(name, globals, locals, fromlist)
        module = self.run(file or f"{name.replace('.', '/')}/__init__.py")
        for each, submodule in inner.items():
            if submodule and not hasattr(module, each):
                self.run(submodule)
        return module if fromlist else sys.modules[f"{self._prefix}.{name.partition('.')[0]}"]


def _module_of(name: str) -> ModuleType:
    if isinstance(name, StoredName):
        name.require_allowed()
    if isinstance(name, _Name) and name.module in sys.modules:
        return sys.modules[name.module]
    if ":" in name:
        file = name.rpartition(":")[0]
        if isinstance(name, StoredName):
            offer_moved_names()
            require((name.code / file).exists(), f"{name.code / file} is missing. Restore it.")
            return _Folder.at(name.code).run(file)
        loaded = (m for m in reversed(list(sys.modules.values())) if _file_name(m) == file)
        return (not storage.as_path(file).exists() and next(loaded, None)) or import_file(file)
    package = name.rpartition(".")[0]
    if isinstance(name, StoredName) and not name.startswith("lm."):
        copies = _Folder.at(name.code)
        # A package that is as it was goes before its copy, which lacks its data files.
        copy = file_of(package, copies.read)
        if copy and Needed({copy: [_attribute(name)]}, copies.read).differences(_importable):
            return copies.run(copy)
    try:
        return importlib.import_module(package)
    except (ImportError, ValueError) as error:
        raise UserError(f"Cannot import {name}: {error}. Install it, or mend the name.") from error


def _needed(names: Iterable[str]) -> list[Needed]:
    """For each folder that they come from, and for those that Python imported by itself."""
    main, imported = sys.modules["__main__"], dict[str, ModuleType]()
    wanted: dict[_Folder | None, dict[str, set[str]]] = {}
    for name in (name for name in names if not name.startswith("lm.")):
        module = _module_of(name)
        if module is main or _file_name(module):
            package = "" if ":" in name else (module.__package__ or "").replace(".", "/")
            file = f"{package}/{_file_name(module) or _MAIN}".lstrip("/")
            loader: Any = module.__loader__
            folder = loader if isinstance(loader, _Folder) else None
            imported |= {} if folder else {file: module}
            outermost = _attribute(name).partition(".")[0]
            wanted.setdefault(folder, {}).setdefault(file, set()).add(outermost)

    def read(folder: _Folder | None, file: str) -> bytes | None:
        if folder:
            own = folder.read(file) if file in wanted[folder] else folder.own(file)
            return _importable(file) if own is None else own
        if file not in imported:
            return _importable(file)
        has_file = _file_name(imported[file])
        return _as_imported(imported[file]) if has_file else notebook_source(wanted[None][file])

    return [
        Needed(
            entries,
            functools.cache(functools.partial(read, folder)),
            "" if folder else _file_name(main),
        )
        for folder, entries in wanted.items()
    ]


def _importable(file: str) -> bytes | None:
    """A file of the user's that Python's own `import` would take, or took."""
    module = sys.modules.get(file.removesuffix(".py").removesuffix("/__init__").replace("/", "."))
    if (roots := _roots(file)) and str(getattr(module, "__file__", "")).endswith(file):
        return _as_imported(module)
    return next((x for root in roots or () if (x := _read(root / file)) is not None), None)


def _as_imported(module: Any) -> bytes | None:
    """An edit does not reach a module until it is reloaded, which gives it a new `__spec__`."""
    spec, source = vars(module).get("__lm_source__", (module, None))
    if spec is not module.__spec__:
        source = _read(Path(module.__file__))
        module.__lm_source__ = module.__spec__, source
    return source


def _roots(file: str) -> list[Path] | None:
    """The folders in which Python finds its package. None if that is Python's or a library's."""
    package = file.removesuffix(".py").partition("/")[0]
    if package == "lm" or package in sys.stdlib_module_names or not package.isidentifier():
        return None
    module = sys.modules.get(package)
    spec = getattr(module, "__spec__", None) if module else importlib.util.find_spec(package)
    places = list(spec.submodule_search_locations or [spec.origin or "<"]) if spec else []
    return [Path(place).parent for place in places] if all(map(_is_users, places)) else None


def _is_users(path: str | None) -> bool:
    return (
        path is not None
        and not {"site-packages", "dist-packages"} & set(Path(path).parts)
        and not path.startswith((sysconfig.get_path("stdlib"), "<"))
    )


def _file_name(module: ModuleType) -> str:
    path = getattr(module, "__dict__", {}).get("__file__")
    return Path(path).name if isinstance(path, str) and _is_users(path) else ""


def _attribute(name: str) -> str:
    return name.rpartition(":" if ":" in name else ".")[2]


def _read(path: Path | epath.Path) -> bytes | None:
    return path.read_bytes() if path.exists() and not path.is_dir() else None
