"""A step of DPO with LoRA, beside TRL's `DPOTrainer`, in float32 on the CPU.

Both sides take the same pairs, and read the reference with the adapters switched off. They must
give the same log-probabilities. The pairs are of about one length, as if both sides grouped them
so, and TRL does not recompute its layers, which is its quickest.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import numpy as np
from decode import tiny_peer
from sides import CannotRun, Options, Row, Side, Work, compare, take_turns
from tuning import planned_stepper, trl_settings, trl_step

MODEL = "hf:distilbert/distilgpt2"
# The characters in a prompt and its responses, for the four median pairs of `hh_helpful`.
LENGTHS = (528, 191, 122), (239, 480, 54), (435, 156, 284), (347, 373, 332)
RANK, RATE, PAIRS = 16, 2e-4, len(LENGTHS)


class Case(NamedTuple):
    model: str
    pairs: Path


def ours(case: Case) -> Work:
    from turns import load_as_the_command

    settings = {"init": case.model, "data.train": str(case.pairs), "data.valid": str(case.pairs)}
    sizes = {"train.batch_size": PAIRS, "lora.rank": RANK, "optimizer.learning_rate": RATE}
    config = load_as_the_command("dpo:lora", settings | sizes)

    import jax

    from lm.config import build
    from lm.training.step import Controls

    config, plan, stepper = planned_stepper(config, case.pairs.with_name("unused"))
    batch = plan.batches.batch(0, 0, np.arange(PAIRS))
    state, signals = stepper.init(plan.params), stepper.signals(0)
    task = build(config.task, model=build(config.model), stored=0)
    first = np.mean(jax.jit(task.logprobs)(state.params, batch), 0).tolist()

    def work() -> list[float]:
        nonlocal state
        state, _ = jax.block_until_ready(stepper.train(state, batch, Controls(), signals))
        return first

    return work


def peer(case: Case) -> Work:
    import datasets
    import peft
    import trl

    settings: Any = trl.DPOConfig(
        str(case.pairs.with_name("trl")),
        per_device_train_batch_size=PAIRS,
        learning_rate=RATE,
        **trl_settings(),
    )
    pairs = datasets.Dataset.from_list(list(map(json.loads, case.pairs.read_text().splitlines())))
    adapters = peft.LoraConfig(r=RANK, lora_alpha=32, target_modules="all-linear")
    trainer: Any = trl.DPOTrainer(
        case.model.removeprefix("hf:"), args=settings, train_dataset=pairs, peft_config=adapters
    )
    [batch] = trainer.get_train_dataloader()
    trainer.create_optimizer()
    trainer.current_gradient_accumulation_steps = 1

    def work() -> list[float]:
        trl_step(trainer, dict(batch))
        return [trainer._metrics["train"][f"logps/{side}"][0] for side in ("chosen", "rejected")]

    return work


def records(tiny: bool) -> Iterator[dict[str, str]]:
    """Cut from Python's help topics, at white space."""
    words = iter(re.findall(r"[A-Za-z]+[,.]?", " ".join(topics.values())))

    def text(characters: int) -> str:
        found = ""
        while len(found) < characters // (20 if tiny else 1):
            found += f" {next(words)}"
        return found

    for lengths in LENGTHS:
        yield dict(zip(("prompt", "chosen", "rejected"), map(text, lengths), strict=True))


def rows(options: Options) -> Iterator[Row]:
    model = str(options.scratch / "model") if options.tiny else MODEL
    case = Case(model, options.scratch / "pairs.jsonl")
    case.pairs.write_text("\n".join(map(json.dumps, records(options.tiny))))
    with Side(tiny if options.tiny else peer, case) as theirs, Side(ours, case) as mine:
        if not np.allclose(mine.result, theirs.result, rtol=1e-4):
            raise CannotRun(f"Our log-probabilities are {mine.result}, and TRL's {theirs.result}.")
        take_turns([mine, theirs], options.rounds(5))
        yield compare(f"step of DPO, LoRA, {PAIRS} pairs", "TRL's DPOTrainer", 1.2, mine, theirs)


def tiny(case: Case) -> Work:
    """`peer`, with a model of random weights that it first saves."""
    tiny_peer(case.model, [], 0)
    return peer(case)
