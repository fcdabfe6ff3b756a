"""Stores runs that were stopped halfway in `artefacts/unfinished/VERSION.tar.xz`.

`VERSION.json` records what each one scores, its command, and its losses once that has finished it.
Run this once for a release. The text comes from a toy grammar, and is model-labelled.
"""

import contextlib
import json
import os
import shlex
import shutil
import signal
import sys
import tempfile
from pathlib import Path

from make_artefacts import (
    CHARACTERS,
    DATA,
    HERE,
    LABELS,
    LLAMA,
    SMALL,
    WORDS,
    ask,
    losses,
    pack,
    require_no_trace,
    scrub,
    train,
)

import lm
import made_up
from support import call_lm, files_of

FOLDER = HERE / "artefacts" / "unfinished"

ORIGINS = [
    train("llama", "text", CHARACTERS, SMALL, LLAMA, {"model.width": 16, "model.mlp.ratio": 1}),
    "export --model=llama --output=exported",
    train("linear", "classify:linear", LABELS),
]
LENGTH = {"train.steps": 12, "train.batch_size": 4, "train.log_every": 1, "train.keep": 1}
TINY = LENGTH | {"data.context": 16, "model.width": 8, "model.layers": 1}
ADAPTERS = LENGTH | {"lora.rank": 2, "optimizer.learning_rate": 0.05}
TEXT, LABELLED, TAGGED = "--data=another.txt", "--data=reviews.csv", "--data=test.conllu"
# Each run's config, its keys, and what it is scored on.
RUNS = {
    "lora": (
        "finetune:lora",
        ADAPTERS | {"data.train": "responses.jsonl", "init": "exported"},
        TEXT,
    ),
    "lora-of-a-run": ("text", ADAPTERS | {"data.train": "book.txt", "init": "llama"}, TEXT),
    "student": ("text", CHARACTERS | TINY | {"distil.teacher": "llama"}, TEXT),
    "student-classifier": (
        "classify:lstm",
        LABELS | TINY | {"distil.teacher": "linear", "model.mixer.mixer.hidden": 4},
        LABELLED,
    ),
    "hybrid": ("text:hybrid", WORDS | TINY | {"model.layers": 2, "data.split": "file"}, TEXT),
    "crf": (
        "tag:crf",
        TINY
        | {"data.train": "train.conllu", "model.character_width": 4, "model.mixer.mixer.hidden": 4},
        TAGGED,
    ),
}


def stop_halfway(row):
    if row["step"] == 4:
        signal.raise_signal(signal.SIGTERM)


def record(folder):
    """Asks a copy, as the tests will."""
    copy, recorded = shutil.copytree(folder, folder.with_name("copy")), {}
    with contextlib.chdir(copy):
        for name, (config, keys, data) in RUNS.items():
            question, command = f"eval --model={name} {data}", train(name, config, keys)
            before = ask(question)
            ask(command)
            recorded[name] = {"question": question, "command": command, "losses": losses(name)}
            recorded[name] |= {"before": before, "after": ask(question)}
    return json.dumps(recorded).replace(f"{copy}/", "") + "\n"


def main():
    archive = FOLDER / f"{lm.__version__}.tar.xz"
    assert not archive.exists(), f"{archive} is released, and stays as it is."
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["LM_CACHE_DIR"] = f"{scratch}/cache"
        folder = Path(scratch).resolve() / "artefacts"
        folder.mkdir()
        made_up.write_files(folder, 60, DATA)
        sys.argv = ["python"]  # For the runs' provenance.
        with contextlib.chdir(folder):
            for command in ORIGINS:
                call_lm(*shlex.split(command))
            for name, (config, keys, _) in RUNS.items():
                assert lm.train(lm.load_config(config, keys), name, [stop_halfway]).signal
        scrub(folder)
        recorded = record(folder)
        require_no_trace("The record", recorded.encode())
        for path, content in files_of(folder).items():
            require_no_trace(path, content)
        FOLDER.mkdir(exist_ok=True)
        pack(folder, archive)
        archive.with_name(f"{lm.__version__}.json").write_text(recorded)


if __name__ == "__main__":
    main()
