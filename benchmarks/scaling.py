"""Time and peak memory of one mixer's forward and backward pass, against the length.

    python benchmarks/scaling.py [--output=scaling.png] [--json] [--tiny]

Memory is what the compiled program reserves for its inputs, outputs and temporaries. The stride
and the block grow with the root of the length, which is what makes those two forms T^1.5. Each
exponent is the slope, on logarithmic axes, over the three greatest lengths.
"""

import math
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags
from flax import linen as nn

from lm.errors import import_extra
from lm.layers import (
    LSTM,
    Attention,
    Context,
    Convolution,
    LocalAttention,
    StridedAttention,
    TopKBlockAttention,
)
from lm.training import MeshShape, cpu
from lm.ui.output import print_json, print_table

LENGTHS, TINY_LENGTHS = (256, 512, 1024, 2048, 4096, 8192), (64, 128)
WIDTH, HEADS = 64, 4
MIXERS: dict[str, Callable[[int], nn.Module]] = {
    "recurrent": lambda length: LSTM(),
    "convolutional": lambda length: Convolution(),
    "local": lambda length: LocalAttention(HEADS, window=64),
    "strided": lambda length: StridedAttention(HEADS, stride=math.isqrt(length)),
    "top-k": lambda length: TopKBlockAttention(HEADS, block=math.isqrt(length) // 4),
    "full": lambda length: Attention(HEADS),
}
MEASURES = {"seconds": "time (s)", "megabytes": "peak memory (MB)"}

OUTPUT = flags.DEFINE_string("output", "scaling.png", "Where the plot goes. Empty: no plot.")
REPEATS = flags.DEFINE_integer("repeats", 5, "Timed passes at each length. The quickest counts.", 1)
JSON = flags.DEFINE_bool("json", False, "Print one JSON object in place of the tables.")
TINY = flags.DEFINE_bool("tiny", False, "Two short lengths, only to show that this runs.")


def measure(mixer: nn.Module, length: int, repeats: int) -> dict[str, float]:
    rng = np.random.default_rng(0)
    x = rng.standard_normal((1, length, WIDTH), np.float32)
    state, ctx = mixer.init_state(1, WIDTH, 0, x.dtype), Context(jnp.arange(length)[None])
    shapes = jax.eval_shape(mixer.init, jax.random.key(0), x, state, ctx)
    variables = jax.tree.map(lambda w: 0.1 * rng.standard_normal(w.shape, np.float32), shapes)

    def loss(variables: Any, x: jax.Array, ctx: Context) -> jax.Array:
        outputs: Any = mixer.apply(variables, x, state, ctx)
        return (outputs[0] ** 2).mean()

    inputs = jax.device_put((variables, x, ctx))
    program = jax.jit(jax.value_and_grad(loss, (0, 1))).lower(*inputs).compile()
    seconds = []
    for _ in range(1 + repeats):  # The first pass warms up.
        began = time.perf_counter()
        jax.block_until_ready(program(*inputs))
        seconds.append(time.perf_counter() - began)
    memory: Any = program.memory_analysis()
    peak = memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
    return {"seconds": min(seconds[1:]), "megabytes": peak / 1e6}


def curves(name: str, lengths: Sequence[int], repeats: int) -> dict[str, Any]:
    """For each measure, its values at `lengths` and its exponent."""
    print(f"Measuring {name}", file=sys.stderr)
    points = [measure(MIXERS[name](length), length, repeats) for length in lengths]
    result = {}
    for key in MEASURES:
        values = [point[key] for point in points]
        slope, _ = np.polyfit(np.log(lengths[-3:]), np.log(values[-3:]), 1)
        result[key] = {"values": values, "exponent": float(slope)}
    return result


def draw(figure: Any, lengths: Sequence[int], results: dict[str, Any]) -> None:
    for axes, (key, label) in zip(figure.subplots(1, 2), MEASURES.items(), strict=True):
        for name, result in results.items():
            legend = f"{name}: $T^{{{result[key]['exponent']:.2f}}}$"
            axes.loglog(lengths, result[key]["values"], marker="o", label=legend)
        axes.set_xticks(lengths, [f"{length:,}" for length in lengths])
        axes.set_xticks([], minor=True)
        axes.set(xlabel="length T", ylabel=label)
        axes.legend()


def main(_: Sequence[str]) -> None:
    plotting = import_extra("matplotlib.figure", "plots") if OUTPUT.value else None
    lengths = TINY_LENGTHS if TINY.value else LENGTHS
    cpu.set_up(MeshShape())  # As `lm train` does. Page faults would add to the long lengths alone.
    device = jax.devices()[0].device_kind
    results = {name: curves(name, lengths, REPEATS.value) for name in MIXERS}
    if JSON.value:
        print_json({"device": device, "lengths": lengths, "mixers": results})
    else:
        for key, label in MEASURES.items():
            rows = [[name, *r[key]["values"], r[key]["exponent"]] for name, r in results.items()]
            print_table(rows, [label, *map(str, lengths), "exponent"])
            print()
    if plotting:
        figure = plotting.Figure((10, 4), layout="constrained")
        figure.suptitle(f"Forward and backward pass of one mixer, width {WIDTH}, on {device}")
        draw(figure, lengths, results)
        figure.savefig(OUTPUT.value, dpi=150)


if __name__ == "__main__":
    app.run(main)
