"""Time, memory and queries a second of BM25 on many passages, drawn at random from a large text.

python benchmarks/bm25.py TEXT [--passages=1000000]
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from lm.ui.output import print_table

PASSAGE_WORDS, QUERY_WORDS, QUERIES = 60, 8, 1000


def search(*flags: str) -> tuple[float, float]:
    """The seconds and the peak megabytes of one whole `lm search`."""
    began = time.perf_counter()
    command = [sys.executable, "-m", "lm", "search", *flags]
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    if status:
        sys.exit(1)
    return time.perf_counter() - began, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def write_files(text: str, folder: Path, passages: int) -> None:
    words, rng = Path(text).read_text(errors="ignore").split(), random.Random(0)
    for name, count, length in (
        ("corpus", passages, PASSAGE_WORDS),
        ("queries", QUERIES, QUERY_WORDS),
    ):
        with open(folder / f"{name}.jsonl", "w") as file:
            for id in range(count):
                start = rng.randrange(len(words) - length)
                record = {"_id": str(id), "text": " ".join(words[start : start + length])}
                print(json.dumps(record), file=file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text")
    parser.add_argument("--passages", type=int, default=1_000_000)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        write_files(arguments.text, Path(folder), arguments.passages)
        index = f"--index={folder}/index"
        built = search("--model=bm25", f"--corpus={folder}/corpus.jsonl", index)
        one = search(index, "--query=a word of the language")
        many = search(index, f"--input={folder}/queries.jsonl", "--top=10", "--json")
        size = sum(file.stat().st_size for file in Path(folder, "index").iterdir())
    rows = [("build", *built), ("one query", *one), (f"{QUERIES} queries", *many)]
    print_table(rows, ("command", "seconds", "peak MB"))
    print(f"\n{size / 1e6:,.0f} MB on disk; {QUERIES / (many[0] - one[0]):,.0f} queries a second")


if __name__ == "__main__":
    main()
