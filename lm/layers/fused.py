"""Attention in one kernel, which never stores the scores: choosing the kernel, and calling it."""

import functools
import logging

import jax
import jax.numpy as jnp
from jax import Array

from lm import xla
from lm.errors import require_choice
from lm.layers.context import Context
from lm.layers.sharding import on_each_device

KERNELS = ("auto", "plain", "cudnn", "flash", "splash")
SHORTEST = 128  # Below this length the scores are small, and the plain form is as good.

_log = logging.getLogger(__name__)


def choose(wanted: str, query: Array, ctx: Context, obstacle: str) -> str:
    """The kernel for one pass over queries `[B, T, H, d]`, given any `obstacle` already seen."""
    require_choice("attention kernel", wanted, KERNELS)
    kernel = wanted
    if wanted == "auto":
        on_gpu = "flash" if ctx.packed or not ctx.causal else "cudnn"
        kernel = {"gpu": on_gpu, "tpu": "splash"}.get(xla.platform(), "plain")
    if kernel == "plain" or (wanted == "auto" and query.shape[1] < SHORTEST):
        return "plain"
    if obstacle := obstacle or _obstacle(kernel, query, ctx):
        _log_once(f"Attention is not fused: the {kernel} kernel cannot take {obstacle}.")
        return "plain"
    _log_once(f"Attention is fused, with the {kernel} kernel.")
    return kernel


def attend(
    kernel: str, query: Array, keys: Array, values: Array, ctx: Context, window: int
) -> Array:
    """Scaled queries `[B, T, H, d]` and `[B, T, G, d]` twice. A `window` of 0 is no limit."""
    call = {"cudnn": _cudnn, "flash": _flash, "splash": _splash}[kernel]
    local = functools.partial(call, causal=ctx.causal, window=window)
    with jax.named_scope("fused_attention"):  # For profiles, and for the count of FLOPs.
        return on_each_device(local, query, keys, values, ctx.positions)


def _obstacle(kernel: str, query: Array, ctx: Context) -> str:
    backend, width = xla.platform(), query.shape[-1]
    if ctx.encoding.biases:
        return "positions that bias the scores"
    # On a CPU the Pallas kernels are interpreted, which is how they are tested.
    if backend not in {"cudnn": ["gpu"], "flash": ["gpu", "cpu"], "splash": ["tpu", "cpu"]}[kernel]:
        return f"a {backend.upper()}"
    if backend == "gpu":
        generation = xla.device().compute_capability.partition(".")[0]
        if not generation.isdecimal() or int(generation) < 8:
            return "a GPU other than NVIDIA's from Ampere on"
        if query.dtype == jnp.float32:
            return "float32"
    if kernel == "cudnn" and (ctx.packed or not ctx.causal):
        return "packed documents or an encoder's padding"
    if kernel != "splash" and (width > 128 or width % 8):
        return f"heads of width {width}"
    return ""


@functools.cache
def _log_once(message: str) -> None:
    _log.info("%s", message)


def _cudnn(
    query: Array, keys: Array, values: Array, positions: Array, causal: bool, window: int
) -> Array:
    return jax.nn.dot_product_attention(
        query,
        keys,
        values,
        scale=1.0,
        is_causal=causal,
        local_window_size=(window - 1, 0) if window else None,
        implementation="cudnn",
    )


def _flash(
    query: Array, keys: Array, values: Array, positions: Array, causal: bool, window: int
) -> Array:
    from lm.layers import flash  # Pallas takes a while to import.

    length, width = query.shape[1], query.shape[-1]
    positions = _padded(positions, flash.BLOCK, fill=-1)
    whole_width = max(16, 1 << (width - 1).bit_length())  # Triton's arrays are powers of two.
    heads = (_padded(_padded(x, flash.BLOCK), whole_width, axis=3) for x in (query, keys, values))
    index = jnp.broadcast_to(jnp.arange(positions.shape[1]), positions.shape)
    first, last = jax.lax.cummax(jnp.where(positions == 0, index, 0), 1), index
    if not causal:
        ends = jnp.roll(positions == 0, -1, 1)
        last = jax.lax.cummin(jnp.where(ends, index, index[:, -1:]), 1, reverse=True)
    if window:
        first, last = jnp.maximum(first, index - window + 1), jnp.minimum(last, index + window - 1)
    spans = flash.Spans(first, last, (positions >= 0).astype(jnp.int32))
    return flash.flash_attention(*heads, spans)[:, :length, :, :width]


def _splash(
    query: Array, keys: Array, values: Array, positions: Array, causal: bool, window: int
) -> Array:
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    length, positions = query.shape[1], _padded(positions, 128, fill=-1)
    reach = window - 1 if window else None
    shape, sides = (positions.shape[1],) * 2, (reach, 0 if causal else reach)
    mask = splash.LocalMask(shape, sides, offset=0) if causal or window else splash.FullMask(shape)
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([mask] * query.shape[2]), interpret=xla.platform() == "cpu"
    )
    documents = jnp.where(positions >= 0, jnp.cumsum(positions == 0, 1), -1)
    heads = (_padded(x, 128).swapaxes(1, 2) for x in (query, keys, values))
    return jax.vmap(kernel)(*heads, splash.SegmentIds(documents, documents)).swapaxes(1, 2)[
        :, :length
    ]


def _padded(x: Array, multiple: int, axis: int = 1, fill: int = 0) -> Array:
    widths = [(0, -size % multiple if i == axis else 0) for i, size in enumerate(x.shape)]
    return jnp.pad(x, widths, constant_values=fill)
