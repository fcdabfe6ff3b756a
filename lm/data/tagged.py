"""Sentences with a tag on each word, held in memory."""

import ast
import contextlib
import dataclasses
import functools
import hashlib
import json
import logging
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

from lm.data.copies import one_spelling, share_of_copies
from lm.data.formats.conll import NO_TAG, parse_conll
from lm.data.formats.decoding import Input, open_inputs
from lm.data.formats.fields import TEXT, Role, Table, mostly
from lm.data.formats.files import Source, shown
from lm.data.formats.records import begins_as_json, format_of, open_records
from lm.data.labels import in_order
from lm.errors import require
from lm.metrics.entities import OUTSIDE, find_scheme, in_scheme, split_tag, standard_tag

WORDS = Role("text", "text_field", ("tokens", "words", *TEXT.names, "token word"), TEXT.tests)
TAGS = Role("tags", "label_field", ("tags labels ner_tags ner upos pos_tags", "tag label"))

Sentence = tuple[list[str], list[str], Sequence[int]]  # The words, their tags and their lines.

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Tagged:
    words: Sequence[Sequence[str]]
    tags: Sequence[Sequence[str]]  # Empty where a word has none.
    name: str = "the sentences"
    first_line: int = 1
    places: Mapping[str, str] = dataclasses.field(default_factory=dict)  # Each tag's first.

    def __post_init__(self) -> None:
        require(
            list(map(len, self.words)) == list(map(len, self.tags)),
            f"{self.name}: the words and the tags differ in number. Give a tag for each word.",
        )

    def __len__(self) -> int:
        return len(self.words)

    @functools.cached_property
    def labels(self) -> list[str]:
        return in_order(tag for tags in self.tags for tag in tags if tag)

    @functools.cached_property
    def scheme(self) -> str:
        """How the tags mark entities, or "" if they do not."""
        return find_scheme([[tag or OUTSIDE for tag in tags] for tags in self.tags])

    @functools.cached_property
    def digest(self) -> str:
        return hashlib.sha256(json.dumps([self.words, self.tags]).encode()).hexdigest()

    def in_scheme(self, scheme: str) -> "Tagged":
        """With any entities written in `scheme`."""
        if not (scheme and self.scheme):
            return self
        if self.scheme == scheme:  # A `0` may have been typed for `O`.
            outside = {t for t in self.labels if t != OUTSIDE == standard_tag(t)}
            mended = [[OUTSIDE if tag in outside else tag for tag in old] for old in self.tags]
            return dataclasses.replace(self, tags=mended) if outside else self
        _log.info("Reading the %s tags of %s as %s.", self.scheme, self.name, scheme)
        tags = []
        for old in self.tags:
            new = in_scheme([tag or OUTSIDE for tag in old], scheme)
            tags.append([was and now for was, now in zip(old, new, strict=True)])
        return dataclasses.replace(self, tags=tags)

    def select(self, rows: Iterable[int]) -> Self:
        rows = list(rows)
        words, tags = ([part[row] for row in rows] for part in (self.words, self.tags))
        return dataclasses.replace(self, words=words, tags=tags)

    @property
    def groups(self) -> list[str]:
        """For each sentence, the text whose copies stay on one side of a split."""
        return ["\n".join(words) for words in self.words]

    def hold_out(self, group_copies: bool = True) -> tuple[Self, Self]:
        """Nine tenths and a tenth, whatever the order. Copies of a sentence stay together."""
        texts = one_spelling(self.groups, group_copies)
        distinct = sorted(set(texts), key=lambda text: (zlib.crc32(text.encode()), text))
        require(
            len(distinct) > 1,
            f"{self.name} has one sentence, so none can be held out. Put a blank line after each "
            "sentence, or set data.valid.",
        )
        held = set(distinct[::10])
        train = self.select(row for row, text in enumerate(texts) if text not in held)
        return train, self.select(row for row, text in enumerate(texts) if text in held)

    def overlap(self, train: "Tagged") -> float:
        return share_of_copies(map(" ".join, train.words), map(" ".join, self.words))

    def require_one_scheme(self, known: Collection[str] = ()) -> None:
        """Among tags that mark entities, refuses one that does not, unless a model knows it."""
        for tag in self.labels if self.scheme else ():
            require(
                split_tag(tag)[0] or tag in known,
                f"{self.places.get(tag, self.name)}: the tag {tag[:40]!r} is not in the "
                f"{self.scheme} scheme of the others, such as O or B-PER. Mend it, or if this is "
                "the wrong column, set label_field.",
            )

    def require_classes(self) -> None:
        require(
            len(self.labels) > 1,
            f"{self.name}, line {self.first_line}: this word and all others have the tag "
            f"{self.labels[0]!r}, and a tagger needs two. Add sentences with another, or check "
            "that label_field names the tags.",
        )


def read_tagged(
    source: Source, text_field: str = "", label_field: str = "", labels: Collection[str] = ()
) -> Tagged:
    """Reads CoNLL, or records that hold lists. Words whose tag is `_` are counted and reported.

    Args:
      source: A file, a folder or a glob.
      text_field: The words' column, by its name or its number from 1. Unset: `form`, or the first.
      label_field: Likewise for the tags. Unset: `upos`, or the last.
      labels: A model's tags, to choose among several columns of tags.
    """
    words, tags, name = [], [], shown(source)
    firsts: dict[str, tuple[str, int]] = {}
    for opened in open_inputs(source):
        roles = WORDS.given(text_field), TAGS.given(label_field)
        if holds_sentences(opened, *roles):
            sentences = _from_records(open_records(opened, *roles))
        else:
            sentences = _from_conll(opened, text_field, label_field, labels)
        for own_words, own_tags, lines in sentences:
            words.append(own_words)
            tags.append(own_tags)
            for tag, line in zip(own_tags, lines, strict=True):
                firsts.setdefault(tag, (opened.name, line))
    places = {tag: f"{file}, line {line}" for tag, (file, line) in firsts.items()}
    require(any(firsts), f"No word of {name} has a tag. Fill them in, or set label_field.")
    if "" in places:
        _log.warning(
            "%d of the %d words have no tag, and serve only as context. The first is in %s.",
            *(sum(own.count("") for own in tags), sum(map(len, tags)), places[""]),
        )
    return Tagged(words, tags, name, next(at[1] for tag, at in firsts.items() if tag), places)


def holds_sentences(opened: Input, *roles: Role) -> bool:
    """Whether it has a record for each sentence, where CoNLL has a line for each word."""
    if opened.file.format in ("json", "parquet", "workbook") or begins_as_json(opened):
        return True
    lines = first_words(opened)
    if mostly(lambda line: "\t" in line)(lines):
        long = mostly(lambda line: any(len(cell.split()) > 2 for cell in line.split("\t")))
        return long(lines[1:]) and format_of(opened, roles) == "tsv"
    return format_of(opened, roles) == "csv"


def first_words(opened: Input) -> list[str]:
    """Its first lines, less blank ones and comments. After a tab, a pipe is given time for two."""
    least, lines = 0, list[str]()
    while len(lines) < 1 + ("\t" in "".join(lines)):
        sample = list(filter(str.strip, opened.sample(least := least + 1)))
        lines = [line for line in sample if line[0] != "#"]
        if len(sample) < least:
            break
    return lines


def listed(value: Any) -> list[Any] | None:
    """A field's list, even one that a table holds as text."""
    if isinstance(value, str) and value.startswith("[") and value.endswith("]"):
        with contextlib.suppress(ValueError, SyntaxError, RecursionError, MemoryError, TypeError):
            value = ast.literal_eval(value)
    return value if isinstance(value, list) else None


def _from_records(table: Table) -> Iterator[Sentence]:
    table.ahead()
    fields, longest = table.resolve(), 0
    names = dict(enumerate(table.declared.get(fields[1], ())))
    for record in table:
        words, tags = (
            table.text(record, field).split() if found is None else found
            for field in fields
            for found in [listed(record.fields.get(field))]
        )
        place = f"{table.name}, line {record.line}"
        require(
            len(words) == len(tags),
            f"{place}: {len(words)} words and {len(tags)} tags. Give a tag for each word.",
        )
        tags = [names.get(tag, tag) if isinstance(tag, int) else tag for tag in tags]
        require(
            all(isinstance(tag, str) for tag in tags),
            f"{place}: the tags are not all names, and numbers do not say which mark entities. "
            "Write them as O, B-PER or NOUN.",
        )
        longest = max(longest, len(words))
        if words:
            yield list(map(str, words)), _filled(tags), [record.line] * len(tags)
    require(
        longest != 1,
        f"{table.name} has one word in each record, and a record is a sentence. For a word on each "
        "line, save it with tabs, and with a blank line after each sentence.",
    )


def _from_conll(
    opened: Input, text_field: str, label_field: str, labels: Collection[str]
) -> Iterator[Sentence]:
    file = parse_conll(list(opened), opened.name)
    column = file.tag_column(label_field, labels, nested=not opened.file.reading.former)
    require(
        column != file.word_column(text_field),
        f"{file.name}, line {file.sentences[0][0].line}: column {column + 1} would be both the "
        "words and their tags. Put a tab and a tag after each word, or set label_field.",
    )
    tags = file.cells(column)
    if file.names[column] not in ("feats", "misc"):  # There `_` is a value: no features.
        tags = list(map(_filled, tags))
    lines = ([row.line for row in rows] for rows in file.sentences)
    return zip(file.words(text_field), tags, lines, strict=True)


def _filled(tags: list[str]) -> list[str]:
    return ["" if tag == NO_TAG else tag for tag in tags]
