"""Compares imported models with `transformers` in float32, and so too what `lm export` writes.

    python scripts/check_pretrained.py [--tune=full|lora] [ORG/NAME ...]

With `--tune`, each model is first trained for a few steps, and only its export is compared.
It needs the extra `peers`, and exits with 1 if a difference is over 1e-3 or a text differs.
"""

import argparse
import json
import logging
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

import lm
from lm.config import build
from lm.experiment.convert import export
from lm.models import Headed
from lm.saved.loading import open_stored
from lm.saved.stored import Stored

TOLERANCE = 1e-3
MODELS = (
    "distilbert/distilgpt2",
    "openai-community/gpt2",
    "HuggingFaceTB/SmolLM2-135M",
    "google-bert/bert-base-cased",
    "FacebookAI/roberta-base",
    "dslim/bert-base-NER",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "sentence-transformers/all-MiniLM-L6-v2",
    "google-t5/t5-small",
    "google/flan-t5-small",
    "facebook/bart-base",
)
TEXT = (
    "translate English to German: In 1859, the old keeper of the café in Zürich wrote to Ada "
    "Lovelace's son that the river had risen by 3.5 metres, and that"
)
TARGET = "Im Jahr 1859 schrieb der alte Wirt, dass der Fluss gestiegen sei."
NEW_TOKENS = 30
TUNINGS: dict[str, dict[str, Any]] = {"full": {}, "lora": {"lora.rank": 4}}

# For each problem, its config and the `AutoModel` that reads it.
KINDS = {
    "LanguageModelling": ("text", "AutoModelForCausalLM"),
    "MaskedLM": ("masked_lm", "AutoModelForMaskedLM"),
    "Classification": ("classify", "AutoModelForSequenceClassification"),
    "Tagging": ("tag", "AutoModelForTokenClassification"),
    "Contrast": ("contrast", "AutoModel"),
    "Translation": ("translate", "AutoModelForSeq2SeqLM"),
}


class Results(NamedTuple):
    """What one library makes of `TEXT`."""

    ids: list[int]
    outputs: dict[str, np.ndarray]
    greedy: str | None = None


def problem_of(stored: Stored) -> str:
    return str(stored.config["problem"]["call"].rpartition(".")[2])


def our_outputs(stored: Stored, ids: list[int], target: list[int]) -> dict[str, np.ndarray]:
    """The `logits` if there are any, and an encoder's `hidden` states, of every layer."""
    network, head = stored.network(), stored.config["head"]
    inputs = [np.array([row]) for part in (ids, target) for row in (part, range(len(part)))]

    def run(params: Any) -> dict[str, Any]:
        if problem_of(stored) == "Translation":
            return {"logits": network.apply({"params": params}, *inputs)}
        if not head:
            return {"logits": network.apply({"params": params}, *inputs[:2])[0]}
        vectors = network.apply({"params": params["body"]}, *inputs[:2], method="read")
        outputs: dict[str, Any] = {"hidden": jax.numpy.stack([*vectors.layers[:-1], vectors.final])}
        if problem_of(stored) != "Contrast":
            size = {"outputs": len(stored.facts["labels"])} if "labels" in stored.facts else {}
            headed = Headed(network, build(head, **size))
            outputs["logits"] = headed.apply({"params": params}, *inputs[:2])
        return outputs

    return jax.device_get(jax.jit(run)(stored.device_params()))


def their_outputs(model: Any, ids: list[int], target: list[int]) -> dict[str, np.ndarray]:
    import torch

    more = {"decoder_input_ids": torch.tensor([target])} if model.config.is_encoder_decoder else {}
    with torch.no_grad():
        found = model(torch.tensor([ids]), output_hidden_states=True, **more)
    outputs = {"logits": found.logits.numpy()} if "logits" in found else {}
    if not model.can_generate():
        outputs["hidden"] = torch.stack(found.hidden_states).numpy()
    return outputs


def their_model(source: str, problem: str) -> Any:
    """Refuses to make up a weight, as `transformers` otherwise does."""
    import transformers

    auto = getattr(transformers, KINDS[problem][1])
    # Its other kernels leave out the cap on attention scores.
    settings = {"dtype": "float32", "attn_implementation": "eager", "output_loading_info": True}
    model, report = auto.from_pretrained(source, **settings)
    missing = [name for name in report["missing_keys"] if not name.startswith("pooler.")]
    assert not missing, f"{source} lacks {missing}"
    return model.eval()


def ours(stored: Stored, target: list[int]) -> Results:
    assert stored.tokenizer is not None
    ids, problem, greedy = stored.tokenizer.framed(TEXT).tolist(), problem_of(stored), None
    if problem == "LanguageModelling":
        ids = [*stored.tokenizer.frame[0], *stored.tokenizer.encode(TEXT).tolist()]
        greedy = lm.generate(lm.load(stored.name), TEXT, NEW_TOKENS, temperature=0)
    elif problem == "Translation":
        [greedy] = lm.load(stored.name).predict([TEXT], beams=1, max_tokens=NEW_TOKENS)
    return Results(ids, our_outputs(stored, ids, target), greedy)


def theirs(source: str, problem: str, target: list[int]) -> Results:
    import torch
    import transformers

    model = their_model(source, problem)
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(source)
    ids, greedy = tokenizer(TEXT).input_ids, None
    if model.can_generate():
        forced = model.generation_config.forced_bos_token_id is not None
        plain = {"num_beams": 1, "no_repeat_ngram_size": 0, "forced_eos_token_id": None}
        [made] = model.generate(
            torch.tensor([ids]), max_new_tokens=NEW_TOKENS + forced, do_sample=False, **plain
        )
        made = made if model.config.is_encoder_decoder else made[len(ids) :]
        greedy = tokenizer.decode(
            made, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
    return Results(ids, their_outputs(model, ids, target), greedy)


def compare(
    model: str, original: str | None = None, folder: Path | None = None
) -> Iterator[dict[str, Any]]:
    """`model` in lm, against the `original` and against its export to `folder`."""
    stored = open_stored(model)
    assert stored.tokenizer is not None
    target = [*stored.facts.get("decoder_prompt", []), *stored.tokenizer.encode(TARGET).tolist()]
    our = ours(stored, target)
    if folder:
        export(model, folder)
    for against, source in (("original", original), ("export", folder)):
        if source:
            their = theirs(str(source), problem_of(stored), target)
            gaps = {
                key: float(np.abs(x - their.outputs[key]).max()) for key, x in our.outputs.items()
            }
            same = {"same_ids": our.ids == their.ids}
            if our.greedy is not None:
                same["same_text"] = our.greedy == their.greedy
            passed = max(gaps.values()) <= TOLERANCE and all(same.values())
            yield {"against": against, **gaps, **same, "passed": passed}


def tune(model: str, folder: Path, overrides: dict[str, Any]) -> str:
    """A few steps on made-up data, which move every weight that learns. Returns the run."""
    problem, rng = problem_of(open_stored(model)), np.random.default_rng(0)
    lines = [rng.choice(TARGET.split(), 5).tolist() for _ in range(80)]
    if problem == "Tagging":
        name, rows = (
            "train.conll",
            ["".join(f"{w} {'UL'[w.islower()]}\n" for w in line) for line in lines],
        )
    elif problem in ("LanguageModelling", "MaskedLM"):
        name, rows = "train.txt", [" ".join(line) for line in lines]
    elif problem == "Classification":
        name, rows = "train.txt", [f"{i % 2} ||| {' '.join(line)}" for i, line in enumerate(lines)]
    else:
        name, rows = "train.tsv", [f"{' '.join(line)}\t{' '.join(line[::-1])}" for line in lines]
    folder.mkdir()
    (folder / name).write_text("\n".join(rows) + "\n")
    settings = {"init": model, "data.train": str(folder / name), "data.context": 32}
    settings |= {
        "train.steps": 3,
        "train.batch_size": 4,
        "train.eval_batches": 1,
        "train.best_by": "",
    }
    settings |= {"optimizer.name": "adamw", "optimizer.learning_rate": 1e-4}
    lm.train(lm.load_config(KINDS[problem][0], settings | overrides), folder / "run")
    return str(folder / "run")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--tune", choices=TUNINGS)
    arguments = parser.parse_args()
    logging.getLogger("lm").setLevel(logging.ERROR)
    passed = True
    for name in arguments.models:
        with tempfile.TemporaryDirectory() as scratch:
            model, original = f"hf:{name}", name
            if arguments.tune:
                model, original = tune(model, Path(scratch, "tuned"), TUNINGS[arguments.tune]), None
            for row in compare(model, original, Path(scratch, "export")):
                print(json.dumps({"model": name, "tuned": arguments.tune, **row}), flush=True)
                passed &= row["passed"]
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
