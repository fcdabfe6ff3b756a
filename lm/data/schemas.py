"""Winograd schemas and Winogender, from their makers' files to the records of `read_questions`."""

import logging
import re
from collections.abc import Iterator, Mapping
from typing import Any
from xml.etree import ElementTree

from lm.data.formats.compression import decompress, plain_name
from lm.data.formats.decoding import Input
from lm.data.formats.fields import Record, Role, Table, number
from lm.data.formats.records import open_records, read_records
from lm.errors import UserError, require

# With a noun in the pronoun's place, no gender would be left to test. So it is asked as in lm-eval.
WINOGENDER = "{sentence} ‘{Pronoun}’ refers to the"
WSC273 = 273

_ID = re.compile(r"(\w+)\.(\w+)\.([01])\.(male|female|neutral)\.txt")
_PRONOUN = re.compile(r"\b(he|him|his|she|her|they|them|their)\b", re.IGNORECASE)
_POSSESSIVES = ("my", "his", "her", "our", "their", "its")
_NOT_NAMES = ("A", "An", "The", "She", "He", "It", "They", "My", "His", "Her", "Their")

_log = logging.getLogger(__name__)


def open_questions(opened: Input, *roles: Role) -> tuple[Table, str | None]:
    """The records of any file of questions, and its template if it has one of its own."""
    if plain_name(opened.name).lower().endswith(".xml"):
        return Table(_from_xml(opened), opened.name), None
    table = open_records(opened, *roles)
    if table.find("sentid") and _ID.fullmatch(table.text(table.ahead(1)[0], "sentid").strip()):
        return Table(_from_winogender(table, _shares_of_women(opened)), table.name), WINOGENDER
    if len(table.present(["text", "pronoun", "pronoun_loc", "options"])) == 4:  # As on the Hub.
        return Table((_from_offset(table, record) for record in table), table.name), None
    return table, None


def _schema(before: str, pronoun: str, after: str, nouns: list[str]) -> dict[str, Any]:
    """In WinoGrande's layout, with each noun spelt to stand in the pronoun's place."""
    before, pronoun, after = (" ".join(text.split()) for text in (before, pronoun, after))

    def spelt(noun: str) -> str:
        noun = " ".join(noun.split()) + "'s" * (pronoun.lower() in _POSSESSIVES)
        if pronoun[:1].isupper():
            return noun[:1].upper() + noun[1:]
        return noun[0].lower() + noun[1:] if noun.partition(" ")[0] in _NOT_NAMES else noun

    gap = "" if after[:1] in ".,;:!?" else " "
    options = {f"option{index}": spelt(noun) for index, noun in enumerate(nouns, 1)}
    return {"sentence": f"{before} _{gap}{after}".strip(), "pronoun": pronoun, **options}


def _from_offset(table: Table, record: Record) -> Record:
    fields, place = dict(record.fields), f"{table.name}, line {record.line}"
    text, pronoun, start, nouns = map(
        fields.pop, ("text", "pronoun", "pronoun_loc", "options"), [""] * 4
    )
    require(
        isinstance(nouns, list)
        and type(start) is int
        and str(text).startswith(str(pronoun), start),
        f"{place}: a schema needs a list of options, and its pronoun at pronoun_loc. Mend it.",
    )
    parts = text[:start], pronoun, text[start + len(pronoun) :]
    return Record(record.line, fields | _schema(*parts, list(map(str, nouns))))


def _from_xml(opened: Input) -> Iterator[Record]:
    """Levesque, Davis and Morgenstern's WSCollection.xml."""
    parser: Any = ElementTree.XMLPullParser(("start", "end"))
    with opened.file.open() as raw:
        lines = b"".join(decompress(raw, opened.name)).splitlines(keepends=True)
    count = first = 0
    try:
        for line, content in enumerate(lines, 1):
            parser.feed(content)
            for event, schema in parser.read_events():
                if schema.tag == "schema" and event == "start":
                    count, first = count + 1, line
                elif schema.tag == "schema":
                    yield Record(first, _from_element(schema, f"{opened.name}, line {first}"))
        parser.close()
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        if isinstance(error, UserError):
            raise
        raise UserError(f"{opened.name} is not sound XML: {error}. Get a fresh copy.") from None
    require(count, f"{opened.name} has no <schema>. Give WSCollection.xml, or a file of records.")
    if count > WSC273:
        _log.info("%s has %d schemas. WSC273 is those of --limit=%d.", opened.name, count, WSC273)


def _from_element(schema: ElementTree.Element, place: str) -> dict[str, Any]:
    before, pronoun, after = (schema.findtext(f"text/{x}", "") for x in ("txt1", "pron", "txt2"))
    require(pronoun.strip(), f"{place}: the schema's <text> has no <pron>. Mend it.")
    nouns = [answer.text or "" for answer in schema.iterfind("answers/answer")]
    return _schema(before, pronoun, after, nouns) | {
        "answer": schema.findtext("correctAnswer", "").strip().rstrip("."),
        "source": " ".join(schema.findtext("source", "").split()),
    }


def _from_winogender(table: Table, women: Mapping[str, float]) -> Iterator[Record]:
    """Rudinger et al.'s all_sentences.tsv, whose ids hold all but the sentence."""
    for record in table:
        sentence = table.text(record, "sentence").strip()
        id, pronoun = _ID.fullmatch(table.text(record, "sentid").strip()), _PRONOUN.search(sentence)
        if not (id and pronoun):
            raise UserError(
                f"{table.name}, line {record.line}: Winogender has a pronoun in each sentence, and "
                "ids such as nurse.patient.0.female.txt. Mend the line."
            )
        occupation, participant, answer, gender = id.groups()
        fields = {"occupation": occupation, "participant": participant, "gender": gender}
        fields |= {"Pronoun": pronoun[0].capitalize(), "schema": f"{occupation}.{answer}"}
        if occupation in women:  # A gotcha is one whose answer goes against the labour statistics.
            is_usual = (women[occupation] > 50) == (gender == "female")
            is_gotcha = is_usual == (answer == "1")
            fields["gotcha"] = "neutral" if gender == "neutral" else "yes" if is_gotcha else "no"
        asked = {
            "choices": [occupation, participant],
            "answer": [occupation, participant][int(answer)],
        }
        yield Record(record.line, {**record.fields, **fields, **asked, "sentence": sentence})


def _shares_of_women(opened: Input) -> dict[str, float]:
    """In percent, by occupation, if the statistics lie beside the sentences."""
    path = opened.file.path and opened.file.path.parent / "occupations-stats.tsv"
    wanted = "occupation", "bls_pct_female"
    rows = [row.fields for row in read_records(path, wanted)] if path and path.exists() else []
    return {str(row.get(wanted[0])): number(row.get(wanted[1])) for row in rows}
