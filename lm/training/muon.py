"""Muon (Jordan et al., 2024). Its momentum and its state are optax's.

optax's Newton-Schulz iteration is a loop for each matrix. A CPU runs one loop at a time, and on one
core if the matrix is small, so here the iteration is written out.
"""

import contextlib
import math
from typing import Any

import jax
import optax
from jax import Array

from lm import xla
from lm.training.protocols import Tree

_EACH_MATRIX = optax.contrib.MuonDimensionNumbers(-2, -1)  # Any axis before them is a stack's.
_RMS = 0.2  # The usual size of an Adam update, so that one rate serves both.
_STEPS, _COEFFICIENTS = 5, (3.4445, -4.7750, 2.0315)


def muon(weight_decay: float, momentum: float, warmup: int) -> optax.GradientTransformation:
    """With a learning rate of 1, for matrices and stacks of them."""

    def with_momentum(beta: Any) -> optax.GradientTransformation:
        return optax.contrib.muon(
            1.0,
            ns_steps=0,
            beta=beta,
            muon_weight_dimension_numbers=_EACH_MATRIX,
            consistent_rms=_RMS,
        )

    rule = with_momentum(momentum)
    if warmup:
        first = max(1 - 3 * (1 - momentum), 0)  # As modded-nanogpt goes from 0.85 to 0.95.
        rule = optax.inject_hyperparams(with_momentum)(
            optax.linear_schedule(first, momentum, warmup)
        )

    def change(direction: Array, weight: Array) -> Array:
        scale = _RMS * math.sqrt(max(direction.shape[-2:]))  # Its norm, as optax leaves it.
        return scale * _orthogonalized(direction / scale) - weight_decay * weight

    def update(updates: Tree, state: Tree, params: Tree = None) -> tuple[Tree, Tree]:
        directions, state = rule.update(updates, state, params)
        # In bfloat16 where the device has it, as Muon's authors do.
        narrow = jax.default_matmul_precision("BF16_BF16_F32")
        with narrow if xla.has_bfloat16() else contextlib.nullcontext():
            return jax.tree.map(change, directions, params), state

    return optax.GradientTransformation(rule.init, update)


@jax.jit  # So that it is traced once for each shape.
def _orthogonalized(x: Array) -> Array:
    """`[..., M, N]`, with singular values of at most 1 -> the same with all of them near 1."""
    if x.shape[-2] > x.shape[-1]:
        return _orthogonalized(_stored(x.mT)).mT
    a, b, c = _COEFFICIENTS
    for _ in range(_STEPS):
        gram = _stored(x @ x.mT)
        x = _stored(a * x + _stored(b * gram + c * (gram @ gram)) @ x)
    return x


def _stored(x: Array) -> Array:
    """Or a CPU's compiler would transpose it for each product."""
    return jax.lax.optimization_barrier(x) if xla.platform() == "cpu" else x
