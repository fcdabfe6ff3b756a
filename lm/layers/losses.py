"""A layer may add a loss, as a router does, by sowing a `Mean` into the collection "losses".

A `Mean` in "statistics" is only logged, and its total may be a vector.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax import traverse_util
from jax import Array

from lm.errors import require
from lm.metrics.mean import Mean

LOSSES, STATISTICS = "losses", "statistics"
SOWN = nn.DenyList(("params", "intermediates", "perturbations"))  # The last two are for inspection.

Loss = TypeVar("Loss", bound=Callable[..., tuple[dict[str, Mean], Any]])
Sown = dict[tuple[str, ...], Mean]  # By the collection, the layer's path, and then the name.

_sown: contextvars.ContextVar[Sown | None] = contextvars.ContextVar("sown", default=None)


def forward(model: nn.Module, params: Any, key: Array | None, *inputs: Any, **more: Any) -> Any:
    """How a task runs its network: with dropout if there is a `key`, as there is in training.

    What the layers sow goes to `with_layer_losses`, unless the caller asks for it with `mutable`.
    """
    rngs = None if key is None else {"dropout": key}
    run = functools.partial(model.apply, {"params": params}, train=key is not None, rngs=rngs)
    if "mutable" in more:
        return run(*inputs, **more)
    output, collections = run(*inputs, mutable=SOWN, **more)
    sown = _sown.get()
    if key is not None:
        refuse_lost({name: x for name, x in collections.items() if name != LOSSES or sown is None})
    if sown is not None:
        known = {name: collections.get(name, {}) for name in (LOSSES, STATISTICS)}
        for path, values in traverse_util.flatten_dict(known).items():
            for value in jax.tree.leaves(values, lambda x: isinstance(x, Mean)):
                sown[path] = sown.get(path, Mean(0.0, 0.0)).plus(_as_mean(path, value))
    return output


def with_layer_losses(loss: Loss) -> Loss:
    """Wraps a task's `loss`, to add what the layers sow while it calls `forward`.

    Each name becomes a metric: the sum of the layers' means. It is added to the loss in training
    alone. It takes that loss's weight, since a router counts tokens where the task may count pairs.
    Each statistic becomes a metric of training, under its name and its layer's path.
    """

    @functools.wraps(loss)
    def wrapped(task: Any, params: Any, carry: Any, batch: Any, key: Array | None) -> Any:
        with layer_losses() as sown:
            metrics, carry = loss(task, params, carry, batch, key)
        if not sown:
            return metrics, carry
        total, weight = metrics["loss"]
        added: dict[str, Any] = {}
        for (collection, *layer, name), mean in sown.items():
            if collection == STATISTICS:
                metrics = metrics if key is None else metrics | {"/".join([name, *layer]): mean}
                continue
            require(name not in metrics, f"The task has a metric {name}. Sow under another name.")
            value = mean.total / jnp.where(mean.weight > 0, mean.weight, 1)
            added[name] = added.get(name, 0) + value * weight
        if key is not None:
            total += sum(added.values())
        totals = {"loss": total, **added}
        return metrics | {name: Mean(x, weight) for name, x in totals.items()}, carry

    return cast(Loss, wrapped)


@contextlib.contextmanager
def layer_losses() -> Iterator[Sown]:
    """Takes the losses that are sown within it, so that no enclosing task adds them."""
    sown: Sown = {}
    token = _sown.set(sown)
    try:
        yield sown
    finally:
        _sown.reset(token)


def refuse_lost(collections: Mapping[str, Any]) -> None:
    """For what was sown in training, and has no one to read it."""
    for collection, tree in collections.items():
        remedy = (
            "Run the network by lm.tasks.forward, in a `loss` under @lm.tasks.with_layer_losses."
            if collection == LOSSES
            else f'Sow a loss into "{LOSSES}", and what is for inspection into "intermediates".'
        )
        first = next(iter(traverse_util.flatten_dict(tree, sep="/")), None)
        require(
            not first or collection == STATISTICS,
            f'{first} is sown into "{collection}", and would be lost. {remedy}',
        )


def _as_mean(path: tuple[str, ...], value: Any) -> Mean:
    total, weight = value if isinstance(value, Mean) else (value, 1)
    require(
        jnp.ndim(weight) == 0 and (jnp.ndim(total) == 0 or path[0] == STATISTICS),
        f"The loss {'/'.join(path[1:])} has the shape {jnp.shape(total)}. Sow an lm.metrics.Mean "
        "of two numbers: a total, and how many tokens it is over.",
    )
    return Mean(jnp.asarray(total, jnp.float32), jnp.asarray(weight, jnp.float32))
