"""What a tagger or a parser is given: CoNLL, or a sentence in each line or record, as words."""

import functools
import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator

from lm.data.formats.compression import plain_name
from lm.data.formats.conll import CONLLU, NO_TAG, Conll
from lm.data.formats.decoding import Input
from lm.data.formats.fields import Role
from lm.data.formats.records import open_table
from lm.data.formats.texts import empty
from lm.data.tagged import first_words, holds_sentences, listed
from lm.errors import require
from lm.metrics.entities import OUTSIDE

FORMATS = ("auto", "conll", "text", "words")

_CONLL_SUFFIX = re.compile(r".*\.(conll\w*|bio|bioes|iob[12]?)", re.IGNORECASE)
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"  # Kana and Chinese.
_RUN = re.compile(f"[{_UNSPACED}\u0e00-\u0eff]+")  # Or Thai or Lao.
_LONGEST_WORD = 4  # Of Chinese, but for a few.
_CLITIC = re.compile(r"(?<=\w)(n['’]t|['’](?:s|m|d|re|ve|ll))$", re.IGNORECASE)


def is_conll(opened: Input, labels: Collection[str], words: Role) -> bool:
    """`labels`, a model's tags, help to tell columns from short lines."""
    if _CONLL_SUFFIX.fullmatch(plain_name(opened.name)):
        return True
    if holds_sentences(opened, words):
        return False
    lines = first_words(opened)
    rows = [line.split() for line in lines]
    tabbed = sum("\t" in line.strip() and len(line.split("\t")[0].split()) < 3 for line in lines)
    # Some tags are punctuation, which ends a line of prose too.
    tags = {NO_TAG, OUTSIDE, *(label for label in labels if label[0].isalnum())}
    tagged = sum(len(row) > 1 and row[-1] in tags for row in rows)
    if 2 * max(tabbed, tagged) > len(rows):
        return True
    breaks = "\n".join(map(str.strip, opened.sample())).strip().count("\n\n")
    widths = set(map(len, rows))
    # A few lines of prose may have one width by chance, but that width is seldom 1.
    is_even = widths == {1} or (len(widths) == 1 and len(rows) >= 20 and breaks > 1)
    return is_even and 0 < breaks < len(rows) - 1


def read_sentences(
    opened: Input, words: Role, format: str = "auto", unit: str = ""
) -> Iterator[list[str]]:
    """The words of each line or record, as it arrives. "words" splits at white space alone."""

    def split(text: str) -> list[str]:
        return text.split() if format == "words" else split_words(text, unit)

    is_plain = format != "auto" and opened.file.format == "tsv" and not words.asked
    if is_plain or not (table := open_table(opened, words)):
        if opened.is_blank():
            raise empty(opened.name)
        yield from map(split, opened)
        return
    if not table.ahead(1):
        raise empty(opened.name)
    [field] = table.resolve()
    for record in table:
        found = listed(record.fields.get(field))
        yield split(table.text(record, field)) if found is None else list(map(str, found))


def column_for_tags(file: Conll, labels: Collection[str], usual: str = "") -> int | None:
    """The column `usual`, or else the default, if it holds such tags as `labels` or blanks.

    None asks for a new one, so that no other annotation is overwritten.
    """
    numbers = [str(number + 1) for number in range(len(file.names))]
    column = file.tag_column(usual if usual.lower() in (*file.names, *numbers) else "", labels)
    fits = [cell in labels or cell == NO_TAG for cells in file.cells(column) for cell in cells]
    if file.names == CONLLU:
        require(
            any(fits),
            f"The column {CONLLU[column]} of {file.name} holds other tags than this model's, and "
            "CoNLL-U has no room for more. Use --json, or name one to overwrite: --label_field.",
        )
        return column
    return column if 2 * sum(fits) > len(fits) and column != file.word_column() else None


def find_unit(words: Iterable[str]) -> str:
    """What a model that learns these words expects, where that is not what `split_words` does.

    "characters" if each is one character, and "spaces" for Chinese, say, that was cut into words.
    """
    words = list(words)
    runs = list(filter(_RUN.fullmatch, words))
    if 100 * sum(len(word) > 1 for word in words) < len(words):
        return "characters"
    return "spaces" if 10 * sum(len(run) > 1 for run in runs) > len(runs) > len(words) / 2 else ""


def split_words(text: str, unit: str = "") -> list[str]:
    """Cuts off punctuation and English clitics, as treebanks do, and cuts Chinese into characters.

    A text that ends in a mark by itself has been cut already, so its words keep their full stops.
    """
    chunks = text.split()
    if unit == "characters":
        return list("".join(chunks))
    require(
        unit != "spaces"
        or len(chunks) > 1
        or max(map(len, _RUN.findall(text)), default=0) <= _LONGEST_WORD,
        f"This model was trained on words, and {text.strip()[:40]!r} has no spaces between them. "
        "Put them in, or if it is one word, pass --format=words.",
    )
    is_cut = bool(chunks) and not chunks[-1].strip(".!?")
    found = _word(unit != "spaces", is_cut).findall(text)
    return [part for word in found for part in _CLITIC.split(word) if part]


@functools.cache
def _word(by_character: bool, is_cut: bool) -> re.Pattern[str]:
    # `\w` lacks the combining marks, which are the vowels of Hindi and Thai.
    marks = "".join(c for c in map(chr, range(0x300, 0x2000)) if unicodedata.category(c)[0] == "M")
    letters = f"(?:[^\\W_{_UNSPACED * by_character}]|[{marks}\u00ad\u200c\u200d])+"
    stop = r"(?:\.(?!\S))?" if is_cut else ""
    return re.compile(
        rf"""(?:https?://|www\.)[!-~]*[\w/] | [\w.+-]{{1,64}}@[\w-]+(?:\.[\w-]+)+  # Addresses.
        | (?<!\S)(?:[:;][-']?[()DPp] | -[LR][RSC]B- | ['’](?i:s|m|d|re|ve|ll) | ``|'')(?!\S)
        | (?: [A-Za-z]{{1,2}}(?:\.[A-Za-z]{{1,2}})+ | [A-Z]
            | Mrs?|Ms|Dr|Prof|St|Jr|Inc|Corp|Ltd|vs|etc ) \.(?![\w.])
        | (?:[dlL]|qu|[dn]ell|all)['’](?=[A-ZÀ-Ý])  # As in l'Italie.
        | (?:(?<!\w)[@\#])? {letters}
          (?: (?:[-_&'’] | \.(?=[a-z\d]) | (?<=\d)[,:/](?=\d)) {letters} )*
          {stop}
        | [.!?]+ | -+ | \S[\ufe0f\U0001f3fb-\U0001f3ff]*""",
        re.VERBOSE,
    )
