"""Translating Multi30k's test set from English to German with T5, beside `transformers`.

Both sides search with the same beams, over batches sorted by length, in float32 on the CPU. They
are timed from text to text, in turns. Our first turn includes compiling, and is reported apart.
"""

import argparse
import tempfile
from collections.abc import Callable
from typing import Any

import torch
import transformers
from turns import in_turns, ratio

import lm
from lm.cli.output import print_json, print_table
from lm.data import Pairs, data_path, read_pairs
from lm.metrics import score_translations

PREFIX = "translate English to German: "
TEST_SET = "multi30k/test_2016_flickr"


def peer(folder: str, beams: int, batch_size: int, tokens: int) -> Callable[[list[str]], list[str]]:
    model: Any = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(folder)

    @torch.inference_mode()
    def translate(sources: list[str]) -> list[str]:
        lengths = list(map(len, tokenizer(sources)["input_ids"]))
        order = sorted(range(len(sources)), key=lengths.__getitem__)
        texts: dict[int, str] = {}
        for first in range(0, len(order), batch_size):
            batch = order[first : first + batch_size]
            given = tokenizer([sources[i] for i in batch], padding=True, return_tensors="pt")
            made = model.generate(**given, num_beams=beams, max_new_tokens=tokens, do_sample=False)
            found = tokenizer.batch_decode(
                made, skip_special_tokens=True, clean_up_tokenization_spaces=False
            )
            texts.update(zip(batch, found, strict=True))
        return [texts[index] for index in range(len(sources))]

    return translate


def save_tiny_model(folder: str) -> None:
    """A T5 of letters with random weights, so that a check of this script needs no download."""
    pieces = [
        "<pad>",
        "</s>",
        "<unk>",
        *"▁:EGabcdefghijklmnopqrstuvwxyz",
    ]
    vocabulary = [(piece, -1.0) for piece in pieces]
    transformers.T5Tokenizer(vocab=vocabulary, extra_ids=0).save_pretrained(folder)
    sizes: dict[str, Any] = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    sizes.update(vocab_size=len(pieces), decoder_start_token_id=0)
    config = transformers.T5Config(**sizes)
    torch.manual_seed(0)
    transformers.T5ForConditionalGeneration(config).save_pretrained(folder)


def measure(model: str, pairs: Pairs, arguments: argparse.Namespace) -> dict[str, Any]:
    beams, tokens = arguments.beams, 8 if arguments.tiny else 128
    sources = [PREFIX + source for source in pairs.sources]
    ours, theirs = lm.load(model), peer(model.removeprefix("hf:"), beams, arguments.batch, tokens)
    texts: dict[str, list[str]] = {}
    sides = [
        lambda: texts.update(lm=ours.predict(sources, beams=beams, max_tokens=tokens)),
        lambda: texts.update(transformers=theirs(sources)),
    ]
    [[cold]] = in_turns(sides[:1], 1)
    warm, reference = in_turns(sides, arguments.rounds).T
    return {
        "sentences": len(sources),
        "same_translations": sum(a == b for a, b in zip(*texts.values(), strict=True)),
        **{f"{n}_bleu": score_translations(t, pairs.targets).bleu for n, t in texts.items()},
        "lm_seconds_with_compiling": cold,
        "lm_seconds": warm.mean(),
        "transformers_seconds": reference.mean(),
        "ratio_with_compiling": reference.mean() / cold,
        **ratio(warm, reference),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="hf:google-t5/t5-small", help="Or a local folder.")
    parser.add_argument("--sentences", type=int, default=1000, help="The first so many.")
    parser.add_argument("--beams", type=int, default=4)
    parser.add_argument("--batch", type=int, default=32, help="The peer's sentences at a time.")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--tiny", action="store_true", help="Use a tiny random model, and no data.")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.tiny:
            save_tiny_model(scratch)
            pairs = Pairs.of(["a dog runs", "two men"], ["ein hund rennt", "zwei leute"])
        else:
            pairs = read_pairs(data_path(f"{TEST_SET}.en.gz"), data_path(f"{TEST_SET}.de.gz"))
        pairs = Pairs(pairs.rows[: arguments.sentences])
        figures = measure(scratch if arguments.tiny else arguments.model, pairs, arguments)
    if arguments.json:
        print_json(figures)
    else:
        print_table(figures.items())


if __name__ == "__main__":
    main()
