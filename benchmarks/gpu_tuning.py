"""Chat tuning, DPO and GRPO with LoRA, each beside TRL's trainer, for `gpu.py tuning`.

Both sides run their whole loop in bfloat16, one after the other, so that each has the card. The
model is a Llama of 1.1B random weights. Its tokens are bytes, so all texts have one length, and
neither side gains by packing. TRL does not recompute its layers, which is its quickest.
"""

import inspect
import json
import math
import random
import string
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from chat_tuning import write_random_model
from sides import CannotRun, Side, Work

TARGETS = {"finetune": 1.2, "dpo": 1.2, "grpo": 2.0}
SIZES = {
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_hidden_layers": 22,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "vocab_size": 32_000,
    "initializer_range": 0.02,
}
RANK, RATE, ROWS, GROUP, BETA = 16, 1e-4, 4, 8, 0.04
UNTIMED = 2  # The first steps compile.
LAST = 3  # Nor are these timed: lm logs two steps late, and validates at the end.


class Case(NamedTuple):
    stage: str
    folder: Path
    steps: int
    tiny: bool

    @property
    def context(self) -> int:
        return 64 if self.tiny else 1024

    @property
    def records(self) -> list[dict[str, Any]]:
        """One batch."""
        letters = random.Random(0)

        def text(share: float) -> str:
            return "".join(letters.choices(string.ascii_lowercase, k=int(share * self.context)))

        def turn(role: str, share: float) -> list[dict[str, str]]:
            return [{"role": role, "content": text(share)}]

        def record() -> dict[str, Any]:
            if self.stage == "finetune":  # The template and the end tokens take the rest.
                answer = 0.75 - 24 / self.context
                return {"messages": turn("user", 0.25) + turn("assistant", answer)}
            sides = ("chosen", "rejected") if self.stage == "dpo" else ()
            return {"prompt": turn("user", 0.125)} | {s: turn("assistant", 0.375) for s in sides}

        return [record() for _ in range(ROWS)]


def reward(completion_ids, **_):  # type: ignore[no-untyped-def]  # Its source is copied alone.
    return [float(sum(ids) % 7) for ids in completion_ids]


def ours(case: Case) -> Work:
    import jax

    import lm

    data, scorer = case.folder / f"{case.stage}.jsonl", case.folder / "reward.py"
    data.write_text("\n".join(map(json.dumps, case.records)))
    scorer.write_text(inspect.getsource(reward))
    settings = {
        "init": str(case.folder / "model"),
        "data.train": str(data),
        "data.valid": str(data),
    }
    more = {"data.context": case.context, "train.batch_size": ROWS, "train.steps": case.steps}
    more |= {"train.log_every": 1, "lora.rank": RANK, "optimizer.learning_rate": RATE}  # type: ignore[dict-item]
    sampling = {"task.reward": f"{scorer}:reward", "task.group": GROUP, "task.beta": BETA}
    sampling |= {"task.max_tokens": case.context // 8}
    config = lm.load_config(
        f"{case.stage}:lora", {**settings, **more, **(sampling if case.stage == "grpo" else {})}
    )

    def work() -> dict[str, Any]:
        rows: list[tuple[float, float]] = []
        hooks = [lambda row: rows.append((time.perf_counter(), row["loss"]))]
        lm.train(config, case.folder / case.stage, hooks)
        return _figures(rows, (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use"))

    return work


def peer(case: Case) -> Work:
    import datasets
    import peft
    import torch
    import transformers
    import trl

    if not case.tiny and not torch.cuda.is_available():
        raise CannotRun("PyTorch finds no GPU. Install its build for CUDA, or add --tiny.")
    rows: list[tuple[float, float]] = []

    class Clock(transformers.TrainerCallback):
        def on_log(self, *_: Any, logs: Any = None, **more: Any) -> None:
            rows.extend([(time.perf_counter(), logs["loss"])] if "loss" in logs else [])

    name, own = {
        "finetune": ("SFT", {"max_length": case.context, "assistant_only_loss": True}),
        "dpo": ("DPO", {"max_length": case.context}),
        "grpo": ("GRPO", {"max_completion_length": case.context // 8, "num_generations": GROUP}),
    }[case.stage]
    settings = getattr(trl, f"{name}Config")(
        str(case.folder / "trl"),
        model_init_kwargs={"dtype": "float32" if case.tiny else "bfloat16"},
        per_device_train_batch_size=ROWS * (GROUP if name == "GRPO" else 1),
        learning_rate=RATE,
        max_steps=case.steps,
        logging_steps=1,
        gradient_checkpointing=False,
        bf16=not case.tiny,
        use_cpu=case.tiny,
        save_strategy="no",
        report_to=[],
        **own,
        **({"beta": BETA, "loss_type": "grpo"} if name == "GRPO" else {}),
    )
    trainer = getattr(trl, f"{name}Trainer")(
        str(case.folder / "model"),
        args=settings,
        train_dataset=datasets.Dataset.from_list(case.records),
        peft_config=peft.LoraConfig(r=RANK, lora_alpha=32, target_modules="all-linear"),
        callbacks=[Clock()],
        **({"reward_funcs": reward} if name == "GRPO" else {}),
    )

    def work() -> dict[str, Any]:
        trainer.train()
        return _figures(rows, None if case.tiny else torch.cuda.max_memory_allocated())

    return work


def _figures(rows: list[tuple[float, float]], peak: int | None) -> dict[str, Any]:
    times, losses = zip(*rows[:-LAST], strict=True)
    seconds = float(np.median(np.diff(times[UNTIMED - 1 :])))
    return {"seconds_per_step": seconds, "first_loss": losses[0], "peak_bytes": peak}


def _model(folder: Path, tiny: bool) -> Work:
    write_random_model(str(folder), "float32" if tiny else "bfloat16", **({} if tiny else SIZES))
    return lambda: None


def stage(name: str, folder: Path, rounds: int, tiny: bool) -> dict[str, Any]:
    if not (folder / "model").exists():
        with Side(_model, folder / "model", tiny):
            pass
    case, found = Case(name, folder, UNTIMED + rounds + LAST, tiny), []
    for prepare in (ours, peer):
        with Side(prepare, case) as side:
            found.append(side.result)
    mine, theirs = found
    ratio = theirs["seconds_per_step"] / mine["seconds_per_step"]
    # On its own samples, whichever they are, GRPO's loss is the mean advantage, which is 0.
    agrees = math.isclose(mine["first_loss"], theirs["first_loss"], rel_tol=5e-3, abs_tol=1e-2)
    met = {"first_loss": agrees}
    if not tiny:
        met |= {
            "ratio": ratio >= TARGETS[name],
            "memory": mine["peak_bytes"] <= theirs["peak_bytes"],
        }
    return {"lm": mine, "trl": theirs, "ratio": round(ratio, 2), "met": met}
