"""Optimizers, with the learning rate kept apart so that recovery can lower it."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from lm import xla
from lm.errors import require, require_choice
from lm.training.protocols import Tree
from lm.training.trees import name_of

_DECAYS = {
    "linear": lambda done: 1 - done,
    "cosine": lambda done: (1 + jnp.cos(jnp.pi * done)) / 2,
    "constant": jnp.ones_like,
}


class Optimizer(NamedTuple):
    """The step applies `schedule(step)` times the update of `rule`."""

    rule: optax.GradientTransformation  # Any optax optimizer, with a learning rate of 1.
    schedule: optax.Schedule


def make_optimizer(
    steps: int,
    name: str = "adamw",
    learning_rate: float = 3e-3,
    warmup: float = 0.05,
    decay: str = "linear",
    final: float = 0.0,
    weight_decay: float = 0.1,
    b1: float = 0.9,
    b2: float = 0.99,
    clip: float = 1.0,
) -> Optimizer:
    """One of the usual optimizers.

    Args:
      steps: The length of the run.
      name: "sgd", "adam", "adamw", or "muon", which leaves embeddings and vectors to AdamW.
      learning_rate: At the peak.
      warmup: The share of the steps over which the rate rises linearly.
      decay: "linear", "cosine" or "constant".
      final: The share of the peak rate that the decay ends on.
      weight_decay: For "adamw" and "muon". Biases and the norms' scales are spared.
      b1: Adam's first-moment decay, and SGD's momentum.
      b2: Adam's second-moment decay.
      clip: The largest global norm of the gradient. 0: no clipping.
    """
    require_choice("optimizer", name, ("sgd", "adam", "adamw", "muon"))
    require_choice("decay", decay, _DECAYS)
    require(
        0 < learning_rate < math.inf, f"The learning rate must be above 0, not {learning_rate}."
    )
    for key, share in {"warmup": warmup, "final": final}.items():
        require(0 <= share <= 1, f"optimizer.{key} is a share, from 0 to 1, and not {share}.")
    for key, beta in {"b1": b1, "b2": b2}.items():
        require(0 <= beta < 1, f"optimizer.{key} must be at least 0 and below 1, not {beta}.")
    for key, size in {"weight_decay": weight_decay, "clip": clip}.items():
        require(0 <= size < math.inf, f"optimizer.{key} must be 0 or more, not {size}.")

    rule: optax.GradientTransformation
    if name == "sgd":
        rule = optax.sgd(1.0, momentum=b1 or None)
    else:
        decay_rate = 0.0 if name == "adam" else weight_decay
        rule = optax.adamw(1.0, b1, b2, weight_decay=decay_rate, mask=_matrices)
    if name == "muon":
        # Scaled to the usual size of an Adam update, so that one learning rate serves both.
        muon = optax.contrib.muon(1.0, weight_decay=weight_decay, consistent_rms=0.2)
        rule = optax.partition({"muon": _in_bfloat16(muon), "adamw": rule}, _muon_or_adamw)
    rising = round(warmup * steps)

    def schedule(step: jax.typing.ArrayLike) -> jax.Array:
        done = jnp.clip((jnp.asarray(step) - rising) / max(steps - rising, 1), 0, 1)
        share = final + (1 - final) * _DECAYS[decay](done)
        return learning_rate * jnp.minimum((step + 1) / max(rising, 1), share)

    clipping = optax.clip_by_global_norm(clip) if clip else optax.identity()
    return Optimizer(optax.chain(clipping, rule), schedule)


def _in_bfloat16(rule: optax.GradientTransformation) -> optax.GradientTransformation:
    """With bfloat16 products where the device has them, as Muon's authors orthogonalise."""

    def update(updates: Tree, state: Tree, params: Tree = None) -> tuple[Tree, Tree]:
        if not xla.has_bfloat16():
            return rule.update(updates, state, params)
        with jax.default_matmul_precision("BF16_BF16_F32"):
            return rule.update(updates, state, params)

    return optax.GradientTransformation(rule.init, update)


def _matrices(params: Tree) -> Tree:
    return jax.tree.map(lambda x: x.ndim >= 2, params)


def _muon_or_adamw(params: Tree) -> Tree:
    return jax.tree.map_with_path(
        lambda path, x: "muon" if x.ndim == 2 and "embedding" not in name_of(path) else "adamw",
        params,
    )
