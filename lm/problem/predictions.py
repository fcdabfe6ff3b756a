"""A file of another tool's predictions, as one side of a comparison."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar

from lm import storage
from lm.data.formats.decoding import Input
from lm.data.formats.fields import Role, Table, as_text
from lm.data.formats.files import find_inputs
from lm.data.formats.records import begins_as_json, open_records
from lm.data.formats.vector_files import holds_vectors
from lm.errors import require

_PREDICTION = Role(
    "prediction",
    "the header",
    (
        "predicted prediction predictions pred y_pred predicted_label hypothesis",
        "translation summary output value",
        "label labels",
    ),
    needed=False,
)


@dataclasses.dataclass(frozen=True)
class Written:
    """A line or a record for each example, in their order."""

    kind: ClassVar[str] = "file of predictions"
    parameters: ClassVar = None

    name: str

    def read(self, texts: Sequence[str], data: str, is_text: bool = False) -> tuple[list, list]:
        """The prediction for each of the `texts` of `data`, and the line that it is on.

        Records that repeat the texts are matched by them, in any order. Of a line, only what comes
        before a tab counts, unless a prediction `is_text`.
        """
        opened = Input(find_inputs(self.name)[0])
        if opened.file.format != "text" or begins_as_json(opened):
            rows = self._records(open_records(opened, _PREDICTION), texts)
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

    def _records(self, table: Table, texts: Sequence[str]) -> list[tuple[str, int]]:
        records, names = table.ahead(), table.names
        field = next(iter(table.present(_PREDICTION.all_names) or names[: len(names) == 1]), "")
        require(
            field or not records,
            f"{self.name}: cannot tell which of {', '.join(names[:10])} holds the predictions. "
            "Name that field 'prediction'.",
        )

        def cell(value: Any, line: int) -> tuple[str, int]:
            place = f"{self.name}, line {line}"
            return repr(value) if isinstance(value, list) else as_text(value, place), line

        rows = [cell(record.fields.get(field), record.line) for record in records]
        for name in (name for name in names if name != field):
            own = collections.defaultdict[str, list](list)
            for record, row in zip(records, rows, strict=True):
                own[str(record.fields.get(name)).strip()].append(row)
            if all(text.strip() in own for text in texts):
                copies = (own[text.strip()] for text in texts)
                return [each.pop(0) if each[1:] else each[0] for each in copies]
        return rows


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
