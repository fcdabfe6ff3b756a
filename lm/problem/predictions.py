"""A file of another tool's predictions, as one side of a comparison."""

import collections
import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

from lm import storage
from lm.data.formats.decoding import Input
from lm.data.formats.fields import Role, Table, as_text, field_key
from lm.data.formats.files import find_inputs
from lm.data.formats.records import begins_as_json, open_records
from lm.data.formats.vector_files import holds_vectors
from lm.data.labels import clean_label
from lm.errors import require
from lm.text.tokenizer import TwoTexts

_PREDICTION = Role(
    "prediction",
    "the header",
    (
        "predicted prediction predictions pred y_pred predicted_label",
        "hypothesis translation summary output value",
        "label labels",
    ),
    needed=False,
)
_PRED = re.compile(r"(?<![a-z])pred(s|icted|ictions?)?(?![a-z])", re.IGNORECASE)
_BESIDE = {"id", "file", "probabilities", "words", "score"}  # No other predictions.

Row = tuple[str, int]  # A prediction and its line.


@dataclasses.dataclass(frozen=True)
class Written:
    """A line or a record for each example, in their order."""

    kind: ClassVar[str] = "file of predictions"
    parameters: ClassVar = None

    name: str

    def read(
        self,
        texts: Sequence[str],
        answers: Sequence[str],
        data: str,
        is_text: bool = False,
        ids: Callable[[], Mapping[str, str]] = dict,
    ) -> tuple[list, list]:
        """The prediction for each of the `texts` of `data`, and the line that it is on.

        Records that repeat the texts, or their `ids`, are matched by them in any order. Of a line,
        only what comes before a tab counts, unless a prediction `is_text`.
        """
        opened = Input(find_inputs(self.name)[0])
        if opened.file.format != "text" or begins_as_json(opened):
            rows = self._records(open_records(opened, _PREDICTION), texts, answers, ids)
        else:
            rows = [(x if is_text else x.partition("\t")[0], n) for n, x in enumerate(opened, 1)]
        while len(rows) > len(texts) and not rows[-1][0].strip():
            rows.pop()
        require(
            len(rows) == len(texts),
            f"{self.name} has {len(rows):,} predictions, and {data} has {len(texts):,} examples "
            "with an answer. Give one for each, in order, or give records that have the texts too.",
        )
        return [row[0] for row in rows], [row[1] for row in rows]

    def _records(
        self,
        table: Table,
        texts: Sequence[str],
        answers: Sequence[str],
        ids: Callable[[], Mapping[str, str]],
    ) -> list[Row]:
        records, names = table.ahead(), table.names
        named = table.present(_PREDICTION.names[0].split())
        plain = named or list(filter(_PRED.search, names))
        usual = plain or table.present(_PREDICTION.all_names) or names[: len(names) == 1]
        field = next(iter(usual), "")
        doubt = (
            f"{self.name}: cannot tell which of {', '.join(names[:10])} holds the predictions. "
            "Name that field 'prediction'."
        )
        is_tied = len(plain) > 1 and not named
        require((field and not is_tied) or not records, doubt)

        def cell(value: Any, line: int) -> Row:
            place = f"{self.name}, line {line}"
            return repr(value) if isinstance(value, list) else as_text(value, place), line

        rows = [cell(record.fields.get(field), record.line) for record in records]
        others = [name for name in names if name != field]
        columns = [[_key(record.fields.get(name)) for record in records] for name in others]
        if name := table.find("id"):
            columns += _by_id(ids(), [clean_label(record.fields.get(name)) for record in records])
        rows = self._matched(rows, columns, texts)
        # A copy of the data with a column added still has the true answers, under a usual name.
        if not plain and [_words(row[0]) for row in rows] == list(map(_words, answers)):
            known = {_key(part) for text in texts for part in _parts(text)}
            rivals = (x for x, own in zip(others, columns, strict=False) if known.isdisjoint(own))
            require(set(map(field_key, rivals)) <= _BESIDE, doubt)
        return rows

    def _matched(
        self, rows: list[Row], columns: list[list[str]], texts: Sequence[str]
    ) -> list[Row]:
        """In the order of `texts`, if `columns` have them."""
        sides = [list(map(_key, side)) for side in zip(*map(_parts, texts), strict=True)]
        found = [max(columns, key=lambda x: len({*x} & {*side}), default=[]) for side in sides]
        wanted, keys = list(zip(*sides, strict=True)), list(zip(*found, strict=True))
        own = collections.defaultdict[tuple, list[Row]](list)
        for key, row in zip(keys, rows, strict=False):
            own[key].append(row)
        if lost := [text for text, key in zip(texts, wanted, strict=True) if key not in own]:
            # Another tool may have cleaned the texts. Those that are left must then be in place.
            places = [key == other for key, other in zip(wanted, keys, strict=False) if key in own]
            require(
                len(places) < 2 or all(places),
                f"{self.name} is not in the order of the data, and lacks the text "
                f"{lost[0][:40]!r}. Give a record for each example, with its text unchanged.",
            )
            return rows
        for key, count in collections.Counter(wanted).items():
            require(
                len(own[key]) == count or len({row[0] for row in own[key]}) == 1,
                f"{self.name}, line {own[key][-1][1]}: its text has other predictions too. Give "
                "one record for each example, with several labels in one cell.",
            )
        return [own[key].pop(0) if own[key][1:] else own[key][0] for key in wanted]


def _parts(text: str) -> tuple[str, ...]:
    return (text.first, text.second) if isinstance(text, TwoTexts) else (text,)


def _key(value: Any) -> str:
    return clean_label(value).lstrip("'")  # A spreadsheet's guard against formulas.


def _words(cell: str) -> list[str]:
    return sorted(re.findall(r"-?\w+", _key(cell)))


def _by_id(texts: Mapping[str, str], ids: Sequence[str]) -> list[list[str]]:
    """The texts of these `ids` as columns, if all are known."""
    parts = [_parts(texts[each]) for each in ids] if texts.keys() >= set(ids) else []
    return [list(map(_key, side)) for side in zip(*parts, strict=True)]


def holds_predictions(path: storage.PathLike) -> bool:
    """Whether it is a file, and no model in ARPA's or word2vec's format."""
    if str(path).startswith(storage.HUB) or not storage.is_file(path):
        return False
    if {".arpa", ".bin", ".binary", ".vec"} & set(storage.as_path(path).suffixes):
        return False
    file = find_inputs(path)[0]
    if file.format != "text" or file.is_pipe:
        return True
    return not (holds_vectors(path) or "\\data\\" in map(str.strip, Input(file).sample()))
