"""A step of GRPO with LoRA, beside TRL's `GRPOTrainer`, in float32 on the CPU.

A step samples the groups, scores them, reads the reference with the adapters switched off, and
updates. The sides draw different tokens, so they must agree only in how many they make, and in the
entropy. Prompts are as long as completions. TRL does not recompute its layers, which is its
quickest, and samples with `generate`, as it does wherever there is no GPU for vLLM.
"""

import itertools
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
PROMPTS, GROUP, RANK, RATE, BETA = 4, 8, 16, 1e-4, 0.04


class Case(NamedTuple):
    model: str
    prompts: Path
    tokens: int


def vowels(completions: list[str], **_: Any) -> list[float]:
    return [float(len(re.findall("[aeiou]", text))) for text in completions]


def ours(case: Case) -> Work:
    from turns import load_as_the_command

    settings = {
        "init": case.model,
        "data.train": str(case.prompts),
        "data.valid": str(case.prompts),
    }
    task = {"reward": f"{__file__}:vowels", "group": GROUP, "max_tokens": case.tokens, "beta": BETA}
    sizes = {"train.batch_size": PROMPTS, "lora.rank": RANK, "optimizer.learning_rate": RATE}
    config = load_as_the_command(
        "grpo:lora", settings | sizes | {f"task.{key}": value for key, value in task.items()}
    )

    import jax

    from lm.training.step import Controls

    _, plan, stepper = planned_stepper(config, case.prompts.with_name("unused"))
    prompts = plan.batches.batch(0, 0, np.arange(PROMPTS))
    state, signals, steps = stepper.init(plan.params), stepper.signals(0), itertools.count()

    def work() -> list[float]:
        nonlocal state
        batch, metrics = plan.rollout(state.params, prompts, stepper.rollout_key(next(steps)))
        state, _ = jax.block_until_ready(stepper.train(state, batch, Controls(), signals))
        return [metrics[name].value for name in ("length", "entropy")]

    return work


def peer(case: Case) -> Work:
    """It comes first, and writes the prompts."""
    import datasets
    import peft
    import trl

    if case.model != MODEL:
        tiny_peer(case.model, [], 0)  # Saves one with random weights.
    write_prompts(case)
    settings: Any = trl.GRPOConfig(
        str(case.prompts.with_name("trl")),
        per_device_train_batch_size=PROMPTS * GROUP,
        num_generations=GROUP,
        max_completion_length=case.tokens,
        loss_type="grpo",
        beta=BETA,
        learning_rate=RATE,
        disable_dropout=True,
        **trl_settings(),
    )
    lines = case.prompts.read_text().splitlines()
    trainer: Any = trl.GRPOTrainer(
        case.model.removeprefix("hf:"),
        vowels,
        settings,
        datasets.Dataset.from_list(list(map(json.loads, lines))),
        peft_config=peft.LoraConfig(r=RANK, lora_alpha=32, target_modules="all-linear"),
    )
    [batch] = trainer.get_train_dataloader()
    trainer.create_optimizer()
    trainer.current_gradient_accumulation_steps = 1

    def work() -> list[float]:
        trl_step(trainer, batch)
        logged = trainer._metrics["train"]
        return [logged[name][-1] for name in ("completions/mean_length", "entropy")]

    return work


def write_prompts(case: Case) -> None:
    """From Python's help topics. All have one length, so that neither side pads."""
    import transformers

    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(case.model.removeprefix("hf:"))
    words = re.findall(r"[A-Za-z]+[,.]?", " ".join(topics.values()))[:300]
    ids = np.reshape(tokenizer.encode(" ".join(words))[: PROMPTS * case.tokens], (PROMPTS, -1))
    case.prompts.write_text("\n".join(json.dumps({"prompt": tokenizer.decode(row)}) for row in ids))


def rows(options: Options) -> Iterator[Row]:
    model, tokens = (str(options.scratch / "model"), 8) if options.tiny else (MODEL, 32)
    case = Case(model, options.scratch / "prompts.jsonl", tokens)
    with Side(peer, case) as theirs, Side(ours, case) as mine:
        if not np.allclose(mine.result, theirs.result, rtol=0.2):
            raise CannotRun(f"Our length and entropy are {mine.result}, and TRL's {theirs.result}.")
        take_turns([mine, theirs], options.rounds(5))
        work = f"step of GRPO, LoRA, {PROMPTS} x {GROUP} completions of {tokens} tokens"
        yield compare(work, "TRL's GRPOTrainer", 2, mine, theirs)
