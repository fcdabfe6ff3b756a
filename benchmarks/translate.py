"""Translating Multi30k's test set from English to German with T5, beside `transformers`.

Both sides search with four beams, over batches sorted by length, in float32, and are timed from
text to text. There is no call beforehand, so our time includes compiling.
"""

from collections.abc import Iterator
from typing import Any

from sides import CannotRun, Options, Row, Side, Work, compare, take_turns

from lm.data import Pairs, read_pairs
from lm.data.download import data_path
from lm.metrics import score_translations

MODEL, PREFIX = "hf:google-t5/t5-small", "translate English to German: "
TEST_SET = "multi30k/test_2016_flickr"
BEAMS = 4
PEER_BATCH = 32  # Sentences: as many as in most of our own batches.
AGREEMENT = 0.99  # Rounding may tip a near tie.


def ours(source: str, texts: list[str], tokens: int) -> Work:
    import lm

    model = lm.load(source)
    return lambda: model.predict(texts, beams=BEAMS, max_tokens=tokens)


def peer(source: str, texts: list[str], tokens: int, batch_size: int = PEER_BATCH) -> Work:
    import torch
    import transformers

    source = source.removeprefix("hf:")
    model: Any = transformers.AutoModelForSeq2SeqLM.from_pretrained(source, dtype=torch.float32)
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(source)

    @torch.inference_mode()
    def work() -> list[str]:
        lengths = list(map(len, tokenizer(texts)["input_ids"]))
        order = sorted(range(len(texts)), key=lengths.__getitem__)
        results: dict[int, str] = {}
        for first in range(0, len(order), batch_size):
            batch = order[first : first + batch_size]
            given = tokenizer([texts[i] for i in batch], padding=True, return_tensors="pt")
            made = model.generate(**given, num_beams=BEAMS, max_new_tokens=tokens, do_sample=False)
            found = tokenizer.batch_decode(
                made, skip_special_tokens=True, clean_up_tokenization_spaces=False
            )
            results.update(zip(batch, found, strict=True))
        return [results[index] for index in range(len(texts))]

    return work


def tiny_peer(folder: str, texts: list[str], tokens: int) -> Work:
    """First saves a T5 of letters with random weights, so that a check needs no download."""
    import torch
    import transformers

    pieces = ["<pad>", "</s>", "<unk>", *"▁:EGabcdefghijklmnopqrstuvwxyz"]
    vocabulary = [(piece, -1.0) for piece in pieces]
    transformers.T5Tokenizer(vocab=vocabulary, extra_ids=0).save_pretrained(folder)
    sizes: dict[str, Any] = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    sizes.update(vocab_size=len(pieces), decoder_start_token_id=0)
    config = transformers.T5Config(**sizes)
    torch.manual_seed(0)
    transformers.T5ForConditionalGeneration(config).save_pretrained(folder)
    return peer(folder, texts, tokens)


def rows(options: Options) -> Iterator[Row]:
    if options.tiny:
        source, tokens = str(options.scratch), 8
        pairs = Pairs.of(["a dog runs", "two men"], ["ein hund rennt", "zwei leute"])
    else:
        source, tokens = MODEL, 128
        pairs = read_pairs(data_path(f"{TEST_SET}.en.gz"), data_path(f"{TEST_SET}.de.gz"))
    job = source, [PREFIX + text for text in pairs.sources], tokens
    with (
        Side(tiny_peer if options.tiny else peer, *job, warm_up=False) as theirs,
        Side(ours, *job, warm_up=False) as side,
    ):
        take_turns([side, theirs], options.rounds(1))
    same = sum(a == b for a, b in zip(side.result, theirs.result, strict=True))
    if same < AGREEMENT * len(pairs):
        raise CannotRun(f"Only {same:,} of the {len(pairs):,} translations are the same.")
    bleu = [round(score_translations(s.result, pairs.targets).bleu, 2) for s in (side, theirs)]
    notes = {"sentences": len(pairs), "same_translations": same, "BLEU": bleu}
    yield compare("T5 translating, 4 beams", "transformers", 1.5, side, theirs, **notes)
