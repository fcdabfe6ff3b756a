"""Writes `docs/reference/` from the code. `make docs` runs it."""

import importlib
import inspect
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import surface

from lm.cli.help import flag_groups, meaning
from lm.cli.main import COMMANDS, command
from lm.config.names import resolve
from lm.config.specs import CALL, called, completed, defaults, flatten, plain
from lm.experiment import base_config, builtin_configs

FOLDER = Path(__file__).parent.parent / "docs" / "reference"
NOTICE = "`make docs` writes this page from the code."


def commands() -> Iterator[str]:
    yield f"# Commands\n\n{NOTICE} `lm COMMAND --help` gives the same flags.\n"
    yield "| command | job |\n|---|---|"
    yield from (f"| [`lm {name}`](#lm-{name}) | {job} |" for name, (_, job) in COMMANDS.items())
    for name in COMMANDS:
        run, defined = command(name)
        about = re.sub(
            r"(?m)^(usage:| ).*(\n .*)*", r"```text\n\g<0>\n```", inspect.getdoc(run) or ""
        )
        yield f"\n## lm {name}\n\n{about}\n\n| flag | default | meaning |\n|---|---|---|"
        for index, (title, flags) in enumerate(flag_groups(defined).items()):
            yield from [f"| **{title}** | | |"] if index else []
            for flag in flags:
                shown = "" if flag.default in (None, "", []) else f"`{flag.default}`"
                choices = "|".join(getattr(flag.parser, "enum_values", ()))
                text = (f"`{choices}`. " if choices else "") + meaning(flag)
                text = text.replace(sys.executable, "the launcher's own")
                yield f"| `--{flag.name}` | {shown} | {_cell(text)} |"


def configs() -> Iterator[str]:
    base = plain(base_config())
    shared = {key: value for key, value in base.items() if key not in surface.PARTS}
    yield (
        f"# Config keys\n\n{NOTICE} [Configs](../configs.md) says what the keys mean. A config has "
        "the [shared keys](#shared-keys), and those of each [part](#parts) that it names."
    )
    yield "\n## Shared keys\n\n| section | keys and defaults |\n|---|---|"
    sections = {key: value for key, value in shared.items() if isinstance(value, Mapping)}
    yield f"| | {_settings({k: v for k, v in shared.items() if k not in sections})} |"
    yield from (f"| `{name}` | {_settings(keys)} |" for name, keys in sections.items())
    yield "\n## Built-in configs\n\nEach has its parts, and the keys that are not at a default."
    parts = set(called(base))
    for name in builtin_configs():
        yield f"\n### {name}\n\n{_summary(importlib.import_module(f'lm.configs.{name}'))}\n"
        variants = surface.variants(name)
        parts.update(called(list(variants.values())))
        changes = {full: _changes(config, shared) for full, config in variants.items()}
        if len(changes) > 1:
            everywhere = set.intersection(*map(set, changes.values()))
            common = [change for change in changes[name] if change in everywhere]
            changes = {f: [c for c in own if c not in common] for f, own in changes.items()}
            yield f"- All variants: {', '.join(common)}."
        for full, own in changes.items():
            twins = [other for other in changes if other != name and changes[other] == own]
            shown = f"as `{twins[0]}`" if full == name and twins else ", ".join(own)
            yield f"- `{full}`: {shown or 'no more'}."
    yield "\n## Parts\n\n| part | keys and defaults |\n|---|---|"
    yield from (f"| `{part}` | {_settings(defaults(resolve(part)))} |" for part in sorted(parts))


def api() -> Iterator[str]:
    yield (
        f"# Python API\n\n{NOTICE} These names, and `lm.harness.HarnessModel`, are the public "
        "ones. `help(NAME)` gives more."
    )
    for module in surface.public_modules():
        yield f"\n## {module.__name__}\n\n{_summary(module)}\n"
        for name in sorted(module.__all__):
            value = getattr(module, name)
            yield f"- {_entry(name, value)}"
            if inspect.isclass(value) and ".kinds." not in module.__name__:
                methods = [f"`{_call(*method)}`" for method in _methods(value)]
                yield from [f"  Methods: {', '.join(methods)}."] if methods else []
    yield "\n## Loaded models\n\nWhat `lm.load` gives, by its `kind`."
    for kind, cls in sorted(surface.loaded_kinds().items()):
        yield f"\n### {kind}\n"
        yield from (f"- {_entry(*method)}" for method in _methods(cls))


def pages() -> dict[Path, str]:
    writers = commands, configs, api
    return {FOLDER / f"{write.__name__}.md": "\n".join(write()) + "\n" for write in writers}


def _parts_alone(config: Mapping[str, Any]) -> dict[str, Any]:
    kept = {k: _parts_alone(v) for k, v in config.items() if isinstance(v, Mapping)}
    return kept | ({CALL: config[CALL]} if CALL in config else {})


def _changes(config: dict[str, Any], shared: dict[str, Any]) -> list[str]:
    keys, usual = flatten(config), flatten(completed(_parts_alone(config), shared))
    tuned = keys.pop("if_pretrained")
    parts = {key: value for key, value in keys.items() if key.endswith(f".{CALL}")}
    del parts[f"optimizer.{CALL}"]
    own = {key: value for key, value in keys.items() if key not in usual or usual[key] != value}
    return [_setting(*pair) for pair in (parts | own).items()] + [
        f"{_setting(key, value)} if pretrained" for key, _, value in tuned
    ]


def _settings(values: Mapping[str, Any]) -> str:
    return ", ".join(_setting(*pair) for pair in values.items())


def _setting(key: str, value: Any) -> str:
    if key.endswith(f".{CALL}"):
        key, value = key.removesuffix(f".{CALL}"), value.rpartition(".")[2]
    return f"`{key}={'' if value == [] else value}`"


def _methods(cls: type) -> list[tuple[str, Any]]:
    return [(name, value) for name, value in surface.members(cls).items() if value]


def _entry(name: str, value: Any) -> str:
    if not (callable(value) and surface.is_ours(value)):
        return f"`{name}`"
    fields = ", ".join(f"`{field}`" for field in surface.result_fields(value))
    about = filter(None, (_summary(value), fields and f"A result has {fields}."))
    return "\n  ".join([f"`{_call(name, value)}`", *about])


def _call(name: str, value: Any) -> str:
    given = surface.parameters(value)
    bare = [p.replace(annotation=p.empty, default=_shown_default(p)) for p in given]
    return name + str(inspect.Signature(bare)).replace("Ellipsis", "...")


def _shown_default(p: inspect.Parameter) -> Any:
    simple = p.default is p.empty or isinstance(p.default, int | float | str | tuple | None)
    return p.default if simple and p.default != sys.executable else ...


def _summary(value: Any) -> str:
    """The docstring's first paragraph, unless Python made it up from the fields."""
    text = " ".join(inspect.cleandoc(value.__doc__ or "").partition("\n\n")[0].split())
    return "" if text.startswith(f"{value.__name__}(") else text


def _cell(text: str) -> str:
    return text.replace("|", r"\|")


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for path, text in pages().items():
        path.write_text(text)
