"""The log-probability of given tokens, without ever holding the logits of a whole batch."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from lm import xla
from lm.layers.losses import forward
from lm.metrics.mean import Mean
from lm.models.networks import Decoder

MOST_LOGITS = {"cpu": 2**25, "gpu": 2**29}  # That one device holds at once.

Tree = Any
Term = Callable[[Tree, Array, Tree], Array]  # Weights, vectors `[B, t, D]` and labels -> a number.


def token_logprobs(
    decoder: Decoder,
    params: Tree,
    inputs: ArrayLike,
    targets: ArrayLike,
    positions: ArrayLike,
    key: Array | None = None,
) -> Array:
    """`[B, T]` three times -> `[B, T]`: the log-probability of each target after its input.

    It is 0 for padding and for a target of -1. It can be compiled and differentiated: the logits
    are made for one stretch of time after another, and again in the backward pass. With a `key`
    there is dropout.
    """
    inputs, targets, positions = map(jnp.asarray, (inputs, targets, positions))
    x = forward(decoder, params, key, inputs, positions, method="read").final
    return jnp.where(positions >= 0, logprobs_after(decoder, params, x, targets), 0)


def logprobs_after(
    decoder: Decoder, params: Tree, x: Array, targets: Array, temperature: float = 1.0
) -> Array:
    """`token_logprobs`, from the final vectors `[B, T, D]`."""

    def stretch(part: tuple[Array, Array]) -> Array:
        logits = decoder.bind({"params": params}).logits(part[0])
        return target_logprobs(logits if temperature == 1 else logits / temperature, part[1])

    whole, chunks = (x, jnp.maximum(targets, 0)), chunks_for(x, decoder.vocab_size)
    if chunks == 1:
        logprobs = stretch(whole)
    else:
        logprobs = _joined(jax.lax.map(jax.checkpoint(stretch), _split(whole, chunks)), x.shape[1])
    return jnp.where(targets >= 0, logprobs, 0)


def chunks_for(x: Array, vocab_size: int) -> int:
    """In how many stretches of time the logits of vectors `[B, T, D]` are to be made."""
    rows, length = len(x) // max(jax.sharding.get_abstract_mesh().size, 1), x.shape[1]
    most = MOST_LOGITS.get(xla.platform(), MOST_LOGITS["gpu"])
    needed = max(-(-rows * length * vocab_size // most), 1)
    return min(1 << (needed - 1).bit_length(), length)


class Predictions(NamedTuple):
    """A task's scores for each of several choices, beside the right ones."""

    logits: Array  # [N, C]
    targets: Array  # [N], and -1 where the right choice is not known.
    weights: Array  # [N], and 0 or False for what is not to be learned from, such as padding.

    def losses(self) -> Array:
        """`[N]`: the negative log-probability of each target, and 0 where there is none."""
        return jnp.where(self.targets >= 0, -target_logprobs(self.logits, self.targets), 0)

    def mean(self, values: Array) -> Mean:
        total = jnp.sum(values * self.weights, where=self.weights > 0)
        return Mean(total, jnp.sum(self.weights, dtype=jnp.float32))

    def cross_entropy(self) -> Mean:
        return self._replace(weights=self.weights * (self.targets >= 0)).mean(self.losses())


@jax.custom_vjp
def target_logprobs(logits: Array, targets: Array) -> Array:
    """`[..., V]` and `[...]` -> `[...]`.

    The gradient is written out, because the derived one stores a second array as large as `logits`.
    """
    return _forward(logits, targets)[0]


def _forward(logits: Array, targets: Array) -> tuple[Array, tuple[Array, Array, Array]]:
    log_total = jax.nn.logsumexp(logits, -1, keepdims=True)
    chosen = jnp.take_along_axis(logits, targets[..., None], -1)
    return (chosen - log_total)[..., 0], (logits, targets, log_total)


def _backward(saved: tuple[Array, Array, Array], cotangent: Array) -> tuple[Array, None]:
    logits, targets, log_total = saved
    is_target = jnp.arange(logits.shape[-1]) == targets[..., None]
    return (is_target - jnp.exp(logits - log_total)) * cotangent[..., None], None


target_logprobs.defvjp(_forward, _backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def sum_in_chunks(term: Term, chunks: int, weights: Tree, x: Array, labels: Tree) -> Array:
    """The sum of `term` over `chunks` stretches of time. It must give nothing for zero labels,
    with which the last stretch is padded.

    Each stretch's gradient is taken in the forward pass, so nothing is kept or recomputed.
    """
    return jax.lax.map(lambda part: term(weights, *part), _split((x, labels), chunks)).sum()


def _sum_forward(
    term: Term, chunks: int, weights: Tree, x: Array, labels: Tree
) -> tuple[Array, Tree]:
    leaves, structure = jax.tree.flatten(weights)
    # The codes of a quantized matrix have no gradient.
    floats = [leaf if jnp.issubdtype(leaf.dtype, jnp.floating) else None for leaf in leaves]

    def term_of(floats: list[Array | None], *part: Tree) -> Array:
        given = (leaf if x is None else x for leaf, x in zip(leaves, floats, strict=True))
        return term(jax.tree.unflatten(structure, given), *part)

    def add(d_floats: Tree, part: Tree) -> tuple[Tree, Tree]:
        total, (d_part, d_x) = jax.value_and_grad(term_of, (0, 1))(floats, *part)
        return jax.tree.map(jnp.add, d_floats, d_part), (total, d_x)

    zeros = jax.tree.map(jnp.zeros_like, floats)
    d_floats, parts = jax.lax.scan(add, zeros, _split((x, labels), chunks))
    totals, d_x = parts
    return totals.sum(), (jax.tree.unflatten(structure, d_floats), _joined(d_x, x.shape[1]))


def _sum_backward(term: Term, chunks: int, gradients: Tree, cotangent: Array) -> tuple[Tree, ...]:
    return *jax.tree.map(lambda d: (d * cotangent).astype(d.dtype), gradients), None


sum_in_chunks.defvjp(_sum_forward, _sum_backward)


def _split(tree: Tree, chunks: int) -> Tree:
    """Along time, so that the batch stays split over the devices as it is."""

    def split(x: Array) -> Array:
        x = jnp.pad(x, [(0, 0), (0, -x.shape[1] % chunks), *[(0, 0)] * (x.ndim - 2)])
        return x.reshape(len(x), chunks, -1, *x.shape[2:]).swapaxes(0, 1)

    return jax.tree.map(split, tree)


def _joined(parts: Array, length: int) -> Array:
    return parts.swapaxes(0, 1).reshape(parts.shape[1], -1, *parts.shape[3:])[:, :length]
