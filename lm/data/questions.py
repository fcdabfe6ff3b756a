"""Multiple-choice questions, minimal pairs and texts to label, in the layouts of data sets."""

import ast
import dataclasses
import logging
import re
import string
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from lm.data.formats.decoding import open_inputs
from lm.data.formats.fields import Record, Role, Table, as_text, clean, field_key
from lm.data.formats.files import Source, shown
from lm.data.formats.texts import Fields, empty, read_examples, read_targets
from lm.data.labels import clean_label, unify
from lm.data.schemas import open_questions
from lm.errors import UserError, require, require_choice

_LISTS = ("choices", "options", "endings", "candidates")
_STEREOTYPES = "sent_more", "sent_less"  # As in CrowS-Pairs.
_PAIRS = (
    ("sentence_good", "sentence_bad"),
    ("good", "bad"),
    ("grammatical", "ungrammatical"),
    _STEREOTYPES,
)
_SERIES = re.compile(
    r"(?i)((sol|solution|choice|option|ending|answer|candidate)[ _-]?(\d+|[a-j])|[a-j])"
)
_PASSAGES = ("passage", "article", "context", "ctx", "premise", "prompt", "text", "sentence")
_QUERIES = ("question", "goal", "query")
_ANSWERS = ("answer", "label", "answerKey", "gold", "correct", "target")
_REASONS = ("reasoning", "rationale", "explanation")
_BLANK = re.compile(r"(?<!\w)_(?!\w)")  # As in WinoGrande.
_SLOT = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")
TEMPLATE = "Text: {text}\nLabel:"
SCORED = ("auto", "whole", "ending", "shared")

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Question:
    """With no `context`, the `choices` are whole texts, as in a minimal pair."""

    context: str
    choices: Sequence[str]
    answer: int | None = None  # The index of the right choice.
    reasoning: str = ""  # Shown if this is an example for a chain of thought.
    place: str = "The question"  # For messages.
    ending: str = ""  # If there is one, it follows each choice, and it alone is scored.
    shared: bool = False  # Whether a masked model scores only the tokens that a pair has in common.
    group: str = ""
    schema: str = ""  # Questions with the same one are versions of each other.
    labels: Sequence[str] = ()  # If a text is to be classified, what its choices stand for,
    text: str = ""  # and with no template, that text, which a model may ask about in its own way.

    def __post_init__(self) -> None:
        count = len(self.choices)
        require(
            not isinstance(self.choices, str) and count >= 2 and all(self.choices),
            f"{self.place} needs two choices or more, and none may be empty. Fill them in.",
        )
        require(
            self.answer is None or 0 <= self.answer < count,
            f"{self.place} has the answer {self.answer}. Give an index from 0 to {count - 1}.",
        )


class _Layout(NamedTuple):
    template: str
    choices: Sequence[str]
    answer: str  # The field that names the right choice.
    right: int | None  # Or else the choice that is always right.


def read_questions(
    source: Source,
    template: str | None = None,
    choice_fields: Sequence[str] = (),
    answer_field: str = "",
    targets: Source | None = None,
    answers_are: str = "",
    group_by: str = "",
    scored: str = "auto",
) -> list[Question]:
    """A question for each record. What is not given is found by the fields' names.

    Args:
      source: A file of records, a folder or a glob. "-" is standard input.
      template: The context, with `{field}` for a field's value and `{choices}` for a list of them.
      choice_fields: A field for each choice, or one that holds a list.
      answer_field: The field that names the right choice, or that is always it.
      targets: A file with the answer to each question on a line, if the records have none.
      answers_are: One of `READINGS`.
      group_by: The field that names each question's group.
      scored: Of a sentence with a blank, the "whole" or the "ending" after it. Of a pair, the
        "whole" or the "shared" tokens. "auto" goes by the names of the fields.
    """
    require_choice("part to score", scored, SCORED)
    asked = [*choice_fields, *filter(None, [answer_field, group_by, *slots(template or "")])]
    questions, keys = [], []
    roles = [_role().given(f) for f in ["", *asked] if f != "choices"]
    for opened in open_inputs(source):
        table, own_template = open_questions(opened, *roles)
        if not (rows := table.ahead()):
            raise empty(opened.name)
        layout = _find_layout(
            table, own_template if template is None else template, choice_fields, answer_field
        )
        names_read = sorted(map(field_key, layout.choices))
        shared = scored == "shared" or (scored == "auto" and names_read == sorted(_STEREOTYPES))
        partial = scored == "ending" or (scored == "auto" and names_read == ["option1", "option2"])
        for row in rows:
            place = f"{table.name}, line {row.line}"
            names, choices = _choices(row, layout.choices, place)
            context = fill(layout.template, row.fields, choices, place)
            answer = _text(row.fields.get(layout.answer), place)
            keys.append(AnswerKey(place, answer, choices, names))
            ending, parts = "", _BLANK.split(context)
            if layout.template == "{sentence}" and len(parts) == 2:
                if partial and parts[1].strip():
                    context, ending = parts
                else:
                    context, choices = "", [choice.join(parts) for choice in choices]
            require(
                ending or scored != "ending",
                f"{place} has no `sentence` that goes on after one blank, `_`. Leave out --scored.",
            )
            right = None if targets else layout.right
            group = _group(row.fields, group_by, place)
            schema = str(row.fields["schema"]) if own_template else ""
            more = reasoning_of(row.fields), place, ending, shared, group, schema
            questions.append(Question(context, choices, right, *more))
    if targets:
        answers = read_answers(targets, len(keys))
        keys = [k._replace(place=p, answer=a) for k, (p, a) in zip(keys, answers, strict=True)]
    found = zip(questions, resolve_answers(keys, answers_are), strict=True)
    return [q if answer is None else dataclasses.replace(q, answer=answer) for q, answer in found]


def read_answers(targets: Source, count: int) -> list[tuple[str, str]]:
    """The place and the text of each line, of which there must be `count`."""
    name, lines = shown(targets), read_targets(targets)
    while len(lines) > count and not lines[-1].strip():
        lines.pop()
    require(
        len(lines) == count,
        f"{name} has {len(lines):,} lines, for {count:,} questions. Give one answer for each.",
    )
    return [(f"{name}, line {number}", line) for number, line in enumerate(lines, 1)]


def slots(template: str) -> list[str]:
    return list(filter(None, _SLOT.findall(template)))


def fill(template: str, fields: Mapping[str, Any], choices: Sequence[str], place: str) -> str:
    """`{choices}` becomes a line for each, and `{{` a brace. Values are never read as templates."""
    table = Table([Record(0, fields)], place)

    def value(slot: re.Match[str]) -> str:
        if slot[1] is None:
            return slot[0][0]
        if slot[1] == "choices":
            return "\n".join(f"- {choice.strip()}" for choice in choices)
        return _text(fields[table.asked(slot[1], "the template's slot")], place)

    return _SLOT.sub(value, template)


def reasoning_of(fields: Mapping[str, Any]) -> str:
    values = (fields[field] for field in Table([Record(0, fields)], "").present(_REASONS))
    return next((clean(value) for value in values if isinstance(value, str)), "")


def _group(fields: Mapping[str, Any], group_by: str, place: str) -> str:
    field = Table([Record(0, fields)], place).asked(group_by, "group_by")
    return (_text(fields[field], place).strip() or "(blank)") if field else ""


def holds_questions(source: Source) -> bool:
    """Whether its first file has records with choices, by the names of their fields."""
    try:
        table, _ = open_questions(next(iter(open_inputs(source))), _role())
        return bool(table.ahead(1) and any(_usual_choices(table)))
    except UserError:  # It is no table.
        return False


def _role() -> Role:
    usual = [*_LISTS, *sum(_PAIRS, ()), *_PASSAGES, *_QUERIES, *_ANSWERS]
    return Role("field", "choice_fields", usual)


def _usual_choices(table: Table) -> tuple[list[str], list[str]]:
    """The fields that are named as choices are, and those of any minimal pair."""
    pair = next((found for names in _PAIRS if len(found := table.present(names)) == 2), [])
    series = sorted(filter(_SERIES.fullmatch, table.names), key=lambda f: (len(f), f.lower()))
    return table.present(_LISTS)[:1] or pair or series[: None if series[1:] else 0], pair


def _find_layout(
    table: Table, template: str | None, choice_fields: Sequence[str], answer_field: str
) -> _Layout:
    named, pair = _usual_choices(table)
    choices = [table.asked(field, "choice_fields") for field in choice_fields] or named
    if not choices:
        cause = "cannot tell which fields hold the choices. To classify texts, give labels"
        raise table.doubt(cause, "choice_fields")
    usual = pair[:1] if set(pair) == set(choices) else []
    usual += [field for field in table.present(_ANSWERS) if field not in choices]
    answer = table.asked(answer_field, "answer_field") or [*usual, ""][0]
    if template is None:
        lines = [f"{{{f}}}" for f in table.present(_PASSAGES) if f not in choices]
        lines += [f"Question: {{{f}}}\nAnswer:" for f in table.present(_QUERIES)[:1]]
        template = "\n".join(lines)
    _log.info(
        "%s: template %r, choices %s, answer %r.", table.name, template, choices, answer or None
    )
    if answer in choices:
        return _Layout(template, choices, "", choices.index(answer))
    return _Layout(template, choices, answer, None)


def _choices(row: Record, fields: Sequence[str], place: str) -> tuple[list[str], list[str]]:
    """The choices' names, if they have any, and their texts."""
    if len(fields) > 1:
        texts = [_text(row.fields.get(field), place) for field in fields]
        while texts and not texts[-1].strip():  # In a table, a question may have fewer than others.
            texts.pop()
        # A column's number is no name: the answer 2 means the second choice.
        return ["" if field.isdecimal() else field for field in fields[: len(texts)]], texts
    value: Any = row.fields.get(fields[0])
    if isinstance(value, str):  # A table holds a list as JSON, or as Python prints it.
        try:
            value = ast.literal_eval(value.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = None
    names: list[Any] = []
    if isinstance(value, dict) and "text" in value:  # As in ARC and OpenBookQA.
        names, value = value.get("label", []), value["text"]
    elif isinstance(value, dict):
        names, value = list(value), list(value.values())
    require(
        isinstance(value, list),
        f'{place}: the field {fields[0]!r} must hold a list, such as ["yes", "no"]. Or set '
        "choice_fields to a field for each choice.",
    )
    return list(map(str, names)), [_text(choice, place) for choice in value]


def _text(value: Any, place: str) -> str:
    return as_text(value, place, clean_label)


class AnswerKey(NamedTuple):
    """One question's answer as written, and what it could refer to."""

    place: str
    answer: str
    choices: Sequence[str]
    names: Sequence[str]  # Of the choices' fields, or as the record lists them.


# How each reading spells a question's choices.
READINGS: dict[str, Callable[[AnswerKey], Sequence[object]]] = {
    "names": lambda key: key.names,
    "texts": lambda key: key.choices,
    "from0": lambda key: range(len(key.choices)),
    "from1": lambda key: range(1, len(key.choices) + 1),
    "letters": lambda key: string.ascii_uppercase[: len(key.choices)],
}
_WITHHELD = ("", "-1")  # As in the test parts of public data sets.


def resolve_answers(keys: Sequence[AnswerKey], reading: str = "") -> list[int | None]:
    """The index of each right choice, or None. One reading must fit the whole file."""
    if reading:
        require_choice("way to give answers", reading, READINGS)
    read = {name: [_index(key, name) for key in keys] for name in READINGS if reading in ("", name)}
    misfits = {
        name: [k for k, i in zip(keys, found, strict=True) if i is None and not _is_withheld(k)]
        for name, found in read.items()
    }
    best = min(read, key=lambda name: len(misfits[name]))
    if misfits[best]:
        key = misfits[best][0]
        spellings = ", ".join(repr(str(choice)[:30]) for choice in READINGS[best](key))
        raise UserError(
            f"{key.place}: the answer {key.answer[:60]!r} is none of the choices"
            f"{': ' if spellings else ''}{spellings}. Give all answers in one way: as the "
            "choice's text, field, number or letter."
        )
    rivals = [name for name in read if not misfits[name] and read[name] != read[best]]
    if rivals and best != "names":  # A file's own names for its choices leave no doubt.
        raise UserError(
            f"The answers, as at {keys[0].place}, can be read in more than one way. Pass "
            f"--answers_are={best} or --answers_are={rivals[0]}."
        )
    return read[best]


def _index(key: AnswerKey, reading: str) -> int | None:
    answer = clean_label(key.answer)
    spellings = [clean_label(str(choice)) for choice in READINGS[reading](key)]
    for fold in (str, str.casefold):  # Choices may differ in nothing but case.
        if answer and fold(answer) in (folded := list(map(fold, spellings))):
            return folded.index(fold(answer))
    return None


def _is_withheld(key: AnswerKey) -> bool:
    return clean_label(key.answer) in _WITHHELD


def read_label_questions(
    source: Source,
    labels: Sequence[str] | Mapping[str, str],
    template: str | None = None,
    text_field: str = "",
    label_field: str = "",
    targets: Source | None = None,
    group_by: str = "",
) -> list[Question]:
    """A question for each row of any file that a classifier reads. Its label is the answer.

    Args:
      source: A file, a folder or a glob. "-" is standard input.
      labels: The choices, or a mapping from each label in the file to the words that stand for it.
      template: The context, with `{text}` for the text and `{field}` for any other field.
      text_field: The field that holds the text. Unset, it is found if it is plain.
      label_field: Likewise for the label. The rows need not have one.
      targets: A file with the label of each text on a line.
      group_by: The field that names each text's group.
    """
    is_open, template = template is None, TEMPLATE if template is None else template
    require(slots(template), f"The template has no slot for the text. Write it as {TEMPLATE!r}.")
    known = list(map(clean_label, labels))
    choices = list(labels.values() if isinstance(labels, Mapping) else labels)
    wanted = Fields(text_field, label_field)
    examples = read_examples(
        source, wanted, labels="unread" if targets else "optional", known=known
    )
    rows = [(f"{row.file or shown(source)}, line {row.line}", row) for row in examples]
    given = read_answers(targets, len(rows)) if targets else [(p, row.label) for p, row in rows]
    found = unify([clean_label(text) for _, text in given], known, shown(source), True)
    questions = []
    for (place, row), (source_of_label, _), label in zip(rows, given, found, strict=True):
        require(
            not label or label in known,
            f"{source_of_label}: the label {label!r} is not one of {', '.join(known)}. List it, "
            f"with the words that stand for it, as in labels={label}=WORDS,...",
        )
        fields = {**(row.fields or {}), "text": row.text}
        context, answer = (
            fill(template, fields, choices, place),
            known.index(label) if label else None,
        )
        asked = Question(context, choices, answer, reasoning_of(fields), place, labels=known)
        group, text = _group(fields, group_by, place), row.text if is_open else ""
        questions.append(dataclasses.replace(asked, group=group, text=text))
    return questions
