"""Which of a user's code a part of a config needs. Nothing here runs it.

A part needs the top-level statements that define it, those that define or change what they use, and
so on through the user's own imports. Comments, `get_config` and other classes are not among them.
"""

import ast
import contextlib
import copy
import functools
import importlib.util
import inspect
import linecache
import symtable
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

from lm.errors import UserError

EVERYTHING = "*"

Read = Callable[[str], bytes | None]  # A user's file by its path from the root, as in `a/b.py`.

_IMPORTS = (ast.Import, ast.ImportFrom)
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


class _Statement(NamedTuple):
    node: ast.stmt
    uses: set[str]  # Global names.
    changes: set[str]
    always: bool  # It may have effects that no name shows.


class Needed:
    """What the `wanted` names need, by file. A `script` is a file that is running as a program."""

    def __init__(self, wanted: Mapping[str, Collection[str]], read: Read, script: str = ""):
        self._wanted, self._read, self._script = wanted, read, script
        self._kept: dict[str, set[int]] = {}
        waiting = [(file, name) for file, names in wanted.items() for name in names]
        seen = set()
        while waiting:
            file, name = item = waiting.pop()
            if item in seen:
                continue
            seen.add(item)
            kept = self._kept.setdefault(file, set())
            for index, (node, uses, changes, always) in enumerate(self._statements(file)):
                is_needed = name == EVERYTHING or name in changes
                if always and not is_needed:  # Of unused imports, only the user's own matter.
                    is_needed = not isinstance(node, _IMPORTS) or any(self._imported(file, node))
                if is_needed and index not in kept:
                    kept.add(index)
                    waiting += [(file, other) for other in uses | changes]
                    waiting += self._imported(file, node)

    def differences(self, read: Read) -> list[str]:
        """The files in which `read` gives other code for the same names."""
        ours, theirs = self._meaning(), Needed(self._wanted, read, self._script)._meaning()
        return [file for file in ours if ours[file] != theirs.get(file)]

    def edited_since(self, copy: Read) -> list[str]:
        """`differences`, but a file of which there is no `copy` passes."""
        return self.differences(lambda f: self._read(f) if (old := copy(f)) is None else old)

    def joined(self, other: "Needed") -> "Needed | None":
        """What both need, if these files hold the other's code too."""
        if other.differences(self._read):
            return None
        files = self._wanted.keys() | other._wanted.keys()
        wanted = {f: {*self._wanted.get(f, ()), *other._wanted.get(f, ())} for f in files}
        return Needed(wanted, self._read, self._script)

    def files(self) -> dict[str, bytes]:
        """Enough to import the names elsewhere.

        They are whole, unless importing them would run a script or need a file that is left out.
        Then they hold the needed statements alone.
        """
        imported = {
            other
            for file in self._kept
            for statement in self._statements(file)
            for other, _ in self._imported(file, statement.node)
        }
        if self._script not in self._kept and imported <= self._kept.keys():
            return {file: self._read(file) or b"" for file in self._kept}
        texts = {file: "\n\n".join(map(ast.unparse, self._nodes(file))) for file in self._kept}
        return {file: f"{text}\n".encode() for file, text in texts.items()}

    def _meaning(self) -> dict[str, list[str]]:
        """By file, something that only a change to the needed code changes."""
        return {
            file: sorted(
                (ast.unparse(_undocumented(node)) for node in self._nodes(file)),
                key=lambda text: text if text.startswith(("import ", "from ")) else "",
            )
            for file in self._kept
        }

    def _statements(self, file: str) -> list[_Statement]:
        try:
            return _statements(self._read(file) or b"", file == self._script)
        except (SyntaxError, ValueError) as error:
            raise UserError(f"{file} is not valid Python ({error}). Mend it.") from error

    def _nodes(self, file: str) -> list[ast.stmt]:
        return [self._statements(file)[index].node for index in sorted(self._kept[file])]

    def _imported(self, file: str, statement: ast.stmt) -> Iterator[tuple[str, str]]:
        """The user's files that it imports, each with the name that it takes from there."""
        for module, name in _imports(statement, package=".".join(file.split("/")[:-1])):
            parts = module.split(".")
            outer = [(".".join(parts[:length]), "") for length in range(1, len(parts))]
            for each, taken in [*outer, (module, name), (f"{module}.{name}", EVERYTHING)]:
                if found := file_of(each, self._read):
                    yield found, taken


def file_of(module: str, read: Read) -> str | None:
    path = module.replace(".", "/")
    files = (f"{path}/__init__.py", f"{path}.py") if EVERYTHING not in path else ()
    return next((file for file in files if read(file) is not None), None)


def notebook_source(names: Collection[str]) -> bytes:
    """A module that defines these names of a `__main__` that has no file, as they are now."""
    scope, texts, seen = vars(sys.modules["__main__"]), [], set()

    def define(name: str) -> None:
        if name in seen or name not in scope:
            return
        seen.add(name)
        value = scope[name]
        home, known_as = getattr(value, "__module__", ""), getattr(value, "__name__", "")
        if inspect.ismodule(value):
            texts.append(f"import {known_as}" + f" as {name}" * (name != known_as))
        elif home == "__main__" and known_as == name:
            node = _definition(value, scope.get("_ih", ()))
            for used in sorted(_globals(node)[0]):
                define(used)
            texts.append(ast.unparse(node))
        elif getattr(sys.modules.get(home), known_as, None) is value and home != "__main__":
            texts.append(f"from {home} import {known_as} as {name}")
        else:
            try:
                ast.literal_eval(repr(value))
            except (ValueError, SyntaxError):
                raise _cannot_store(f"its variable {name}") from None
            texts.append(f"{name} = {value!r}")

    for name in sorted(names):
        define(name)
    return "\n\n".join(texts).encode() + b"\n"


def _definition(value: Any, cells: Collection[str]) -> ast.stmt:
    """From the cell that its functions were compiled in, or else the latest that has the name."""
    members = vars(value).values() if isinstance(value, type) else [value]
    codes = [getattr(inspect.unwrap(member), "__code__", None) for member in members]
    own = ["".join(linecache.getlines(code.co_filename)) for code in codes if code]
    for cell in [*own, *reversed(list(cells))]:
        with contextlib.suppress(SyntaxError):
            for node in reversed(ast.parse(cell).body):
                if isinstance(node, _DEFINITIONS) and node.name == value.__name__:
                    return node
    raise _cannot_store(f"the source of {value.__name__}")


def _cannot_store(what: str) -> UserError:
    return UserError(
        f"The model uses code that was defined in __main__, and {what} cannot be stored, so no "
        "other process could load it. Move the code to a .py file, and import it from there."
    )


@functools.lru_cache(maxsize=64)
def _statements(source: bytes, is_script: bool) -> list[_Statement]:
    """At the top level, with one name to an import."""
    nodes: list[ast.stmt] = []
    for node in ast.parse(source).body:
        if isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'":
            nodes += node.body if is_script else node.orelse
        elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
            nodes.append(node)
    nodes = [each for node in nodes for each in _one_by_one(node)]
    names = list(map(_globals, nodes))
    used = set().union(*(uses for uses, _ in names))
    imported = {
        name
        for node, (_, binds) in zip(nodes, names, strict=True)
        for name in binds
        if isinstance(node, _IMPORTS)
    }
    statements = []
    for node, (uses, binds) in zip(nodes, names, strict=True):
        stored_in, called = _effects(node)
        changes = binds | (uses & (stored_in | (called - imported)))
        if isinstance(node, ast.Import | ast.ImportFrom):
            always = not binds & used
            is_general = getattr(node, "module", "") == "__future__" or not binds
            changes |= {""} if is_general else set()
        else:
            always = isinstance(node, ast.Expr) and not is_script
        statements.append(_Statement(node, uses | {""}, changes, always))
    return statements


def _one_by_one(node: ast.stmt) -> Iterator[ast.stmt]:
    if not isinstance(node, ast.Import | ast.ImportFrom):
        yield node
        return
    for alias in node.names:
        single = copy.copy(node)
        single.names = [alias]
        yield single


def _globals(node: ast.stmt) -> tuple[set[str], set[str]]:
    """The global names that a statement reads, and those that it binds."""
    uses, binds = set(), set()
    tables = [symtable.symtable(ast.unparse(node), "", "exec")]
    for table in tables:
        tables += table.get_children()
        for symbol in table.get_symbols():
            # In a class, `width = width` reads the global and binds the attribute.
            if symbol.is_referenced() and (symbol.is_global() or table.get_type() == "class"):
                uses.add(symbol.get_name())
            if symbol.is_global() and (symbol.is_assigned() or symbol.is_imported()):
                binds.add(symbol.get_name())
    return uses, binds


def _effects(statement: ast.stmt) -> tuple[set[str], set[str]]:
    """The `x` of each `x.a = ...` or `x[a] = ...`, and of each bare `x.f()` or decorator `@x`."""

    def root(node: ast.AST) -> str:
        while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
            node = node.func if isinstance(node, ast.Call) else node.value
        return node.id if isinstance(node, ast.Name) else ""

    stored_in, called = set(), set()
    for node in ast.walk(statement):
        if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
            stored_in.add(root(node))
        elif isinstance(node, ast.Expr) and isinstance(call := node.value, ast.Call):
            may_change = node is statement or isinstance(call.func, ast.Attribute)
            called.add(root(call) if may_change else "")
        called.update(map(root, getattr(node, "decorator_list", ())))
    return stored_in, called


def _imports(statement: ast.stmt, package: str) -> Iterator[tuple[str, str]]:
    """Each module that it imports at any depth, and the name that it takes from that."""
    for node in ast.walk(statement):
        match node:
            case ast.Import():
                yield from ((alias.name, EVERYTHING) for alias in node.names)
            case ast.ImportFrom() if package or not node.level:
                name = "." * node.level + (node.module or "")
                module = importlib.util.resolve_name(name, package)
                yield from ((module, alias.name) for alias in node.names)
            case ast.Call(args=[ast.Constant(value=str(module))]):
                if ast.unparse(node.func).endswith(("import_module", "__import__")):
                    yield module, EVERYTHING


def _undocumented(statement: ast.stmt) -> ast.stmt:
    statement = copy.deepcopy(statement)
    for node in ast.walk(statement):
        if isinstance(node, _DEFINITIONS):
            body = node.body[ast.get_docstring(node) is not None :]
            node.body = [each for each in body if not isinstance(each, ast.Pass)]
    return statement
