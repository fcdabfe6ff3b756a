"""Optimizers, with the learning rate kept apart so that recovery can lower it."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from jax.tree_util import Partial

from lm.errors import require, require_choice
from lm.roles import Role, Roles, role_of
from lm.training.muon import muon
from lm.training.protocols import Tree
from lm.training.trees import name_of


class _ByRole(NamedTuple):
    """An optax rule that depends on the parameters' roles. Alone, it goes by names and shapes."""

    given: Callable[[Roles], optax.GradientTransformation]

    def init(self, params: Tree) -> Tree:
        return self.given({}).init(params)

    def update(self, updates: Tree, state: Tree, params: Tree = None) -> tuple[Tree, Tree]:
        return self.given({}).update(updates, state, params)


class Cooling(NamedTuple):
    """A schedule whose rates before the step `cools_from` are the same in a longer run."""

    rate: optax.Schedule
    cools_from: int

    def __call__(self, step: Any) -> Any:
        return self.rate(step)


class Optimizer(NamedTuple):
    """The step applies `schedule(step)` times the update of `rule`."""

    rule: Any  # Any optax optimizer, with a learning rate of 1.
    schedule: optax.Schedule

    def rule_for(self, roles: Roles) -> optax.GradientTransformation:
        return self.rule.given(roles) if isinstance(self.rule, _ByRole) else self.rule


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
    momentum: float = 0.95,
    momentum_warmup: int = 0,
    cooldown: float = 0.2,
    head_rate: float = 1.0,
) -> Optimizer:
    """One of the usual optimizers.

    Args:
      steps: The length of the run.
      name: "sgd", "adam", "adamw", or "muon", which leaves embeddings and vectors to AdamW.
      learning_rate: At the peak.
      warmup: The share of the steps over which the rate rises linearly.
      decay: "linear", "cosine", "constant" or "wsd", for warmup-stable-decay (Hu et al., 2024).
      final: The share of the peak rate that the decay ends on.
      weight_decay: For "adamw" and "muon". Biases and the norms' scales are spared.
      b1: Adam's first-moment decay, and SGD's momentum.
      b2: Adam's second-moment decay.
      clip: The largest global norm of the gradient. 0: no clipping.
      momentum: Muon's.
      momentum_warmup: Steps over which `1 - momentum` falls linearly from three times its value.
      cooldown: For "wsd", the share of the steps over which the rate falls linearly at the end.
      head_rate: How many times as fast a head learns as the body under it.
    """
    require_choice("optimizer", name, ("sgd", "adam", "adamw", "muon"))
    require_choice("decay", decay, ("linear", "cosine", "constant", "wsd"))
    require(
        0 < learning_rate < math.inf, f"The learning rate must be above 0, not {learning_rate}."
    )
    for key, share in {"warmup": warmup, "final": final, "cooldown": cooldown}.items():
        require(0 <= share <= 1, f"optimizer.{key} is a share, from 0 to 1, and not {share}.")
    for key, beta in {"b1": b1, "b2": b2, "momentum": momentum}.items():
        require(0 <= beta < 1, f"optimizer.{key} must be at least 0 and below 1, not {beta}.")
    require(0 < head_rate < math.inf, f"optimizer.head_rate must be above 0, not {head_rate}.")
    sizes = {"weight_decay": weight_decay, "clip": clip, "momentum_warmup": momentum_warmup}
    for key, size in sizes.items():
        require(0 <= size < math.inf, f"optimizer.{key} must be 0 or more, not {size}.")

    def rule_for(roles: Roles) -> optax.GradientTransformation:
        def each(choose: Callable[[Role, int], Any]) -> Callable[[Tree], Tree]:
            return functools.partial(
                jax.tree.map_with_path,
                lambda path, x: choose(role_of(name_of(path), x.shape, roles), x.ndim),
            )

        rule: optax.GradientTransformation
        if name == "sgd":
            rule = optax.sgd(1.0, momentum=b1 or None)
        else:
            decay_rate = 0.0 if name == "adam" else weight_decay
            rule = optax.adamw(1.0, b1, b2, weight_decay=decay_rate, mask=each(_decays))
        if name == "muon":
            rules = {"muon": muon(weight_decay, momentum, momentum_warmup), "adamw": rule}
            rule = optax.partition(rules, each(_updated_by))
        if head_rate != 1:
            rule = optax.chain(rule, optax.masked(optax.scale(head_rate), _in_head))
        return optax.chain(optax.clip_by_global_norm(clip) if clip else optax.identity(), rule)

    rising = round(warmup * steps)
    falling = max(steps - round(cooldown * steps), rising) if decay == "wsd" else rising
    decays = {  # Each is a function of the share of the decay that is done.
        "linear": optax.linear_schedule(1.0, final, 1),
        "wsd": optax.linear_schedule(1.0, final, 1),
        "cosine": optax.cosine_decay_schedule(1.0, 1, final),
        "constant": optax.constant_schedule(1.0),
    }
    # optax's own warm-up begins at 0, which wastes the first step.
    phases = [
        lambda step: (step + 1) / max(rising, 1),
        lambda step: decays[decay]((step - (falling - rising)) / max(steps - falling, 1)),
    ]
    share = optax.join_schedules(phases, [rising])
    # The peak is a leaf and not a constant, so that one compiled step serves every rate.
    rate = Partial(lambda peak, step: peak * share(step), np.float32(learning_rate))
    return Optimizer(_ByRole(rule_for), Cooling(rate, falling) if decay == "wsd" else rate)


def widened(optimizer: Optimizer, ratio: float, name: str, weight_decay: float) -> Optimizer:
    """muP (Yang et al., 2022): `make_optimizer`'s, for a network `ratio` times its base width.

    A projection's update must keep its spectral norm. That of Adam's grows with the width, and that
    of Muon's with its root. Weights decay by the same share at every width.
    """
    require_choice("optimizer for model.base_width", name, ("adam", "adamw", "muon"))
    factor, decay = ratio ** (-0.5 if name == "muon" else -1), weight_decay * (name != "adam")

    def rule_for(roles: Roles) -> optax.GradientTransformation:
        rule = optimizer.rule_for(roles)

        def rescaled(path: Any, change: jax.Array, x: jax.Array) -> jax.Array:
            is_hidden = role_of(name_of(path), x.shape, roles).is_projection
            return factor * change - (1 - factor) * decay * x if is_hidden else change

        def update(updates: Tree, state: Tree, params: Tree = None) -> tuple[Tree, Tree]:
            changes, state = rule.update(updates, state, params)
            return jax.tree.map_with_path(rescaled, changes, params), state

        return optax.GradientTransformation(rule.init, update)

    return optimizer._replace(rule=_ByRole(rule_for))


def _in_head(params: Tree) -> Tree:
    return jax.tree.map_with_path(lambda path, _: name_of(path).startswith("head/"), params)


def _decays(role: Role, rank: int) -> bool:
    return rank >= 2 and role not in (Role.NORM, Role.BIAS)


def _updated_by(role: Role, rank: int) -> str:
    return "muon" if role.is_projection or (role is Role.OTHER and rank == 2) else "adamw"
