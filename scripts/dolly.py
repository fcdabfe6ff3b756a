"""SmolLM2-135M learns to chat from Dolly: its held-out loss, and how often it ends its turn.

usage: python scripts/dolly.py WORKDIR [--model=M] [--steps=N] [--chats=N] [--replies=N]
"""

import argparse
import dataclasses
from pathlib import Path

import lm
from lm.data.chats import read_chats
from lm.data.download import data_path
from lm.inference import Decoding, complete
from lm.text.chat import encode_chat

LONGEST_REPLY = 128


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workdir", type=Path)
    parser.add_argument("--model", default="hf:HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--steps", type=int, default=40, help="Of 1,024 tokens.")
    parser.add_argument("--chats", type=int, default=40, help="How many to measure the loss on.")
    parser.add_argument("--replies", type=int, default=16, help="How many to generate.")
    options = parser.parse_args()

    settings = {"init": options.model, "data.train": "data:dolly/train.jsonl.gz"}
    settings |= {"data.context": 256, "problem.too_long": "drop", "train.batch_size": 4}
    settings |= {"train.steps": options.steps, "train.eval_batches": 1}
    lm.train(lm.load_config("finetune:lora", settings), options.workdir)

    test = read_chats(data_path("dolly/test.jsonl"))
    # Chats whose own replies are short, so that a reply which runs on has failed to end.
    brief = [row for row in test.rows if len(row.source) < 200 and len(row.target) < 300]
    for name, path in {"before": options.model, "after": options.workdir}.items():
        model = lm.load(path)
        scores = model.evaluate(dataclasses.replace(test, rows=test.rows[: options.chats]))
        asked = (row.messages[:-1] for row in brief[: options.replies])
        prompts = [encode_chat(model.tokenizer, messages, True).ids for messages in asked]
        replies = [best for [best] in complete(model, prompts, Decoding(LONGEST_REPLY, 0))]
        print(
            f"{name}: a loss of {scores.nll / scores.tokens:.3f} on {scores.tokens:,} tokens; "
            f"{sum(reply.finish == 'end' for reply in replies)} of {len(replies)} replies end.",
            *(f"  {row.source!r}: {r.text!r}" for row, r in zip(brief[:3], replies, strict=False)),
            sep="\n",
            flush=True,
        )


if __name__ == "__main__":
    main()
