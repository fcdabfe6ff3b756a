"""How a trained network is applied: exactly, unless asked otherwise, and where its weights are."""

import contextlib
from collections.abc import Iterator
from typing import Any, TypeVar

import jax
from flax import linen as nn

from lm import xla
from lm.models.heads import Headed

Network = TypeVar("Network", bound=nn.Module)


@contextlib.contextmanager
def running(network: Network, params: Any) -> Iterator[Network]:
    """The network to trace within it, inside `jax.jit`. One whose `dtype` is "auto" is float32.

    Activations are split over the mesh that holds `params`, if one does.
    """
    body = network.body if isinstance(network, Headed) else network
    dtype = getattr(body, "dtype", "float32")
    if dtype == "auto":
        exact = body.clone(dtype="float32")
        network = network.clone(body=exact) if isinstance(network, Headed) else exact  # type: ignore[assignment]
    with contextlib.ExitStack() as stack:
        # Left to itself, a GPU rounds float32 operands to TF32, and a TPU to bfloat16.
        if dtype in ("auto", "float32") and xla.platform() != "cpu":
            stack.enter_context(jax.default_matmul_precision("highest"))
        meshes = (jax.typeof(x).sharding.mesh for x in jax.tree.leaves(params))
        if mesh := next((mesh for mesh in meshes if mesh.size > 1), None):
            stack.enter_context(jax.sharding.use_abstract_mesh(mesh))
        yield network


def apply(network: nn.Module, params: Any, *inputs: Any, **options: Any) -> Any:
    """`network.apply`, while it is `running`."""
    with running(network, params) as ready:
        return ready.apply({"params": params}, *inputs, **options)
