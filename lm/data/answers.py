"""Questions about a text, and their answers: from SQuAD's JSON, or from flat records."""

import ast
import dataclasses
import functools
import hashlib
import itertools
import json
import logging
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Self

from lm.data.copies import every_tenth, share_of_copies
from lm.data.formats.decoding import Input, open_inputs
from lm.data.formats.fields import Record, Role, Table, as_text, number
from lm.data.formats.files import Source, shown
from lm.data.formats.records import begins_as_json, open_records, open_table
from lm.errors import UserError, require

QUESTION = Role("question", "question_field", ("question", "query"))
CONTEXT = Role("context", "text_field", ("context", "passage paragraph document", "text"))
ANSWERS = Role("answers", "label_field", ("answers", "answer", "answer_text", "label"))

_LEVELS = ("data", "paragraphs", "qas")  # What SQuAD nests, outermost first.
_NESTED = re.compile(r'"(data|paragraphs|qas)"\s*:\s*\[\s*\{')
_SPACE = re.compile(r"\s*")
_ARRAY = re.compile(r"array\((\[.*?\])(,\s*dtype=[^)]*)?\)", re.DOTALL)  # As pandas writes a list.

_log = logging.getLogger(__name__)


class QAExample(NamedTuple):
    question: str
    context: str = ""  # Exactly as it was given, so that offsets into it hold.
    answers: tuple[str, ...] | None = None  # Empty if it has none, and None if they are not known.
    starts: tuple[float, ...] = ()  # Where the file says that each is, or NaN.
    id: Any = None
    place: str = "The question"  # For messages.

    def span(self) -> tuple[int, int] | None:
        """Where the first answer that the context holds is, nearest to its stated start.

        Any white space matches any other, since a context may be wrapped.
        """
        for answer, start in itertools.zip_longest(self.answers or (), self.starts):
            pattern = r"\s+".join(map(re.escape, answer.split()))
            matches = list(re.finditer(f"(?=({pattern}))", self.context))
            if matches and start is not None and not math.isnan(start):
                return min(matches, key=lambda found: abs(found.start() - start)).span(1)
            if matches:
                return min(matches, key=_is_in_a_word).span(1)
        if self.answers:
            raise UserError(
                f"{self.place}: the answer {self.answers[0][:60]!r} is not in its context. Spell "
                "it exactly as the context does, or leave it empty if the context has no answer."
            )
        return None


@dataclasses.dataclass(frozen=True)
class QAExamples:
    rows: Sequence[QAExample]
    name: str

    def __len__(self) -> int:
        return len(self.rows)

    @functools.cached_property
    def digest(self) -> str:
        return hashlib.sha256(json.dumps([row[:4] for row in self.rows]).encode()).hexdigest()

    @property
    def groups(self) -> list[str]:
        """For each question, the text whose copies stay on one side of a split."""
        return [row.context for row in self.rows]

    def select(self, indices: Iterable[int]) -> Self:
        return dataclasses.replace(self, rows=[self.rows[index] for index in indices])

    def hold_out(self, group_copies: bool = True) -> tuple[Self, Self]:
        """Every tenth context is held out, with all its questions."""
        held = every_tenth(self.groups, group_copies, self.name, "contexts")
        return self.select((~held).nonzero()[0]), self.select(held.nonzero()[0])

    def overlap(self, train: Self) -> float:
        texts = ((row.question + row.context for row in part.rows) for part in (train, self))
        return share_of_copies(*texts)


def read_qa(
    source: Source, question_field: str = "", text_field: str = "", label_field: str = ""
) -> QAExamples:
    """Questions, each with a context and with answers that are a part of it."""
    roles = QUESTION.given(question_field), CONTEXT.given(text_field), ANSWERS.given(label_field)
    rows, moved = list(stream_qa(source, *roles)), []
    for row in rows:
        for name, text in ("question", row.question), ("context", row.context):
            require(text.strip(), f"{row.place}: the {name} is empty. Mend or remove the record.")
        require(
            row.answers is not None,
            f"{row.place} has no field for its answers. If it has none, give an empty list.",
        )
        if (span := row.span()) and span[0] not in row.starts and not math.isnan(row.starts[0]):
            moved.append(row.place)
    if moved:
        _log.warning(
            "%s: answer_start does not point at the answer (%d of %d questions). The nearest "
            "occurrence is used.",
            *(moved[0], len(moved), len(rows)),
        )
    return QAExamples(rows, shown(source))


def stream_qa(source: Source, question: Role, context: Role, answers: Role) -> Iterator[QAExample]:
    """If no context is needed, a plain file will do, with a question on each line."""
    roles, is_empty = (question, context, answers), True
    for opened in open_inputs(source):
        rows: Iterable[QAExample]
        if begins_as_json(opened) and _NESTED.search("\n".join(opened.sample()[:100])):
            rows = _examples(Table(squad_records(opened), opened.name, roles))
        elif table := (open_records if context.needed else open_table)(opened, *roles):
            rows = _examples(table)
        else:
            lines = enumerate(opened, 1)
            rows = (QAExample(line, place=f"{opened.name}, line {n}") for n, line in lines)
        for row in rows:
            is_empty = False
            yield row
    require(not is_empty, f"{shown(source)} has no questions. Check the file.")


def holds_squad(opened: Input) -> bool:
    """Whether it is JSON with questions nested in paragraphs."""
    if opened.file.format not in ("json", "text") or not begins_as_json(opened):
        return False
    return "paragraphs" in (found := _NESTED.findall("\n".join(opened.sample()))) and "qas" in found


def squad_records(opened: Input, depth: int = len(_LEVELS)) -> Iterator[Record]:
    """A record for each question or, at depth 2, each paragraph, with the fields of its holder."""

    def leaves(value: Any, outer: dict[str, Any], levels: Sequence[str]) -> Iterator[Record]:
        require(
            isinstance(value, dict),
            f"{opened.name}, from line {line}: found {str(value)[:40]!r} where SQuAD's layout has "
            "an object. Mend it.",
        )
        level = next((i for i, key in enumerate(levels) if isinstance(value.get(key), list)), None)
        if level is None:
            yield Record(line, outer | value)
            return
        own = {name: field for name, field in value.items() if name != levels[level]}
        for inner in value[levels[level]]:
            yield from leaves(inner, own, levels[level + 1 :])

    text, end, line = "".join(opened.text()).rstrip(), 0, 1
    while end < len(text):
        start = _SPACE.match(text, end).end()  # type: ignore[union-attr]
        line += text.count("\n", end, start)
        try:
            value, end = json.JSONDecoder(strict=False).raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            place = f"{opened.name}, line {getattr(error, 'lineno', line)}"
            raise UserError(
                f"{place}: broken JSON ({error}). Mend it, or copy it again."
            ) from error
        for part in value if isinstance(value, list) else [value]:
            yield from leaves(part, {}, _LEVELS[:depth])
        line += text.count("\n", start, end)


def _examples(table: Table) -> Iterator[QAExample]:
    question, context, answers = table.resolve()
    id, start = table.find("id") or table.find("_id"), table.find("answer_start")
    for line, fields in table:
        own = fields.get(id)
        place = f"{table.name}, line {line}" + (f" (id {str(own)[:40]})" if id in fields else "")
        for name in (question, context) if table.roles[1].needed else (question,):
            require(name in fields, f"{place} has no {name}. Mend or remove the record.")
        text = fields.get(context)
        text = text if isinstance(text, str) else as_text(text, f"{place}, field {context!r}")
        row = QAExample(as_text(fields[question], place), text, None, (), own, place)
        if str(fields.get("is_impossible")).lower() == "true":
            row = row._replace(answers=())
        elif answers in fields:
            found = list(_answers(_parsed(fields[answers], text), fields.get(start), place))
            row = row._replace(
                answers=tuple(a for a, _ in found), starts=tuple(s for _, s in found)
            )
        yield row


def _parsed(value: Any, context: str) -> Any:
    """A cell may hold a list or a mapping, as JSON or as Python prints it."""
    if not (isinstance(value, str) and value.startswith(("[", "{")) and value not in context):
        return value
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(_ARRAY.sub(r"\1", value))
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return value


def _answers(value: Any, start: Any, place: str) -> Iterator[tuple[str, float]]:
    """Of a text, a list, or a mapping with `text` and `answer_start`, in any nesting."""
    if isinstance(value, dict):
        require("text" in value, f"{place}: an answer has no `text`. Mend the record.")
        yield from _answers(value["text"], value.get("answer_start"), place)
    elif isinstance(value, list):
        starts = start if isinstance(start, list) else [start]
        for item, own in itertools.zip_longest(value, starts):
            yield from _answers(item, own, place)
    elif value is not None and (text := str(value).strip()):
        yield text, number(start) + str(value).index(text)


def _is_in_a_word(found: re.Match[str]) -> bool:
    start, end = found.span(1)
    return found.string[start - 1 : start].isalnum() or found.string[end : end + 1].isalnum()
