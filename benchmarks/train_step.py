"""The step that `lm train` takes, beside the same model in PyTorch, on the CPU.

A step is the loss, its gradient, clipping and AdamW. Both sides start from the same weights, and
must give the same losses.
"""

import contextlib
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from sides import CannotRun, Options, Row, Side, Work, compare, take_turns

LAYERS, HEADS, LSTM_LAYERS = 4, 4, 2
RATE, BETAS, WEIGHT_DECAY, CLIP = 1e-4, (0.9, 0.99), 0.1, 1.0

ARCHITECTURES: dict[str, dict[str, Any]] = {  # As changes to the config `shakespeare`.
    "shakespeare": {},
    "nanoGPT": {
        "model.positions": "learned",
        "model.norm": "layer",
        "model.mixer.query_key_norm": False,
        "model.mlp.activation": "gelu",
    },
    "LSTM": {
        "model.layers": LSTM_LAYERS,
        "model.mlp": None,
        "model.positions": "none",
        "model.norm": "none",
        "model.residual": False,
    },
}


class Case(NamedTuple):
    architecture: str
    width: int
    shape: tuple[int, int, int]  # Rows, tokens in each, and the vocabulary.
    steps: int  # In a turn.
    dtype: str = "float32"


def ours(case: Case, file: Path) -> Work:
    """Also leaves its batch and its first weights in `file`."""
    from turns import load_as_the_command, random_batch, trainer_steps

    from lm.config import spec
    from lm.experiment.assembly import abstract_stepper
    from lm.layers import LSTM
    from lm.training import make_optimizer

    rows, length, vocab_size = case.shape
    sizes: dict[str, Any] = {
        "model.width": case.width,
        "train.batch_size": rows,
        "data.context": length,
    }
    sizes["model.dtype"] = case.dtype
    config = load_as_the_command("shakespeare", ARCHITECTURES[case.architecture] | sizes).unlock()
    if case.architecture == "LSTM":
        config.model.mixer = spec(LSTM)
    else:  # With outputs that start at zero, the first losses would check little.
        config.model.mixer.zero_init = config.model.mlp.zero_init = False
    config.optimizer = spec(make_optimizer, learning_rate=RATE, warmup=0.0, decay="constant")
    config.optimizer.update(b1=BETAS[0], b2=BETAS[1], weight_decay=WEIGHT_DECAY, clip=CLIP)
    batch = random_batch(*case.shape)
    steps, weights = trainer_steps(abstract_stepper(config, vocab_size, steps=1), batch)
    np.savez(file, inputs=batch.inputs, targets=batch.targets, **weights)  # type: ignore[arg-type]
    return lambda: steps(case.steps)


def peer(case: Case, file: Path, compiled: bool) -> Work:
    import torch
    import torch_models

    weights = dict(np.load(file))
    inputs, targets = (torch.tensor(weights.pop(name)).long() for name in ("inputs", "targets"))
    model: Any
    if case.architecture == "LSTM":
        model = torch_models.LSTM(weights, LSTM_LAYERS)
    else:
        model = torch_models.Transformer(weights, LAYERS, HEADS, inputs.shape[1])
    optimizer = torch_models.adamw(model.parameters(), RATE, BETAS, WEIGHT_DECAY)
    if case.dtype == "bfloat16":
        model.forward = torch.autocast("cpu", torch.bfloat16)(model.forward)
    model = torch.compile(model) if compiled else model

    def work() -> float:
        for _ in range(case.steps):
            loss = torch_models.descend(model, optimizer, CLIP, inputs, targets)
        return float(loss)

    return work


def measure(case: Case, work: str, targets: dict[str, float], options: Options) -> Iterator[Row]:
    file = options.scratch / "start.npz"
    with contextlib.ExitStack() as stack:
        mine = stack.enter_context(Side(ours, case, file))
        peers = {
            name: stack.enter_context(Side(peer, case, file, name == "torch.compile"))
            for name in targets
        }
        for name, side in peers.items():
            if not np.isclose(mine.result, side.result, rtol=1e-4):
                raise CannotRun(f"{work}: our loss is {mine.result}, and {name}'s {side.result}.")
        take_turns([mine, *peers.values()], options.rounds(21))
        for name, side in peers.items():
            yield compare(work, name, targets[name], mine, side, steps_in_a_turn=case.steps)


def transformer_rows(options: Options) -> Iterator[Row]:
    """At the batch of nanoGPT's recipe for a CPU."""
    if options.tiny:
        case = Case("shakespeare", 16, (2, 8, 68), 3)
        yield from measure(case, "tiny Transformer step", {"eager PyTorch": 1.2}, options)
        return
    targets = {"eager PyTorch": 1.2, "torch.compile": 1.0}
    for architecture in ("nanoGPT", "shakespeare"):
        for width, steps in [(128, 8), (256, 3)]:
            case = Case(architecture, width, (12, 64, 68), steps)
            yield from measure(case, f"step of {architecture}, width {width}", targets, options)


def bfloat16_rows(options: Options) -> Iterator[Row]:
    """Beside the quicker of the peer's two precisions, if the CPU has bfloat16 instructions."""
    described = Path("/proc/cpuinfo")
    if not options.tiny and not (described.exists() and re.search("bf16", described.read_text())):
        print("This CPU lists no bfloat16 instructions, so that row is left out.", file=sys.stderr)
        return
    size = (16, (2, 8, 68), 1) if options.tiny else (256, (12, 64, 68), 3)
    case, file = Case("shakespeare", *size, "bfloat16"), options.scratch / "start.npz"
    with (
        Side(ours, case, file) as mine,
        Side(peer, case, file, not options.tiny) as narrow,
        Side(peer, case._replace(dtype="float32"), file, not options.tiny) as wide,
    ):
        if not np.allclose(mine.result, [narrow.result, wide.result], rtol=0.02):
            raise CannotRun(f"Our loss is {mine.result}, and PyTorch's {narrow.result}.")
        take_turns([mine, narrow, wide], options.rounds(21))
    best = min(narrow, wide, key=lambda side: side.cost().seconds)
    name = f"torch.compile, {'bfloat16' if best is narrow else 'float32'}"
    yield compare(f"step in bfloat16, width {case.width}", name, 1.2, mine, best)


def lstm_rows(options: Options) -> Iterator[Row]:
    """At the batch and vocabulary that Zaremba et al. (2014) use for the Penn Treebank."""
    cases = [Case("LSTM", 200, (20, 20, 10_000), 5), Case("LSTM", 650, (20, 35, 10_000), 1)]
    for case in [Case("LSTM", 16, (2, 8, 68), 3)] if options.tiny else cases:
        work = f"step of an LSTM, 2 x {case.width}"
        yield from measure(case, work, {"torch.nn.LSTM": 1.0}, options)
