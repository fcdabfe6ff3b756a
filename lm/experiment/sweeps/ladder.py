"""The sizes and budgets of a scaling study, chosen to suit the corpus."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from lm.config import build
from lm.config.overrides import with_settings
from lm.config.specs import flatten
from lm.errors import UserError, require
from lm.experiment.assembly import abstract_stepper, active_parameters
from lm.experiment.sweeps.checks import with_mesh_here
from lm.experiment.sweeps.law import FEWEST_POINTS, Rungs
from lm.experiment.sweeps.plan import Ladder
from lm.problem import Plan, Setup
from lm.readable import short

FEWEST_STEPS = 100  # A shorter run is mostly warm-up, and follows no law.
FEWEST_SIZES = 3  # At each budget, for its best to lie between two others.
SHRINK = 0.8  # The step by which budgets are lowered to fit a corpus.

Runs = list[tuple[float, int, int]]  # The budget, width and steps of each.


def climb(
    ladder: Ladder, config: ConfigDict, prepare: Callable[[ConfigDict], Any]
) -> tuple[dict[str, dict[str, int]], Rungs]:
    """The variants by name, with the held-out one last. `prepare` gives the plan of a config."""
    train = config.train
    require(
        Setup.of(config).is_neural and "width" in config.model and not config.init,
        "A ladder is of new networks of several widths. Give it such a model, and no init.",
    )
    require(
        0 < train.max_flops < math.inf and not train.steps,
        "A ladder sets the steps of each run. Give the largest run's FLOPs as train.max_flops, and "
        "leave out train.steps.",
    )
    build(config.problem).task_without_data(Setup.of(config), 256)
    plan: Plan = prepare(config)
    batch, keys = train.batch_size * config.data.context, flatten(config.model)
    # Rotary positions turn pairs of numbers, so a head's width must be even.
    multiple = math.lcm(8, *(2 * n for key, n in keys.items() if key.endswith(".heads") and n))

    def count(width: int) -> int:
        return size_of(with_settings(config, {"model.width": width}), plan.tokenizer.vocab_size)

    widths = [multiple, 8 * multiple, 64 * multiple]
    counts = np.polyfit(widths, list(map(count, widths)), 2).tolist()
    corpus = plan.steps_per_epoch * batch
    rungs = Rungs([], train.max_flops, corpus, train.epochs, counts, multiple)

    def tokens(runs: Runs) -> int:
        return batch * max(steps for *_, steps in runs)

    top, needed = train.max_flops, 0
    while (runs := _runs(ladder, rungs, top, batch)) and tokens(runs) > train.epochs * corpus:
        top, needed = float(f"{SHRINK * top:.2g}"), tokens(runs)
    require(
        runs or needed,
        f"train.max_flops={top:.3g} is too little for a ladder: its smallest budget must give "
        f"{FEWEST_SIZES} widths {FEWEST_STEPS} steps each. Raise it, or lower train.batch_size.",
    )
    if not runs:
        raise UserError(
            f"{config.data.mix or config.data.train} is too small for a scaling law. It has "
            f"{short(corpus)} tokens to train on, and the smallest ladder needs "
            f"{short(needed / train.epochs)}, to be read at most {train.epochs:g} times. A law of "
            "text that is repeated more would mislead. Give more text."
        )
    names = [f"{budget:.3g} FLOPs, width {width}" for budget, width, _ in runs]
    settings = ({"model.width": width, "train.steps": steps} for _, width, steps in runs)
    variants = dict(zip([*names[:-1], f"{names[-1]} (held out)"], settings, strict=True))
    return variants, rungs._replace(budgets=[budget for budget, *_ in runs])


def size_of(config: ConfigDict, vocab_size: int) -> int:
    """The law's N: the active parameters, so that training takes 6 N D FLOPs with experts too."""
    stepper = abstract_stepper(with_mesh_here(config), vocab_size, steps=1)
    return active_parameters(config, stepper.abstract_state.params)


def _runs(ladder: Ladder, rungs: Rungs, top: float, batch: int) -> Runs:
    """None, if `top` leaves too little for the smallest budget."""

    def run(budget: float, width: int) -> tuple[float, int, int]:
        return budget, width, round(budget / (6 * np.polyval(rungs.counts, width) * batch))

    runs: Runs = []
    for share in sorted(ladder.budgets):
        guess = math.sqrt(share * top / (6 * ladder.tokens_per_parameter))
        widths = sorted({rungs.width(guess * factor) for factor in ladder.sizes})
        own = [each for w in widths if (each := run(share * top, w))[2] >= FEWEST_STEPS]
        if len(own) < FEWEST_SIZES:
            return []
        runs += own
    return [*runs, run(top, max(w for _, w, _ in runs))] if len(runs) >= FEWEST_POINTS else []
