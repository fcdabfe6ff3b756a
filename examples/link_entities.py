"""Entity linking: a tagger finds the mentions, and an index of a catalogue gives each one's id.

    python examples/link_entities.py hf:dslim/bert-base-NER catalogue.csv texts.txt

The catalogue has an `id`, a `name` and a `description` for each entity. A mention's candidates are
the entities whose names have all its words, and the rest of its text chooses among them.
"""

import json
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import lm
from lm.classical.bm25 import words_of
from lm.data import read_inputs
from lm.experiment import load_retriever
from lm.metrics.entities import find_entities

CANDIDATES = 1000


def link(catalogue: Any, mention: str, text: str) -> str | None:
    """The id of the entity that is meant, or None if the catalogue lacks it."""
    by_name, in_context = catalogue.search([mention, f"{mention} {text}"], CANDIDATES)
    words = set(words_of(mention))
    candidates = [hit.key for hit in by_name if words <= set(words_of(hit.title or hit.text))]
    fit = {hit.key: hit.score for hit in in_context}
    return max(candidates, key=lambda key: fit.get(key, 0), default=None)


def link_all(tagger: Any, catalogue: Any, texts: Sequence[str]) -> Iterator[list[dict[str, Any]]]:
    for text, (words, tags, _) in zip(texts, lm.predict(tagger, texts), strict=True):
        mentions = [
            (" ".join(words[start:stop]), kind) for kind, start, stop in find_entities(tags)
        ]
        yield [{"mention": m, "kind": kind, "id": link(catalogue, m, text)} for m, kind in mentions]


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    model, entities, inputs = sys.argv[1:]
    retriever = load_retriever("bm25", entities)
    for links in link_all(lm.load(model), retriever, list(read_inputs(inputs))):
        print(json.dumps(links))
