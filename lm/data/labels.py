"""Labels as people write them. Spellings that are plainly one become one, and doubt is refused."""

import collections
import csv
import logging
import math
import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from lm.errors import UserError, require

_INVISIBLE = dict.fromkeys(map(ord, "\u200b\u200e\u200f\u2060\ufeff"))
_WHOLE = re.compile(r"\+?(-?\d+)(?:\.0*|,00?)?(?:[eE]\+00)?")
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}\.000")  # In much of the world, 1.000 is not 1.
_NUMBER = re.compile(r"-?\d+(?:\.\d+)?")
_REAL = re.compile(r"[-+]?(\d+[.,]?\d*|\.\d+)([eE][-+]?\d+)?%?")
_MISSING = re.compile(r"n/?a|nan|null|none|#[\w/]+[!?]?", re.IGNORECASE)  # Among numbers.
_SPREADSHEET_ERROR = re.compile(r"#(N/A|NAME\?|(DIV/0|NULL|NUM|REF|VALUE|SPILL|CALC)!)|<NA>")
_PERHAPS_MISSING = re.compile(r"(?i:n/?a|n\.a\.|nan|null|#n/?a)|\\N|None|\?")
_MOST_FRACTIONS = 11  # Half stars from 0 to 5 are classes.

_log = logging.getLogger(__name__)


def clean_label(value: str | float | None) -> str:
    """With no stray spaces, and 1.0 as 1. A label that is missing is empty."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    text = str(value).lower() if isinstance(value, bool) else str(value)
    text = text.encode(errors="replace").decode().translate(_INVISIBLE)
    text = " ".join(unicodedata.normalize("NFKC", text).split())
    whole = _WHOLE.fullmatch(text.replace("\u2212", "-"))
    return whole[1] if whole and not _THOUSANDS.fullmatch(text) else text


def is_missing(label: str) -> bool:
    """Whether it says, among numbers, that there is none."""
    return not label or any(
        x.fullmatch(label) for x in (_MISSING, _SPREADSHEET_ERROR, _PERHAPS_MISSING)
    )


def in_order(labels: Iterable[str]) -> list[str]:
    """Each once: numbers by their value, and then the others."""
    return sorted(set(labels), key=lambda x: (float(x) if _NUMBER.fullmatch(x) else math.inf, x))


def unify(
    labels: Sequence[str],
    known: Sequence[str],
    name: str,
    numbered: bool = False,
    merge: bool = False,
) -> list[str]:
    """Spells each label as in `known`, or else as it is most often. One that is missing is "".

    Args:
      labels: Each as `clean_label` gives it.
      known: Labels that stay as they are.
      name: Of the file, for the report.
      numbered: Whether the order of `known` says which number stands for each.
      merge: Whether spellings become one even if they could be different classes.
    """
    counts, kept = collections.Counter(filter(None, labels)), set(known)
    usual: dict[str, str] = {}
    for label in [*known, *sorted(counts, key=lambda label: (-counts[label], label))]:
        usual.setdefault(_fold(label), label)
    has_decimals = all(label == "0" or _THOUSANDS.fullmatch(label) for label in counts)
    changes = {}
    for label in (label for label in counts if label not in kept):
        same = usual[_fold(label)]
        if _NUMBER.fullmatch(label) and (merge or has_decimals):
            changes[label] = same if same in kept else _fold(label)
        elif merge or _are_alike(label, same, side_by_side=same in counts):
            changes[label] = same
    words = [label for label in counts if not _NUMBER.fullmatch(label)]
    if len(words) < len(counts) - 1 and all(map(_MISSING.fullmatch, words)):
        changes |= {word: "" for word in words if word not in kept}
    numbers = {str(index): label for index, label in enumerate(known)}
    if numbered and counts.keys() == numbers.keys() and not any(map(_NUMBER.fullmatch, known)):
        changes = numbers
    return _changed(labels, changes, name)


def settle(
    labels: Sequence[str],
    lines: Sequence[int],
    known: Sequence[str],
    name: str,
    relabel: str = "",
    numbered: bool = False,
) -> list[str]:
    """`unify`, which refuses whatever may not be a class of its own unless `relabel` says.

    That holds any `OLD=NEW`, with commas between, and perhaps "exact" or "merge".
    """
    renamed, words = _parse(relabel)
    labels = [renamed.get(label, label) for label in labels]
    if "exact" in words:
        return labels
    vouched = [label for label in dict.fromkeys(renamed.values()) if label and label not in known]
    errors = filter(_SPREADSHEET_ERROR.fullmatch, set(labels).difference(known, vouched))
    labels = _changed(labels, dict.fromkeys(sorted(errors), ""), name)
    numbered |= all(label == f"LABEL_{index}" for index, label in enumerate(known))
    labels = unify(labels, [*known, *vouched], name, numbered and not renamed, "merge" in words)
    counts = collections.Counter(filter(None, labels))
    for label, cause, remedy in _doubts(counts, known, {*renamed.values()}):
        raise UserError(
            f"{name}, line {lines[labels.index(label)]}: {cause}. {remedy} In training, the "
            "setting is problem.relabel."
        )
    return labels


def _doubts(
    counts: Mapping[str, int], known: Sequence[str], vouched: Collection[str]
) -> Iterator[tuple[str, str, str]]:
    """Each is a label, why it is in doubt, and what settles that."""
    kept = {*known, *vouched}
    new = [label for label in counts if label not in kept]
    exact = "--relabel=exact takes every label as it is written."
    is_real = all(_REAL.fullmatch(x) or _MISSING.fullmatch(x) for x in counts)
    fractions = [x for x in new if _REAL.fullmatch(x) and not re.fullmatch(r"[-+]?\d+", x)]
    if is_real and fractions and len(new) > min(_MOST_FRACTIONS, max(sum(counts.values()) / 2, 4)):
        cause = f"the labels are {len(counts):,} real numbers, such as {fractions[0]}, not classes"
        yield fractions[0], cause, f"Use --config=regress, or check label_field. {exact}"
    are_numbers = ({bool(_NUMBER.fullmatch(label)) for label in side} for side in (counts, known))
    if sorted(map(tuple, are_numbers)) == [(False,), (True,)]:
        theirs, ours = in_order(counts)[:10], known[:10]
        cause = f"the labels are {', '.join(theirs)}, and the model's are {', '.join(ours)}"
        guess = ",".join(f"{label}=LABEL" for label in theirs)
        yield theirs[0], cause, f"Say which is which, with --relabel={guess}."
    for label in _with_several(new, [*counts, *known]):
        cause = f"{label[:80]!r} holds several labels, and a classifier gives one"
        yield label, cause, f"Keep one, or use --config=multilabel. {exact}"
    for label in filter(_PERHAPS_MISSING.fullmatch, new):
        others = [other for other in [*counts, *known] if other != label]
        is_code = label == "NA" and all(re.fullmatch("[A-Z]{2}", other) for other in others)
        if is_code:
            _log.warning("Reading 'NA' as a class, as all are such codes. See --relabel.")
        elif label != "None" or not any(other.istitle() for other in others):
            remedy = f"--relabel={label}= leaves its rows out, and {label}={label} keeps the class."
            yield label, f"{label!r} may be a class, or may mean that there is no label", remedy
    first: dict[str, str] = {}
    for label in [*known, *counts]:
        same = first.setdefault(_fold(label), label)
        if same != label and label not in kept and same not in vouched:
            remedy = f"--relabel=merge, or {label}={same}, makes them one. {exact}"
            yield label, f"{label!r} and {same!r} may be one class or two", remedy


def _with_several(labels: Iterable[str], every: Iterable[str]) -> Iterator[str]:
    """Those whose parts recur in other labels. A comma or a slash is often just part of a name."""

    def parts(label: str) -> list[str]:
        return [part.strip(" '\"") for part in re.split("[;|,/+&]", label.strip("[]{}"))]

    uses = collections.Counter(part for label in set(every) for part in set(parts(label)))
    for label in labels:
        own = list(filter(None, parts(label)))
        test = any if re.search(r"[;|]|^\[.*\]$", label) else all
        if len(own) > 1 and not _REAL.fullmatch(label) and test(uses[part] > 1 for part in own):
            yield label


def _parse(relabel: str) -> tuple[dict[str, str], set[str]]:
    items = [item.strip() for item in next(csv.reader([relabel]), []) if item.strip()]
    words = {item for item in items if "=" not in item}
    require(
        words <= {"exact"} or words <= {"merge"},
        f"relabel holds any OLD=NEW, with commas between, and exact or merge: not {relabel!r}.",
    )
    pairs = (item.rpartition("=") for item in items if "=" in item)
    return {clean_label(old): clean_label(new) for old, _, new in pairs}, words


def _changed(labels: Sequence[str], changes: Mapping[str, str], name: str) -> list[str]:
    shown = [f"{a!r} as {repr(b) if b else 'missing'}" for a, b in changes.items() if a != b]
    if shown:
        _log.warning("Reading labels of %s: %s.", name, ", ".join(shown[:10]))
    return [changes.get(label, label) for label in labels]


def _fold(label: str) -> str:
    if _THOUSANDS.fullmatch(label):
        return label.removesuffix(".000")
    return label.casefold() if len(label) > 1 else label  # The classes A and a may well differ.


def _are_alike(one: str, other: str, side_by_side: bool) -> bool:
    """Whether these are two ways to write one word. In a symbol, such as mW, the case may count."""
    if len(one) > 2 or one.lower() in ("no", "ok"):
        usual = {one.lower(), one.upper(), one.title(), one.capitalize()}
    else:
        usual = set() if side_by_side else {one.lower(), one.upper()}
    return {one, other} <= usual
