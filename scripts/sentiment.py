"""The sentiment experiment of Rafailov et al. (2023): reward against KL, for DPO and for GRPO.

distilgpt2 continues the first words of film reviews from SST, and a classifier judges the text. DPO
learns from the model's own samples, in pairs that the judge has ranked, and GRPO from the judge's
probability of POSITIVE. Checkpoints of both are measured on prefixes that neither has seen.
"""

import argparse
import dataclasses
import json
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

import lm
from lm.data import read_labelled
from lm.data.batches.buckets import pad
from lm.data.download import data_path
from lm.inference import Decoding, TextModel
from lm.inference.decoding.sampling import sample
from lm.tasks.lora import attached
from lm.training import Checkpoints, MeshShape, cpu
from lm.ui.figures import check_plot, new_figure
from lm.ui.output import print_table

MODEL = "hf:distilbert/distilgpt2"
JUDGE = "hf:distilbert/distilbert-base-uncased-finetuned-sst-2-english"
WORDS, TOKENS = 3, 12  # In a prefix, and the most in a completion.
PREFIXES, SAMPLES, ROWS = 384, 4, 64  # To learn from; of each; and sampled at once.
POINTS = 3  # Checkpoints on each curve.
METHODS: dict[str, dict[str, Any]] = {
    "dpo": {"train.steps": 72, "train.batch_size": 16, "optimizer.learning_rate": 1e-3},
    "grpo": {
        "train.steps": 36,
        "train.batch_size": 8,
        "optimizer.learning_rate": 1e-3,
        "task.reward": f"{JUDGE}#POSITIVE",
        "task.group": SAMPLES,
        "task.max_tokens": TOKENS,
    },
}


class Samples(NamedTuple):
    texts: list[str]  # Each with its prefix.
    rewards: np.ndarray
    divergences: np.ndarray  # The log of a sample's probability over that under the reference.


@dataclasses.dataclass(frozen=True)
class Sampler:
    reference: TextModel
    judge: Any

    def __call__(self, model: Any, prefixes: Sequence[str]) -> Samples:
        """A completion of each, at temperature 1."""
        tokenizer, texts, divergences = self.reference.tokenizer, list[str](), list[float]()
        for first in range(0, len(prefixes), ROWS):
            prompts = list(map(tokenizer.prompt, prefixes[first : first + ROWS]))
            draws, end = range(first, first + len(prompts)), [tokenizer.eos_id]
            drawn = sample(model, prompts, Decoding(TOKENS), end, draws=draws)
            wholes = [
                np.array([*prompt, *own.tokens, *end * own.ended])
                for prompt, own in zip(prompts, drawn, strict=True)
            ]
            texts += map(tokenizer.decode, wholes)
            if model is not self.reference.model:
                rows = pad(wholes)
                is_new = rows.positions >= np.array(list(map(len, prompts)))[:, None]
                before, _ = self.reference.model.score_at(*rows, is_new)  # type: ignore[attr-defined]
                divergences += list([own.logprob for own in drawn] - before.sum(1))
        rewards = np.exp(self.judge.logprobs(texts)[:, self.judge.labels.index("POSITIVE")])
        return Samples(texts, rewards, np.array(divergences or [0.0]))


def read_prefixes(part: str, seen: Sequence[str] = ()) -> list[str]:
    """Distinct ones, of plain words, in a random order."""
    starts = (text.split()[:WORDS] for text in read_labelled(data_path(f"sst3/{part}.txt")).texts)
    plain = {" ".join(words) for words in starts if "".join(words).isalpha() and words[WORDS - 1 :]}
    return list(map(str, np.random.default_rng(0).permutation(sorted(plain - set(seen)))))


def write_data(folder: Path, prefixes: list[str], sampler: Sampler) -> None:
    """For DPO, a prefix's best sample is preferred to its worst, and so on inwards."""
    repeated = [prefix for prefix in prefixes for _ in range(SAMPLES)]
    texts, rewards, _ = sampler(sampler.reference.model, repeated)
    ranks = np.argsort(rewards.reshape(-1, SAMPLES)) + SAMPLES * np.arange(len(prefixes))[:, None]
    pairs = [
        {"prompt": repeated[worse], "chosen": texts[better], "rejected": texts[worse]}
        for own in ranks
        for worse, better in zip(own[: SAMPLES // 2], own[::-1], strict=False)
        if rewards[better] - rewards[worse] > 0.5
    ]
    for method, records in (("grpo", [{"prompt": p} for p in prefixes]), ("dpo", pairs)):
        (folder / f"{method}.jsonl").write_text("".join(f"{json.dumps(r)}\n" for r in records))


def tuned(method: str, folder: Path, reference: Any) -> Iterator[tuple[int, Any]]:
    """Trains, and gives the step and the model of each checkpoint."""
    every = METHODS[method]["train.steps"] // POINTS
    settings = {"init": MODEL, "data.train": str(folder / f"{method}.jsonl")}
    kept = {"train.checkpoint_every": every, "train.keep": POINTS, "train.best_by": ""}
    checks = {"train.eval_every": 1000, "train.eval_batches": 1}
    config = lm.load_config(f"{method}:lora", METHODS[method] | settings | kept | checks)
    lm.train(config, folder / method)
    saved = Checkpoints(folder / method)
    for step in saved.steps():
        adapters = {"lora": jax.device_put(saved.params(step)["lora"])}
        params = attached(reference.params | adapters, config.lora.alpha / config.lora.rank)
        yield step, dataclasses.replace(reference, params=params)


def figures(samples: Samples) -> tuple[float, float, float]:
    _, rewards, divergences = samples
    return float(divergences.mean()), float(rewards.mean()), float(np.mean(rewards > 0.5))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workdir", type=Path, default=Path("runs/sentiment"))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--on", choices=("test", "dev"), default="test")
    parser.add_argument("--prefixes", type=int, default=256, help="How many to measure on.")
    arguments = parser.parse_args()
    folder, plot = arguments.workdir, arguments.workdir / "reward_against_kl.png"
    folder.mkdir(parents=True, exist_ok=True)
    check_plot(plot)
    logging.basicConfig(format="%(message)s", force=True)
    logging.getLogger("lm").setLevel(logging.INFO)
    cpu.set_up(MeshShape())

    sampler, seen = Sampler(lm.load(MODEL), lm.load(JUDGE)), read_prefixes("train")
    reference, unseen = sampler.reference.model, read_prefixes(arguments.on, seen)
    unseen = unseen[: arguments.prefixes]
    if not (folder / "dpo.jsonl").exists():
        write_data(folder, seen[:PREFIXES], sampler)
    start = figures(sampler(reference, unseen))
    rows = [("untuned", 0, *start)]
    for method in arguments.methods:
        for step, model in tuned(method, folder, reference):
            samples = sampler(model, unseen)
            rows.append((method, step, *figures(samples)))
            print(f"{method}, step {step}: {rows[-1][-1]:.0%} positive, as in {samples.texts[0]!r}")
    print_table(rows, ("method", "step", "KL", "reward", "positive"))
    with new_figure(plot, height=4) as figure:
        axes = figure.subplots()
        for method in arguments.methods:
            curve = np.array([start, *(row[2:] for row in rows if row[0] == method)])
            axes.plot(curve[:, 0], curve[:, 1], "o-", label=method.upper())
        axes.set(xlabel="KL from the untuned model (nats)", ylabel="probability of POSITIVE")
        axes.legend()
    print(f"The plot is {plot}.")


if __name__ == "__main__":
    main()
