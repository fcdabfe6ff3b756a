"""Chat templates. They come with a stranger's model, so they run in jinja2's sandbox."""

import datetime
import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
import jinja2.sandbox

from lm.errors import UserError


def render(template: str, messages: Sequence[Mapping[str, Any]], **variables: Any) -> str:
    """The conversation as text."""
    try:
        usual = {"tools": None, "documents": None}
        return _compiled(template).render(messages=messages, **usual | variables)
    except UserError:
        raise
    except Exception as error:  # A template is a program, and can fail in any way.
        raise UserError(
            f"The model's chat template failed ({type(error).__name__}: {error}). Mend it in a "
            "copy of the model's folder, or give a plain prompt."
        ) from error


@functools.lru_cache(8)
def _compiled(template: str) -> jinja2.Template:
    """With the helpers and the white-space rules that templates expect."""
    sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _Generation]
    )
    sandbox.filters["tojson"] = _to_json
    sandbox.globals.update(raise_exception=_refuse, strftime_now=datetime.datetime.now().strftime)
    return sandbox.from_string(template)


def _refuse(reason: str) -> NoReturn:
    raise UserError(f"The model's chat template refuses these messages: {reason}")


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """jinja2's own filter escapes for HTML. No option takes a function to call unchecked."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


class _Generation(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's words, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)
