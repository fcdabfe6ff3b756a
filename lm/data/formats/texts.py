"""A text for each line, record or file, perhaps with its label. All are read as they arrive."""

import functools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

from lm.data.formats.decoding import Input, open_inputs
from lm.data.formats.fields import LABEL, TEXT, Role, Table, mostly
from lm.data.formats.files import File, Source, find_inputs, shown
from lm.data.formats.records import begins_as_json, format_of, open_records, open_table
from lm.data.labels import clean_label
from lm.errors import UserError, require, warn_once
from lm.text.tokenizer import TwoTexts

PAIR_NAMES = (  # Of two texts that are classified together.
    *(("text", "text_pair"), ("premise", "hypothesis"), ("claim", "evidence")),
    *(
        (stem + a, stem + b)
        for stem in ("sentence", "text", "question")
        for a, b in ("12", ("_a", "_b"))
    ),
    *(("question", "sentence"), ("question", "passage"), ("query", "passage")),
)
_FIRST, _SECOND = (
    Role(f"{noun} text", "text_field", names, TEXT.tests)
    for noun, names in zip(("first", "second"), zip(*PAIR_NAMES, strict=True), strict=True)
)
BETWEEN_LABELS = "\t"  # No label holds one.
_BARS, _MARK = "|||", "__label__"
_MARKED = re.compile(rf"(?<!\S){_MARK}(\S*)")

_clean_label = functools.lru_cache(4096, typed=True)(clean_label)

Item = TypeVar("Item")


class Fields(NamedTuple):
    text: str = ""
    label: str = ""


NO_FIELDS = Fields()


class Example(NamedTuple):
    line: int
    text: str
    label: str = ""  # Empty if there is none, or none was asked for.
    fields: Mapping[str, Any] | None = None  # All of a record's.
    found: Fields = NO_FIELDS  # Those that the text and the label were read from.
    file: str = ""  # Its name, if it is one of several or in a folder.


def read_inputs(
    source: Source, text_field: str = "", usual: str = "", encoding: str = ""
) -> Iterator[str]:
    """One string for each line of text, blank ones too, or for each record. "-" is stdin.

    Args:
      source: A file, a folder or a glob, or several.
      text_field: The field that holds the text, or its number. Unset, it is found if it is plain.
      usual: A model's field, which is taken if it is there and no other is set.
      encoding: That of a file that is not Unicode.
    """
    return (text for _, text in read_named_inputs(source, text_field, usual, encoding))


def read_named_inputs(
    source: Source, text_field: str = "", usual: str = "", encoding: str = ""
) -> Iterator[tuple[str, str]]:
    """`read_inputs`, each after its file's name if that is in a folder or an archive."""
    named = ((f.name if f.file.gathered else "", f) for f in open_inputs(source, encoding))
    texts = ((name, text) for name, f in named for text in _texts(f, text_field, usual))
    return _not_empty(texts, source)


def read_inputs_with_fields(
    source: Source, text_field: str = "", usual: str = ""
) -> Iterator[tuple[str, dict[str, Any]]]:
    """`read_inputs`, each with the other fields of its record, and its `file` if in a folder."""

    def rows(opened: Input) -> Iterator[tuple[str, dict[str, Any]]]:
        named = {"file": opened.name} if opened.file.gathered else {}
        if not (table := _text_table(opened, text_field, usual, narrow=False)):
            return ((line, named) for line in opened)
        field, *_ = table.resolve()
        return (
            (table.text(r, field), named | {k: v for k, v in r.fields.items() if k != field})
            for r in table
        )

    return _not_empty((row for opened in open_inputs(source) for row in rows(opened)), source)


def holds_records(file: File, text_field: str) -> bool:
    """Whether the name says so, or a field was asked for and the text begins like JSON."""
    return file.format != "text" or (bool(text_field) and begins_as_json(Input(file)))


def record_texts(file: File, text_field: str) -> Iterator[str]:
    roles = TEXT.given(text_field), LABEL.optional()
    return _field_texts(open_records(Input(file), *roles, narrow=True))


def read_targets(source: Source, field: str = "", encoding: str = "") -> list[str]:
    """What goes with each line or record of another file: its label, answer or translation."""
    role = Role("target", "label_field", ("text",), (bool, *TEXT.tests), asked=field)
    targets: list[str] = []
    for file in find_inputs(source, encoding):
        opened = Input(file)
        is_text = not holds_records(file, field) if not file.is_pipe else not begins_as_json(opened)
        targets += opened if is_text else _field_texts(open_records(opened, role))
    return list(_not_empty(iter(targets), source))


def align(
    rows: list[Item], texts: Sequence[str], targets: list[str]
) -> tuple[list[Item], list[str]]:
    """The `rows`, which hold `texts`, and their `targets`, less the blank end of the longer."""
    common = min(len(rows), len(targets))
    if "".join([*texts[common:], *targets[common:]]).strip():
        return rows, targets
    return rows[:common], targets[:common]


def read_examples(
    source: Source,
    asked: Fields = NO_FIELDS,
    usual: Fields = NO_FIELDS,
    labels: Literal["needed", "optional", "unread"] = "unread",
    known: Sequence[str] = (),
    whole_files: bool = False,
    encoding: str = "",
    pairs: bool = False,
    role: Role = LABEL,
    several: bool = False,
) -> Iterator[Example]:
    """The rows of a table or of JSON, lines as `label ||| text` or fastText's, or labelled folders.

    Args:
      source: A file, a folder or a glob, or several. "-" is standard input.
      asked: The fields that the user named.
      usual: A model's fields, which are taken if they are there and no others are set.
      labels: Unless they are "needed", plain text will do, and its blank lines are rows too.
      known: A model's labels. If they are numbers, so are those of Parquet that names its own.
      whole_files: Whether a file of plain text in a folder or an archive is one text.
      encoding: That of a file that is not Unicode.
      pairs: Whether a text may be `TwoTexts`: of the fields "FIRST,SECOND", or of `PAIR_NAMES`.
      role: How the field of the labels is found.
      several: Whether a row may have several labels. They get `BETWEEN_LABELS`.
    """
    label, most = role.given(asked.label, usual.label), math.inf if several else 1
    label = label if labels == "needed" else label.optional(by_name_only=labels == "unread")
    roles = [TEXT.given(asked.text, usual.text), label]
    if pairs and two_fields(asked.text or usual.text):
        names = zip(*(two_fields(field.text) or ("", "") for field in (asked, usual)), strict=True)
        roles = [
            *(side.given(*own) for side, own in zip((_FIRST, _SECOND), names, strict=True)),
            label,
        ]
    files = find_inputs(source, encoding)
    if labels != "unread" and _are_in_class_folders(files, roles):
        return _folder_examples(files, shown(source))

    def examples(file: File) -> Iterator[Example]:
        opened, name = Input(file), str(file) if file.gathered or len(files) > 1 else ""
        if split := _line_format(opened):
            return _line_examples(opened, split, labels != "unread", name, most)
        may_pair = pairs and len(roles) == 2 and not (asked.text or file.reading.former)
        # Roles that are not needed only help to find the header.
        hints = [_FIRST.optional(), _SECOND.optional()] if may_pair else []
        if table := open_table(opened, *roles, *hints):
            named = (both for both in PAIR_NAMES if hints and len(table.present(both)) == 2)
            own = roles
            if (both := next(named, None)) and not table.find(usual.text):
                own = [_FIRST.given("", both[0]), _SECOND.given("", both[1]), label]
            return _record_examples(table, own, labels != "unread", known, name, most)
        require(
            labels != "needed" or opened.is_blank(),
            f"{file}, line 1: found no labels. Write each line as 'label ||| text' or as "
            "'__label__NAME text', or give a table, JSON, or a folder of texts for each class.",
        )
        if whole_files and file.gathered:
            return iter([Example(1, "".join(opened.text()).strip(), file=name)])
        if opened.is_blank():
            return iter(())
        return _line_examples(opened, lambda line: ([], line), False, name, most)

    return _not_empty((example for file in files for example in examples(file)), source)


def two_fields(text_field: str) -> tuple[str, ...]:
    """Those of "FIRST,SECOND", or none. A comma with a space after it is part of one name."""
    both = re.fullmatch(r"([^,]+),([^, ][^,]*)", text_field)
    return both.groups() if both else ()


def empty(name: str) -> UserError:
    return UserError(f"{name} is empty, or every text in it is blank. Give a file that holds text.")


def _not_empty(items: Iterator[Item], source: Source) -> Iterator[Item]:
    first = next(items, None)
    if first is None:
        raise empty(shown(source))
    yield first
    yield from items


def _texts(opened: Input, text_field: str, usual: str) -> Iterable[str]:
    table = _text_table(opened, text_field, usual, narrow=True)
    return _field_texts(table) if table else opened


def _text_table(opened: Input, text_field: str, usual: str, narrow: bool) -> Table | None:
    # A file is read as a corpus reads it, so that `lm score` and `lm eval` agree.
    if not (opened.file.is_pipe or holds_records(opened.file, text_field or usual)):
        return None
    return open_table(opened, TEXT.given(text_field, usual), LABEL.optional(), narrow=narrow)


def _field_texts(table: Table) -> Iterator[str]:
    field, *_ = table.resolve()
    return (table.text(record, field) for record in table)


def _line_format(opened: Input) -> Callable[[str], tuple[list[str], str]] | None:
    if opened.file.format == "text" and not begins_as_json(opened):
        sample = [line for line in opened.sample()[:100] if line.strip()]
        for sign, split in ((_MARK, _split_marks), (_BARS, _split_bars)):
            if 2 * sum(sign in line for line in sample) > len(sample):
                return split
    return None


def _split_bars(line: str) -> tuple[list[str], str]:
    label, bars, text = line.partition(_BARS)
    return ([label], text.strip()) if bars else ([], line)


def _split_marks(line: str) -> tuple[list[str], str]:
    return _MARKED.findall(line), _MARKED.sub("", line).strip()


def _line_examples(
    opened: Input,
    split: Callable[[str], tuple[list[str], str]],
    labelled: bool,
    name: str,
    most: float,
) -> Iterator[Example]:
    for number, line in enumerate(opened, 1):
        labels, text = split(line := line.lstrip("\ufeff"))
        if not labelled:
            yield Example(number, text, file=name)
        elif line.strip():
            yield Example(
                number,
                text,
                BETWEEN_LABELS.join(_labels(labels, opened.name, number, most)),
                file=name,
            )


def _record_examples(
    table: Table,
    roles: Sequence[Role],
    labelled: bool,
    known: Sequence[str],
    name: str,
    most: float,
) -> Iterator[Example]:
    if labelled:
        table.ahead()  # In a sorted file, the first rows have but one label.
    *texts, label = table.resolve(*roles)
    found = Fields(",".join(texts), label if labelled else "")
    declared = table.declared.get(label, ())
    names = {str(index): _clean_label(each) for index, each in enumerate(declared)}
    if declared and known and set(known) <= {*names, "-1"} and not set(known) <= set(declared):
        names = {}  # The model has learned the numbers.
    names |= {"-1": ""} if declared and "-1" not in known else {}
    for record in table:
        value = record.fields.get(found.label) if found.label else None
        own = _labels(value if isinstance(value, list) else [value], table.name, record.line, most)
        label = BETWEEN_LABELS.join(names.get(each, each) for each in own)
        words = [table.text(record, field, clean_label) for field in texts]
        text = TwoTexts(*words) if len(words) == 2 else words[0]
        yield Example(record.line, text, label, record.fields, found, name)


def _labels(values: list[Any], name: str, line: int, most: float) -> list[str]:
    if any(isinstance(value, list | dict) for value in values) and most > 1:
        raise UserError(f"{name}, line {line}: {str(values)[:80]} is no list of labels. Give one.")
    if len(values) > most or (values and isinstance(values[0], list | dict)):
        raise UserError(
            f"{name}, line {line}: the row has several labels, {str(values)[:80]}, and a "
            "classifier gives one. Keep one, or use --config=multilabel."
        )
    return list(map(_clean_label, values))


def _are_in_class_folders(files: Sequence[File], roles: Sequence[Role]) -> bool:
    """Whether the files in subfolders hold plain text, and so have no labels of their own."""
    nested = [file for file in files if file.folders]
    sample = map(Input, nested[:: len(nested) // 9 + 1])
    return mostly(lambda o: not _line_format(o) and format_of(o, roles) == "text")(list(sample))


def _folder_examples(files: Sequence[File], name: str) -> Iterator[Example]:
    """Each file is a text, and its folder is its label."""
    depth = max(len(file.folders) for file in files)
    kept = [file for file in files if len(file.folders) == depth]
    parents = sorted({"/".join(file.folders[:-1]) for file in kept})
    require(
        len(parents) == 1,
        f"{name} has folders within {' and '.join(parents[:3])}, so cannot tell which of them are "
        f"the classes. Give the folder right above the classes, such as {name}/{parents[-1]}.",
    )
    if beside := [file for file in files if len(file.folders) < depth]:
        warn_once(f"Left out {len(beside)} file(s) in no class's folder, such as {beside[0]}.")
    for file in kept:
        text = "".join(Input(file).text()).strip()
        yield Example(1, text, _clean_label(file.folders[-1]), file=str(file))
