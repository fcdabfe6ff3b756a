"""Attention in one kernel, which never stores the scores: choosing the kernel, and checking it."""

import functools
import logging
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from lm import xla
from lm.errors import UserError, require, require_choice, warn_once
from lm.layers import kernels
from lm.layers.context import Context
from lm.layers.device import on_each_device

KERNELS = ("auto", "plain", "cudnn", "pallas", "flash", "splash")
SHORTEST = 128  # Below this length the scores are small, and the plain form is as good.
TOLERANCE = 0.04  # Of `disagreement`. Rounding to bfloat16 gives about 0.01.

_PREFERRED = {"gpu": ("cudnn", "pallas", "flash"), "tpu": ("splash",)}
_LONGEST_FOR_EQUAL_BITS = 2048  # cuDNN's deterministic backward pass stores T x T for each head.

_log = logging.getLogger(__name__)


class Case(NamedTuple):
    """What a kernel is asked to do, whatever the batch and the length."""

    dtype: np.dtype | type = jnp.bfloat16
    head_width: int = 64
    group: int = 1  # The query heads that share a head of keys.
    causal: bool = True
    packed: bool = True  # False: a second document in a row is rare, and padding only ends one.
    window: int = 0  # 0: no limit.


def choose(
    wanted: str, query: Array, keys: Array, ctx: Context, window: int = 0, obstacle: str = ""
) -> str:
    """The kernel for one pass over `[B, T, H or G, d]`, given any `obstacle` already seen."""
    _, length, heads, width = query.shape
    case = Case(query.dtype, width, heads // keys.shape[2], ctx.causal, ctx.packed, window)
    if ctx.encoding.biases:
        obstacle = obstacle or "positions that bias the scores"
    kernel, why_plain = select(wanted, case, length, obstacle)
    if ctx.train and kernel != "plain":
        _log_once(f"Attention is fused, with the {kernel} kernel.")
    elif ctx.train and why_plain:
        _log_once(f"Attention is not fused: {why_plain}.")
    return kernel


def select(wanted: str, case: Case, length: int, obstacle: str = "") -> tuple[str, str]:
    """The first kernel that takes `case` and passes its check, or else "plain" and the reason."""
    why_plain, failed = "", False
    for kernel in _candidates(wanted, length):
        if found := obstacle or _obstacle(kernel, case):
            subject = "no kernel can" if wanted == "auto" else f"the {kernel} kernel cannot"
            why_plain = f"{subject} take {found}"
        elif fault := _fault(kernel, case, xla.device(), xla.deterministic()):
            require(wanted == "auto", f"The {kernel} attention kernel {fault}. Set kernel=auto.")
            warn_once(f"The {kernel} attention kernel is not used, because it {fault}.")
            failed = True
        else:
            return kernel, ""
    return "plain", "no kernel passed its check" if failed else why_plain


def attend(
    kernel: str, query: Array, keys: Array, values: Array, ctx: Context, window: int = 0
) -> Array:
    """Scaled queries `[B, T, H, d]` and `[B, T, G, d]` twice. A `window` of 0 is no limit."""

    def local(query: Array, keys: Array, values: Array, positions: Array) -> Array:
        return getattr(kernels, kernel)((query, keys, values), positions, ctx.causal, window)

    with jax.named_scope("fused_attention"):  # For profiles, and for the count of FLOPs.
        return on_each_device(local, query, keys, values, ctx.positions)


def disagreement(kernel: str, case: Case, length: int = 250) -> float:
    """How far `kernel` is from the plain form in float32, on two rows of random heads.

    It is the largest error in the output or a gradient, as a share of that array's largest entry.
    Up to `TOLERANCE` is rounding. A kernel that cannot take `case` raises a `UserError`.
    """
    require_choice("fused attention kernel", kernel, KERNELS[2:])
    if obstacle := _obstacle(kernel, case):
        raise UserError(f"The {kernel} kernel cannot take {obstacle}.")
    positions, rng = _sample_positions(length, case.packed), np.random.default_rng(0)
    real = (positions >= 0)[..., None, None]
    query, d_out = rng.normal(size=(2, 2, length, 2 * case.group, case.head_width))
    keys, values = rng.normal(size=(2, 2, length, 2, case.head_width))
    query *= 2 / case.head_width**0.5  # Sharp weights, so that one key wrongly seen shows.
    given = [np.asarray(x, case.dtype) for x in (d_out * real, query, keys, values)]

    def results(kernel: str, positions: Array, d_out: Array, *heads: Array) -> tuple[Array, ...]:
        form = _plain if kernel == "plain" else getattr(kernels, kernel)
        out, back = jax.vjp(lambda heads: form(heads, positions, case.causal, case.window), heads)
        return jnp.where(real, out, 0), *back(d_out)[0]

    options = xla.compiler_options(repeatable=xla.deterministic())
    run = jax.jit(results, static_argnums=0, compiler_options=options)
    found = [np.asarray(x, np.float32) for x in run(kernel, positions, *given)]
    with jax.default_matmul_precision("highest"):
        expected = jax.device_get(run("plain", positions, *(x.astype(np.float32) for x in given)))
    # With a window of one token, the gradients of queries and keys are all zero.
    shares = [abs(x - y).max() / max(abs(y).max(), 1) for x, y in zip(found, expected, strict=True)]
    return float(np.nan_to_num(shares, nan=np.inf, posinf=np.inf).max())


def _candidates(wanted: str, length: int) -> list[str]:
    if wanted != "auto":
        return [] if wanted == "plain" else [wanted]
    preferred = _PREFERRED.get(xla.platform(), ()) if length >= SHORTEST else ()
    if xla.deterministic() and length > _LONGEST_FOR_EQUAL_BITS:
        return sorted(preferred, key=lambda kernel: kernel == "cudnn")
    return list(preferred)


def _obstacle(kernel: str, case: Case) -> str:
    platform = xla.platform()
    # On a CPU the Pallas kernels are interpreted, which is how they are tested.
    if platform not in {"cudnn": ["gpu"], "splash": ["tpu", "cpu"]}.get(kernel, ["gpu", "cpu"]):
        return f"a {platform.upper()}"
    if platform == "gpu":
        generation = xla.device().compute_capability.partition(".")[0]
        if not generation.isdecimal() or int(generation) < 8:
            return "a GPU other than NVIDIA's from Ampere on"
        if jnp.dtype(case.dtype) == jnp.float32:
            return "float32"
    if platform == "tpu" and jnp.dtype(case.dtype) == jnp.float16:
        return "float16"
    if kernel != "splash" and (case.head_width > 128 or case.head_width % 8):
        return f"heads of width {case.head_width}"
    if kernel == "cudnn" and (case.packed or not case.causal):
        return "packed documents or an encoder's padding"
    if kernel == "pallas" and case.window:
        return "a window"
    return ""


@functools.cache
def _fault(kernel: str, case: Case, device: xla.Device, deterministic: bool) -> str:
    """What is wrong with `kernel` on this machine, if anything."""
    if not kernels.device_is_present():
        return ""
    length = 1000 if device.platform == "tpu" else 250  # Two of the largest blocks, less a little.
    case = case._replace(window=min(case.window, length * 3 // 5))

    def check() -> float:
        with xla.determinism(deterministic):
            return disagreement(kernel, case, length)

    # The caller is being traced, under a mesh. Another thread is outside both.
    with ThreadPoolExecutor(1) as pool:
        try:
            error = pool.submit(check).result()
        except Exception as failure:  # jax, XLA, Triton and cuDNN each raise their own kinds.
            _log.debug("The %s kernel failed.", kernel, exc_info=True)
            cause = str(failure).strip().partition("\n")[0]
            return f"does not run here ({type(failure).__name__}: {cause})"
    return "" if error <= TOLERANCE else f"differs from the plain form by {error:.0%} here"


def _plain(heads: kernels.Heads, positions: Array, causal: bool, window: int) -> Array:
    documents, distance = jnp.cumsum(positions == 0, 1), positions[:, :, None] - positions[:, None]
    visible = (documents[:, :, None] == documents[:, None]) & (positions[:, None] >= 0)
    if causal:
        visible &= distance >= 0
    if window:
        visible &= abs(distance) < window
    return jax.nn.dot_product_attention(*heads, mask=visible[:, None], scale=1.0)


def _sample_positions(length: int, packed: bool) -> np.ndarray:
    """A row of one document and padding, and a row of two documents or, if `packed`, of four."""
    starts = [0, length // 7, length // 7 + 1, length * 2 // 3] if packed else [0, length // 3]
    index = np.arange(length, dtype=np.int32)
    several = index - np.repeat(starts, np.diff([*starts, length])).astype(np.int32)
    return np.stack([np.where(index < length * 9 // 10, index, -1), several])


@functools.cache
def _log_once(message: str) -> None:
    _log.info("%s", message)
