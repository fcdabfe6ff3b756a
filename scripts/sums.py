"""GRPO on sums: a small model that is right under half the time learns from exact matches alone.

It trains a Transformer on some sums of two numbers below 100, briefly, and then runs GRPO on the
same prompts. Both are tested on sums that neither stage has seen, in either order.
"""

import argparse
import json
import signal
from pathlib import Path

import numpy as np

import lm
from lm.training import MeshShape, cpu
from lm.ui.output import print_table

SUPERVISED = {
    "tokenizer.kind": "chars",
    "data.text_field": "prompt",
    "data.label_field": "answer",
    "problem.join": False,
    "data.context": 16,
    "model.width": 64,
    "model.layers": 2,
    "model.mixer.heads": 4,
    "optimizer.name": "adamw",
    "optimizer.learning_rate": 3e-3,
    "optimizer.weight_decay": 0.1,
    "train.batch_size": 64,
    "train.steps": 5000,
    "train.eval_every": 10,
    "train.eval_batches": 4,
}
ENOUGH = 0.6  # The loss for a token of an answer at which supervised training stops.
GRPO = {
    "task.reward": "exact_match",
    "task.max_tokens": 4,
    "task.beta": 0.0,
    "optimizer.learning_rate": 5e-4,
    "train.batch_size": 32,
    "train.steps": 1500,
    "train.log_every": 50,
    "train.eval_every": 250,
    "train.checkpoint_every": 250,
}


def write_sums(folder: Path) -> dict[str, list[tuple[str, str]]]:
    """A tenth each for validation and the test. `a+b` and `b+a` are in the same part."""
    pairs = [(a, b) for a in range(100) for b in range(a + 1)]
    order, tenth = np.random.default_rng(0).permutation(pairs).tolist(), len(pairs) // 10
    parts = {"test": order[:tenth], "valid": order[tenth : 2 * tenth], "train": order[2 * tenth :]}
    sums = {
        name: [(f"{x}+{y}=", str(x + y)) for a, b in part for x, y in sorted({(a, b), (b, a)})]
        for name, part in parts.items()
    }
    for name, rows in sums.items():
        records = (json.dumps({"prompt": prompt, "answer": answer}) for prompt, answer in rows)
        (folder / f"{name}.jsonl").write_text("\n".join(records) + "\n")
    return sums


def stop_early(row: dict[str, float]) -> None:
    if row.get("valid_loss", ENOUGH) < ENOUGH:
        signal.raise_signal(signal.SIGTERM)  # The trainer saves, and returns.


def accuracy(run: Path, sums: list[tuple[str, str]], temperature: float) -> str:
    prompts, answers = zip(*sums, strict=True)
    found = lm.generate(lm.load(run), prompts, 4, temperature, batch_size=256)
    right = sum(text.strip() == answer for text, answer in zip(found, answers, strict=True))
    return f"{right / len(sums):.1%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workdir", type=Path, default=Path("runs/sums"))
    parser.add_argument("--on", choices=("test", "valid"), default="test")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    folder = arguments.workdir
    folder.mkdir(parents=True, exist_ok=True)
    sums = write_sums(folder)[arguments.on]
    cpu.set_up(MeshShape())

    data = {f"data.{name}": str(folder / f"{name}.jsonl") for name in ("train", "valid")}
    shared, before, after = data | {"seed": arguments.seed}, folder / "before", folder / "after"
    if not after.exists():
        lm.train(lm.load_config("text", SUPERVISED | shared), before, [stop_early])
    lm.train(lm.load_config("grpo", GRPO | shared | {"init": str(before)}, after), after)
    rows = [(run.name, accuracy(run, sums, 0), accuracy(run, sums, 1)) for run in (before, after)]
    print_table(rows, (f"{len(sums):,} sums", "greedy", "sampled"))


if __name__ == "__main__":
    main()
