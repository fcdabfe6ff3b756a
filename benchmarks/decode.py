"""Greedy decoding of GPT-2 beside `transformers`' `generate`, on the CPU.

Both must give the same text. They are then timed in turns, from the prompts' text to that of the
continuations, after a first call that compiles. The int8 row is set against the peer's float32.
"""

import argparse
import dataclasses
import functools
import tempfile
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import tokenizers
import torch
import transformers
from turns import in_turns, ratio

import lm
from lm.cli.output import print_json, print_table
from lm.inference import Decoding, TextModel, complete
from lm.models.quantization import quantized

PROMPTS = [
    "The history of the city begins with",
    "In a small village by the sea, there lived an old",
    "Scientists have long wondered why",
    "The committee met on Tuesday to discuss the new budget, and",
    "To make bread, you first need",
    "She opened the door and",
    "The main difference between the two methods is that",
    "According to the report, prices",
]

Side = Callable[[list[str]], tuple[list[str], int]]  # The texts, and how many tokens they took.


def ours(model: TextModel, tokens: int) -> Side:
    def run(prompts: list[str]) -> tuple[list[str], int]:
        results = [best for [best] in complete(model, prompts, Decoding(tokens, temperature=0))]
        return [result.text for result in results], sum(result.tokens for result in results)

    return run


def peer(source: str, tokens: int) -> Side:
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(source, padding_side="left")
    tokenizer.pad_token, end = tokenizer.eos_token, tokenizer.eos_token_id

    @torch.inference_mode()
    def run(prompts: list[str]) -> tuple[list[str], int]:
        given = tokenizer(prompts, padding=True, return_tensors="pt")
        made = model.generate(**given, max_new_tokens=tokens, do_sample=False, pad_token_id=end)
        new = made[:, given["input_ids"].shape[1] :]
        return tokenizer.batch_decode(new, skip_special_tokens=True), int((new != end).sum())

    return run


def save_tiny_model(folder: str) -> None:
    """A GPT-2 of bytes with random weights, so that a check of this script needs no download."""
    pieces = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "<|endoftext|>"]
    vocabulary = {piece: id for id, piece in enumerate(pieces)}
    transformers.GPT2Tokenizer(vocab=vocabulary, merges=[]).save_pretrained(folder)
    sizes: dict[str, Any] = {"n_embd": 32, "n_layer": 1, "n_head": 2, "initializer_range": 0.5}
    config = transformers.GPT2Config(vocab_size=257, bos_token_id=256, eos_token_id=256, **sizes)
    torch.manual_seed(0)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)


def measure(
    sides: dict[str, Side], theirs: Side, prompts: list[str], rounds: int
) -> list[dict[str, Any]]:
    calls = [functools.partial(side, prompts) for side in (*sides.values(), theirs)]
    results = [call() for call in calls]
    if results[0] != results[-1]:
        raise SystemExit(f"The greedy texts differ:\n{results[0]}\n{results[-1]}")
    *own, reference = (in_turns(calls, rounds) / [tokens for _, tokens in results]).T
    return [
        {
            "weights": name,
            "batch": len(prompts),
            "lm_tokens_per_second": round(float(1 / np.median(seconds)), 1),
            "transformers_tokens_per_second": round(float(1 / np.median(reference)), 1),
            **ratio(seconds, reference),
        }
        for name, seconds in zip(sides, own, strict=True)
    ]


def in_8_bits(model: Any) -> TextModel:
    """What `lm quantize` would write, and `lm.load` read back."""
    params = jax.device_put(quantized(model.model.params, 8))
    return dataclasses.replace(model, model=dataclasses.replace(model.model, params=params))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="hf:openai-community/gpt2", help="Or a local folder.")
    parser.add_argument("--tokens", type=int, default=64, help="Tokens to add to each prompt.")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tiny", action="store_true", help="Use a tiny random model.")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    name, tokens, rounds = arguments.model, arguments.tokens, arguments.rounds

    with tempfile.TemporaryDirectory() as scratch:
        if arguments.tiny:
            save_tiny_model(name := scratch)
        model, theirs = lm.load(name), peer(name.removeprefix("hf:"), tokens)
        full, small = ours(model, tokens), ours(in_8_bits(model), tokens)
        rows = measure({"float32": full, "int8": small}, theirs, PROMPTS[:1], rounds)
        rows += measure({"float32": full}, theirs, PROMPTS, rounds)
    if arguments.json:
        print_json({"model": "tiny" if arguments.tiny else name, "tokens": tokens, "rows": rows})
    else:
        print_table([[*row.values()] for row in rows], [key.replace("_", " ") for key in rows[0]])


if __name__ == "__main__":
    main()
