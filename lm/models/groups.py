"""A group of completions for each prompt: sampling them, and their log-probabilities.

Both read a prompt once, and not once for each of its completions. Both can be compiled for a mesh.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from lm import xla
from lm.layers import State
from lm.layers.device import look_up_in_rows, shard
from lm.layers.losses import forward
from lm.layers.timeline import close_gaps
from lm.layers.weights import takes_weights, unpacked
from lm.models.likelihood import logprobs_after
from lm.models.networks import Decoder
from lm.models.running import for_few_rows

FEW_SAMPLES = 128  # Up to so many rows, a CPU steps quicker with the layout `for_few_rows`.

Tree = Any


class Sampled(NamedTuple):
    tokens: Array  # [P, G, T], and -1 after the token that ends a completion.
    logprobs: Array  # [P, G, T], at the temperature, and 0 there.
    entropy: Array  # [P, G], summed over the tokens.


def sample_groups(
    decoder: Decoder,
    params: Tree,
    prompts: Array,
    key: Array,
    group: int,
    max_tokens: int,
    ends: tuple[int, ...],
    temperature: float = 1.0,
) -> Sampled:
    """`group` completions of each of `prompts`, `[P, S]`, whose padding is -1 and comes last."""
    state, token, position = _read_prompts(decoder, params, prompts, group, max_tokens)
    rows = len(token)
    if xla.platform() == "cpu" and rows <= FEW_SAMPLES and takes_weights(decoder):
        params = for_few_rows(unpacked(params))
    network = decoder.bind({"params": params})

    def step(carry: tuple[Array, Array, Array, State, Sampled]) -> Any:
        t, token, live, state, made = carry
        positions = jnp.where(live, position + t, -1)[:, None]
        read: Any = decoder.apply(
            {"params": params}, token[:, None], positions, state=state, method="read"
        )
        logits = network.logits(read.final[:, 0]) / temperature
        token, logprob, entropy = _draw(jax.random.fold_in(key, t), logits)
        made = Sampled(
            made.tokens.at[:, t].set(jnp.where(live, token, -1)),
            made.logprobs.at[:, t].set(jnp.where(live, logprob, 0)),
            made.entropy + jnp.where(live, entropy, 0),
        )
        return t + 1, token, live & ~jnp.isin(token, jnp.array(ends, int)), read.state, made

    shape = rows, max_tokens
    made = Sampled(jnp.full(shape, -1, jnp.int32), jnp.zeros(shape), jnp.zeros(rows))
    first = jnp.int32(0), token, position >= 0, state, made
    made = jax.lax.while_loop(lambda c: (c[0] < max_tokens) & c[2].any(), step, first)[-1]
    return jax.tree.map(lambda x: x.reshape(len(prompts), group, *x.shape[1:]), made)


def group_logprobs(
    decoder: Decoder, params: Tree, prompts: Array, completions: Array, temperature: float = 1.0
) -> Array:
    """`[P, S]` and `[P, G, T]`, padded with -1 -> `[P, G, T]`. It can be differentiated."""
    prompts, (_, group, length) = jnp.asarray(prompts), completions.shape
    targets = shard(jnp.reshape(completions, (-1, length)))
    if xla.platform() == "cpu":
        state, last, position = _read_prompts(decoder, params, prompts, group, 0)
        inputs = jnp.concatenate([last[:, None], jnp.maximum(targets[:, :-1], 0)], 1)
        positions = jnp.where(targets >= 0, position[:, None] + jnp.arange(length), -1)
        x = forward(decoder, params, None, inputs, positions, state=state, method="read").final
    else:  # A fused kernel takes no cache, and saves more than reading the prompts again costs.
        whole = jnp.concatenate([prompts.repeat(group, 0), targets], 1)
        inputs = close_gaps(whole, whole >= 0)[0][:, :-1]
        positions = jnp.where(inputs >= 0, jnp.arange(inputs.shape[1]), -1)
        x = forward(
            decoder, params, None, jnp.maximum(inputs, 0), positions, packed=False, method="read"
        ).final
        last = jnp.maximum((prompts >= 0).sum(1) - 1, 0).repeat(group)
        x = look_up_in_rows(x, last[:, None] + jnp.arange(length))
    return logprobs_after(decoder, params, x, targets, temperature).reshape(completions.shape)


def _read_prompts(
    decoder: Decoder, params: Tree, prompts: Array, group: int, room: int
) -> tuple[State, Array, Array]:
    """For each completion: the state before its prompt's last token, that token, and its position.

    The state has `room` for more tokens. A prompt that is all padding has the position -1.
    """
    position = (prompts >= 0).sum(1, dtype=jnp.int32) - 1
    prompts, steps = jnp.maximum(prompts, 0), jnp.arange(prompts.shape[1])
    state = decoder.init_state(len(prompts), len(steps) + room)
    positions = jnp.where(steps < position[:, None], steps, -1)
    state = forward(decoder, params, None, prompts, positions, state=state, method="read").state
    last = prompts[jnp.arange(len(prompts)), position]
    return jax.tree.map(lambda x: shard(x.repeat(group, 0)), (state, last, position))


def _draw(key: Array, logits: Array) -> tuple[Array, Array, Array]:
    """`[N, V]` -> a token for each row, its log-probability, and the entropy of the row.

    A block of the vocabulary is drawn, and then a token in it. That is exact, and takes `2 sqrt(V)`
    random numbers in place of V, which on a CPU would cost as much as the network.
    """
    (rows, size), (outer, inner) = logits.shape, jax.random.split(key)
    width = math.isqrt(size)
    logits -= logits.max(1, keepdims=True)
    blocks = jnp.pad(logits, [(0, 0), (0, -size % width)], constant_values=-1e30)
    blocks = blocks.reshape(rows, -1, width)
    weights = jnp.exp(blocks)
    masses = weights.sum(2)
    block, total = jax.random.categorical(outer, jnp.log(masses)), masses.sum(1)
    within = blocks[jnp.arange(rows), block]
    place = jax.random.categorical(inner, within)
    logprob = within[jnp.arange(rows), place] - jnp.log(total)
    entropy = jnp.log(total) - (weights * blocks).sum((1, 2)) / total
    return (block * width + place).astype(jnp.int32), logprob, entropy
