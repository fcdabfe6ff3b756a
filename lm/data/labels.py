"""Labels as people write them: several spellings of one class become one."""

import collections
import logging
import math
import re
import unicodedata
from collections.abc import Iterable, Sequence

_INVISIBLE = dict.fromkeys(map(ord, "\u200b\u200e\u200f\u2060\ufeff"))
_WHOLE = re.compile(r"\+?(-?\d+)(?:\.0*|,00?)?(?:[eE]\+00)?")
_NUMBER = re.compile(r"-?\d+(?:\.\d+)?")
# No label, if all others are numbers. The last is a spreadsheet's error, such as #N/A or #DIV/0!.
_MISSING = re.compile(r"n/?a|nan|null|none|#[\w/]+[!?]?", re.IGNORECASE)

_log = logging.getLogger(__name__)


def clean_label(value: str | float | None) -> str:
    """With no stray spaces, and 1.0 as 1. A label that is missing is empty."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    text = str(value).lower() if isinstance(value, bool) else str(value)
    text = text.encode(errors="replace").decode().translate(_INVISIBLE)
    text = " ".join(unicodedata.normalize("NFKC", text).split())
    whole = _WHOLE.fullmatch(text.replace("\u2212", "-"))
    return whole[1] if whole else text


def in_order(labels: Iterable[str]) -> list[str]:
    """Each once: numbers by their value, and then the others."""
    return sorted(set(labels), key=lambda x: (float(x) if _NUMBER.fullmatch(x) else math.inf, x))


def unify(labels: Sequence[str], known: Sequence[str], name: str) -> list[str]:
    """Spells each label as in `known`, or else as it is most often, whatever its letter case."""
    counts = collections.Counter(filter(None, labels))
    usual: dict[str, str] = {}
    for label in [*known, *sorted(counts, key=lambda label: (-counts[label], label))]:
        usual.setdefault(_fold(label), label)
    changes = {x: usual[_fold(x)] for x in counts if x not in known and usual[_fold(x)] != x}
    words = [label for label in counts if not _NUMBER.fullmatch(label)]
    if len(words) < len(counts) - 1 and all(map(_MISSING.fullmatch, words)):
        changes = {word: "" for word in words if word not in known}
    # Data sets often number the classes that an imported model names.
    numbered = {str(index): label for index, label in enumerate(known)}
    if set(counts) == set(numbered) and not any(map(_NUMBER.fullmatch, known)):
        changes = numbered
    if changes:
        shown = (f"{a!r} as {repr(b) if b else 'missing'}" for a, b in list(changes.items())[:10])
        _log.warning("Reading labels of %s: %s.", name, ", ".join(shown))
    return [changes.get(label, label) for label in labels]


def _fold(label: str) -> str:
    return label.casefold() if len(label) > 1 else label  # The classes A and a may well differ.
