"""Word analogies, four words to a line, in the layout of word2vec's `questions-words.txt`."""

from pathlib import PurePath

from lm.data.formats.files import Source, find_inputs, find_regular
from lm.data.text_pairs import content_lines
from lm.errors import require


def holds_analogies(source: Source) -> bool:
    """Whether the first file begins with a `: section` heading, or with four bare words."""
    file = find_regular(source)[0]
    _, line = next(content_lines(file), (0, "")) if file.format == "text" else (0, "")
    words = line.split()
    return line.startswith(":") or (len(words) == 4 and all(map(str.isalpha, words)))


def read_analogies(source: Source) -> dict[str, list[list[str]]]:
    """For each `: section`, its lines of four words: the first is to the second as..."""
    sections: dict[str, list[list[str]]] = {}
    for file in find_inputs(source):
        section = PurePath(str(file)).stem
        for number, line in content_lines(file):
            if line.startswith(":"):
                section = line[1:].strip()
                continue
            require(
                len(line.split()) == 4,
                f"{file}, line {number}: an analogy is four words, such as 'man king woman "
                "queen'. Mend or remove the line.",
            )
            sections.setdefault(section, []).append(line.split())
    return sections
