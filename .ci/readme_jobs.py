"""Runs the README's commands here, on real data and for a few steps: `CHECKOUT DATA_FOLDER`."""

import csv
import gzip
import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

CHECKOUT, DATA = map(Path, sys.argv[1:])
SHORTER = {
    "train": ["--config.train.steps=4", "--config.train.eval_batches=1"],
    "sweep": [
        "--config.train.steps=4",
        "--config.model.layers=1",
        "--seeds=2",
        "--valid_bytes=999",
    ],
    "generate": ["--max_tokens=20"],
    "report": ["--models=0"],
}


def head(name: str, lines: int) -> list[str]:
    file = DATA / name
    content = gzip.decompress(file.read_bytes()) if file.suffix == ".gz" else file.read_bytes()
    return content.decode().splitlines(keepends=True)[:lines]


def write_files() -> None:
    play = head("tinyshakespeare/input.txt.gz", 2100)
    Path("book.txt").write_text("".join(play[:2000]))
    Path("another.txt").write_text("".join(play[2000:]))
    for language in ("de", "en"):
        Path(f"train.{language}").write_text("".join(head(f"multi30k/train.{language}.gz", 200)))
    Path("test.de").write_text("".join(head("multi30k/val.de.gz", 2)))
    reviews = [line.strip().split(" ||| ")[::-1] for line in head("sst3/dev.txt", 1000)]
    tables = {"reviews.csv": [("text", "label"), *reviews], "new.csv": [("text",), reviews[0][:1]]}
    for name, rows in tables.items():
        with open(name, "w", newline="") as file:
            csv.writer(file).writerows(rows)
    shutil.copytree(CHECKOUT / "examples", "examples")


def run(*words: str) -> str:
    print("$", shlex.join(words), flush=True)
    output = subprocess.run(words, check=True, stdout=subprocess.PIPE, text=True).stdout
    print(output)
    return output


def bits_per_byte(model: str) -> float:
    scores = json.loads(run("lm", "eval", f"--model={model}", "--data=another.txt", "--json"))
    return float(scores["bits_per_byte"])


def main() -> None:
    write_files()
    blocks = re.findall(r"```(sh|python)\n(.*?)```", (CHECKOUT / "README.md").read_text(), re.S)
    commands = []
    for language, block in blocks:
        lines = block.replace("\\\n", " ").splitlines()
        ours = [shlex.split(line, comments=True) for line in lines if line.startswith("lm ")]
        commands += [[sys.executable, "-c", block]] if language == "python" else ours
    assert any("hf:" in word for words in commands for word in words), "No public model is tried."
    for words in commands:
        run(*words, *SHORTER.get(words[1], ()))

    early = bits_per_byte("runs/book")
    run(*next(words for words in commands if words[1] == "train"), "--config.train.steps=60")
    rows = map(json.loads, Path("runs/book/metrics.jsonl").read_text().splitlines())
    assert [row["step"] for row in rows][:2] == [4, 10], "The run began again."
    assert bits_per_byte("runs/book") < early


if __name__ == "__main__":
    main()
