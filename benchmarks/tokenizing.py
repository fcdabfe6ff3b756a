"""Preparing a corpus, from its file to the token store, beside `tokenizers`' batch encoding.

The peer is given the documents in memory, and stores nothing.
"""

import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kneser_ney import write_text
from sides import CannotRun, Options, Row, Side, Work, compare, take_turns

DOCUMENT_LINES = 60


def ours(folder: Path) -> Work:
    from lm.data import Corpus, tokenize_corpus
    from lm.text import load_tokenizer

    tokenizer = load_tokenizer(folder / "tokenizer")

    def work() -> int:
        os.environ["LM_CACHE_DIR"] = tempfile.mkdtemp(dir=folder)
        store = tokenize_corpus(Corpus(folder / "documents.jsonl"), tokenizer)
        return len(store) - len(store.starts)

    return work


def peer(folder: Path) -> Work:
    import tokenizers

    tokenizer: Any = tokenizers.Tokenizer.from_file(str(folder / "tokenizer/definition.json"))
    tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    encode = getattr(tokenizer, "encode_batch_fast", tokenizer.encode_batch)
    with (folder / "documents.jsonl").open() as file:
        texts = [json.loads(line)["text"] for line in file]
    batches = [texts[start : start + 1000] for start in range(0, len(texts), 1000)]
    return lambda: sum(len(e.ids) for b in batches for e in encode(b, add_special_tokens=False))


def rows(options: Options) -> Iterator[Row]:
    from lm.pretrained import read_pretrained

    folder = options.scratch
    source = write_text(folder, 50_000 if options.tiny else 2_000_000)
    lines = (folder / "train.txt").read_text().splitlines()
    texts = ["\n".join(lines[n : n + DOCUMENT_LINES]) for n in range(0, len(lines), DOCUMENT_LINES)]
    (folder / "documents.jsonl").write_text("".join(json.dumps({"text": t}) + "\n" for t in texts))
    read_pretrained("hf:openai-community/gpt2").tokenizer.save(folder / "tokenizer")
    with Side(ours, folder) as side, Side(peer, folder) as theirs:
        if side.result != theirs.result:
            raise CannotRun(f"We make {side.result} tokens, and the peer {theirs.result}.")
        take_turns([side, theirs], options.rounds(3))
    megabytes = sum(len(text.encode()) for text in texts) / 1e6
    speeds = " / ".join(f"{megabytes / each.cost().seconds:.1f}" for each in (side, theirs))
    work = f"Tokenizing {megabytes:.0f} MB for GPT-2"
    yield compare(work, "tokenizers", 0.8, side, theirs, text=source, MB_a_second=speeds)
