"""The figures on SQuAD's development set that docs/answering.md gives. `lm data get squad` first.

    python scripts/squad.py extract FOLDER      All 10,570 questions, as `lm eval` scores them.
    python scripts/squad.py open_book FOLDER    Flan-T5 with no passage, BM25's, or the right one.

Each part's answers are kept in FOLDER, so the same command goes on after a stop. With --report it
only scores the parts that are there.
"""

import argparse
import json
import sys
import urllib.parse
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

import lm
from lm import storage
from lm.data.answers import QAExample, read_qa
from lm.data.download import data_path
from lm.metrics import score_answers

Answering = Callable[[Sequence[QAExample]], list[str]]


def run(
    folder: Path, ways: dict[str, Answering], parts: Sequence[Sequence[QAExample]], report: bool
) -> None:
    done: dict[str, list[str]] = {name: [] for name in ways}
    references = []
    for number, part in enumerate(parts):
        files = {name: folder / f"{name}-{number:03}.json" for name in ways}
        ids, kept = [row.id for row in part], {}
        for name, file in files.items():
            answers = json.loads(file.read_text("utf-8")) if file.exists() else {}
            if not (report or answers.keys() >= set(ids)):
                answers = dict(zip(ids, ways[name](part), strict=True))
                storage.write_json(file, answers)
                print(f"Wrote {file}.", file=sys.stderr)
            if answers.keys() >= set(ids):
                kept[name] = [answers[id] for id in ids]
        if len(kept) == len(ways):
            references += [row.answers or () for row in part]
            for name, own in kept.items():
                done[name] += own
    print(f"{len(references):,} of {sum(map(len, parts)):,} questions")
    for name, found in done.items() if references else ():
        scores = score_answers(found, references)
        low, high = np.quantile(scores.per_example["f1"].resample(), [0.025, 0.975])
        figures = f"exact_match {scores.exact_match:.4f}  f1 {scores.f1:.4f}"
        print(f"{name:<12}{figures} [{low:.3f}, {high:.3f}]")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=["extract", "open_book"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model")
    parser.add_argument("--questions", type=int, default=500, help="For open_book.")
    parser.add_argument("--report", action="store_true")
    flags = parser.parse_args()
    flags.folder /= urllib.parse.quote(
        flags.model or "", safe=""
    )  # Each model has its own answers.
    rows, rng = read_qa(data_path("squad/dev-v1.1.json.gz")).rows, np.random.default_rng(0)
    usual = {"extract": "distilbert/distilbert-base-cased-distilled-squad"}
    name = flags.model or f"hf:{usual.get(flags.study, 'google/flan-t5-base')}"
    model = None if flags.report else lm.load(name)

    def gold(part: Sequence[QAExample]) -> list[str]:
        questions, contexts = [row.question for row in part], [row.context for row in part]
        return [found.answer for found in lm.answer(model, questions, contexts)]

    if flags.study == "extract":
        rows = sorted(rows, key=lambda row: len(row.question + row.context))  # To pad little.
        parts = [rows[first : first + 400] for first in range(0, len(rows), 400)]
        run(
            flags.folder,
            {"extract": gold},
            [parts[i] for i in rng.permutation(len(parts))],
            flags.report,
        )
        return

    from lm.saved.retrievers import load_retriever

    corpus = flags.folder / "paragraphs.jsonl"
    lines = (
        json.dumps({"text": text}) + "\n" for text in dict.fromkeys(row.context for row in rows)
    )
    storage.write_bytes(corpus, "".join(lines).encode())
    retriever = load_retriever("bm25", corpus=str(corpus))

    def closed_book(part: Sequence[QAExample]) -> list[str]:
        return lm.predict(
            model, [f"question: {row.question}" for row in part], beams=1, max_tokens=64
        )

    def retrieved(part: Sequence[QAExample]) -> list[str]:
        """With the defaults: as many of the best five passages as the model's context holds."""
        return [
            found.answer
            for found in lm.answer(model, [row.question for row in part], index=retriever)
        ]

    chosen = [rows[index] for index in rng.permutation(len(rows))[: flags.questions]]
    parts = [chosen[first : first + 64] for first in range(0, len(chosen), 64)]
    run(
        flags.folder,
        {"closed_book": closed_book, "retrieved": retrieved, "gold": gold},
        parts,
        flags.report,
    )


if __name__ == "__main__":
    main()
