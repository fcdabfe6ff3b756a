"""The fused attention kernels, behind one signature. `fused.py` chooses among them.

Each takes scaled queries `[B, T, H, d]`, keys and values `[B, T, G, d]`, and positions `[B, T]`.
A `window` of 0 is no limit. Pallas takes a while to import, so it is imported where it is used.
"""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from lm import xla

Heads = tuple[Array, Array, Array]  # Queries, keys and values.


def device_is_present() -> bool:
    """Whether this machine has the device that programs are traced for."""
    own = jax.local_devices()[0]
    return (own.platform, own.device_kind) == xla.device()[:2]


@contextlib.contextmanager
def _gpu_assumed() -> Iterator[None]:
    """Answers what jax would ask of the GPU, so that a program for one lowers on any machine."""
    if xla.platform() != "gpu" or device_is_present():
        yield
        return
    from unittest import mock

    if jax.__version_info__ >= (0, 11):  # Triton's lowering looks the device up, later.
        gpu_info = importlib.import_module("jax._src.pallas.triton.gpu_info")
        capability = xla.device().compute_capability
        gpu_info.registry[jax.local_devices()[0].device_kind] = functools.partial(
            gpu_info.GpuInfo,
            gpu_version=None,
            arch_name=capability,
            compute_capability=int(capability.replace(".", "")),
        )
    version = "jax._src.cudnn.fused_attention_stablehlo.check_cudnn_version"
    with mock.patch(version, return_value=91800):
        yield


def cudnn(heads: Heads, positions: Array, causal: bool, window: int) -> Array:
    """NVIDIA's, for causal rows with no padding inside a document."""

    @_gpu_assumed()
    def whole_rows(heads: Heads) -> Array:
        return jax.nn.dot_product_attention(
            *heads,
            scale=1.0,
            is_causal=causal,
            local_window_size=(window - 1, 0) if window else None,
            implementation="cudnn",
        )

    return _by_document(whole_rows, heads, positions)


@_gpu_assumed()
def pallas(heads: Heads, positions: Array, causal: bool, window: int) -> Array:
    """jax's own for a GPU, which has no windows."""
    from jax.experimental.pallas.ops.gpu import attention

    query, keys, values = heads
    length, width = query.shape[1], query.shape[-1]
    keys, values = (jnp.repeat(x, query.shape[2] // x.shape[2], 2) for x in (keys, values))
    # Wide heads get half the block, for the 99 kB of shared memory that a consumer card has.
    halved = 2 if width > 64 else 1
    blocks = attention.BlockSizes(
        block_q=128 // halved,
        block_k=64,
        block_q_dkv=64 // halved,
        block_kv_dkv=64,
        block_q_dq=64,
        block_kv_dq=64 // halved,
    )
    out = attention.mha(
        *(_for_triton(x, blocks.block_q) for x in (query, keys, values)),
        _documents(_padded(positions, blocks.block_q, fill=-1)),
        causal=causal,
        block_sizes=blocks,
        num_warps=4,
        interpret=xla.platform() == "cpu",
    )
    return out[:, :length, :, :width]


@_gpu_assumed()
def flash(heads: Heads, positions: Array, causal: bool, window: int) -> Array:
    """Ours for a GPU, for windows over packed documents or in an encoder."""
    from lm.layers.flash import BLOCK, Spans, flash_attention

    length, width = heads[0].shape[1], heads[0].shape[-1]
    positions = _padded(positions, BLOCK, fill=-1)
    index = jnp.broadcast_to(jnp.arange(positions.shape[1]), positions.shape)
    first, last = jax.lax.cummax(jnp.where(positions == 0, index, 0), 1), index
    if not causal:
        ends = jnp.roll(positions == 0, -1, 1)
        last = jax.lax.cummin(jnp.where(ends, index, index[:, -1:]), 1, reverse=True)
    if window:
        first, last = jnp.maximum(first, index - window + 1), jnp.minimum(last, index + window - 1)
    spans = Spans(first, last, (positions >= 0).astype(jnp.int32))
    return flash_attention(*(_for_triton(x, BLOCK) for x in heads), spans)[:, :length, :, :width]


def splash(heads: Heads, positions: Array, causal: bool, window: int) -> Array:
    """jax's own for a TPU."""
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    length, block = positions.shape[1], _splash_block(positions.shape[1], window)
    documents = _documents(_padded(positions, block, fill=-1))
    reach = window - 1 if window else None
    shape, sides = (documents.shape[1],) * 2, (reach, 0 if causal else reach)
    mask = splash.LocalMask(shape, sides, offset=0) if causal or window else splash.FullMask(shape)
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([mask] * heads[0].shape[2]),
        block_sizes=splash.BlockSizes(
            block_q=block,
            block_kv=block,
            block_q_dkv=block,
            block_kv_dkv=block,
            block_q_dq=block,
            block_kv_dq=block,
        ),
        interpret=xla.platform() == "cpu",
    )
    by_head = (_padded(x, block).swapaxes(1, 2) for x in heads)
    out = jax.vmap(kernel)(*by_head, splash.SegmentIds(documents, documents))
    return out.swapaxes(1, 2)[:, :length]


def _splash_block(length: int, window: int) -> int:
    """MaxText's 512, or less where most of a block would be padding or outside the window."""

    def suits(block: int) -> bool:
        return -length % block < max(128, length // 8) and not 0 < window < block

    return next((block for block in (512, 256) if suits(block)), 128)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _by_document(attend: Callable[[Heads], Array], heads: Heads, positions: Array) -> Array:
    """Makes a causal kernel that knows no documents keep them apart.

    One call serves every row's first document, and each later one takes a call of its own. That
    suits running text, where only a window that wraps round the end of the text has a second.
    """
    return _redo_later(attend, heads, positions, attend(heads))


def _forward(attend: Callable[[Heads], Array], heads: Heads, positions: Array) -> tuple[Array, Any]:
    out, back = jax.vjp(attend, heads)
    return _redo_later(attend, heads, positions, out), (back, heads, positions)


def _backward(attend: Callable[[Heads], Array], saved: Any, d_out: Array) -> tuple[Heads, None]:
    back, heads, positions = saved

    def add(d_heads: Heads, row: Array, start: Array, own: Array) -> Heads:
        _, back_alone = jax.vjp(attend, _rolled(heads, row, start))
        (parts,) = back_alone(_rolled(jnp.where(own, d_out[row], 0)[None], 0, start))
        return jax.tree.map(lambda d, x: d.at[row].add(jnp.roll(x[0], start, 0)), d_heads, parts)

    (d_heads,) = back(jnp.where(_later(positions)[..., None, None] > 0, 0, d_out))
    return _over_later_documents(positions, add, d_heads), None


_by_document.defvjp(_forward, _backward)


def _redo_later(
    attend: Callable[[Heads], Array], heads: Heads, positions: Array, out: Array
) -> Array:
    def redo(out: Array, row: Array, start: Array, own: Array) -> Array:
        alone = jnp.roll(attend(_rolled(heads, row, start))[0], start, 0)
        return out.at[row].set(jnp.where(own, alone, out[row]))

    return _over_later_documents(positions, redo, out)


def _over_later_documents(positions: Array, update: Callable[..., Any], value: Any) -> Any:
    """Folds `update(value, row, start, own)` over them. `own` marks one's tokens, `[T, 1, 1]`."""
    later = _later(positions)
    ends = jnp.cumsum(later[:, -1])

    def visit(number: Array, value: Any) -> Any:
        row = jnp.argmax(ends > number)
        own = later[row] == ends[row] - number
        return update(value, row, jnp.argmax(own), own[:, None, None])

    return jax.lax.fori_loop(0, ends[-1], visit, value)


def _later(positions: Array) -> Array:
    """For each token, how many documents have begun after its row's first place."""
    return jnp.cumsum(jnp.equal(positions, 0).at[:, 0].set(False), 1)


def _rolled(arrays: Any, row: Array | int, start: Array) -> Any:
    """One row as a batch, turned so that it begins at `start`."""
    return jax.tree.map(lambda x: jnp.roll(x[row], -start, 0)[None], arrays)


def _documents(positions: Array) -> Array:
    """A number for each token's document. Padding has -1, and so sees only padding."""
    return jnp.where(positions >= 0, jnp.cumsum(positions == 0, 1), -1)


def _for_triton(x: Array, block: int) -> Array:
    """Whole blocks of tokens, and a width that is a power of two, as Triton's arrays are."""
    return _padded(_padded(x, block), max(16, 1 << (x.shape[3] - 1).bit_length()), axis=3)


def _padded(x: Array, multiple: int, axis: int = 1, fill: int = 0) -> Array:
    widths = [(0, -size % multiple if i == axis else 0) for i, size in enumerate(x.shape)]
    return jnp.pad(x, widths, constant_values=fill)
