"""muP's coordinate check: how far a few steps move the activations, at each width.

Under muP the sizes are about the same at every width. With `model.base_width=0` they grow.

usage: python scripts/coordinate_check.py [WIDTH ...]
"""

import sys
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import lm
from lm.experiment.assembly import optimizer_for
from lm.problem import Setup

STEPS, ROWS, LENGTH, VOCABULARY = 3, 4, 16, 64


def changes(settings: Mapping[str, Any]) -> dict[str, float]:
    """The root mean square of the change in the last block's output, and in the logits."""
    constant = {"optimizer.warmup": 0.0, "optimizer.decay": "constant"}
    config = lm.load_config("scaling", {"optimizer.learning_rate": 1e-3, **constant, **settings})
    model, optimizer = Setup.of(config).network(VOCABULARY), optimizer_for(config, STEPS)
    tokens = np.random.default_rng(0).integers(VOCABULARY, size=(ROWS, LENGTH + 1))
    inputs = tokens[:, :-1], np.tile(np.arange(LENGTH), (ROWS, 1))

    def loss(params: Any) -> tuple[jax.Array, dict[str, jax.Array]]:
        bound = model.bind({"params": params})
        read = bound.read(*inputs)
        logits = bound.logits(read.final)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:])
        return losses.mean(), {"stream": read.layers[-1], "logits": logits}

    def step(state: Any, index: jax.Array) -> Any:
        params, moments = state
        grads, seen = jax.grad(loss, has_aux=True)(params)
        updates, moments = optimizer.rule.update(grads, moments, params)
        updates = optax.tree.scale(optimizer.schedule(index), updates)
        return (optax.apply_updates(params, updates), moments), seen

    @jax.jit
    def run(key: jax.Array) -> Any:
        params = model.init(key, *inputs)["params"]
        return jax.lax.scan(step, (params, optimizer.rule.init(params)), jnp.arange(STEPS + 1))[1]

    seen = run(jax.random.key(0))
    return {name: float(np.sqrt(np.mean(np.square(x[-1] - x[0])))) for name, x in seen.items()}


def main(widths: list[int]) -> None:
    print("optimizer", "muP", "change of", *widths, sep="\t")
    for name in ("adamw", "muon"):
        for base_width in (widths[0], 0):
            keys = {"optimizer.name": name, "model.base_width": base_width}
            found = [changes(keys | {"model.width": width}) for width in widths]
            for part in found[0]:
                sizes = (f"{each[part]:.3f}" for each in found)
                print(name, "yes" if base_width else "no", part, *sizes, sep="\t", flush=True)


if __name__ == "__main__":
    main([int(width) for width in sys.argv[1:]] or [32, 128, 512])
