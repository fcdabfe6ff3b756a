"""Blocks, and any sequence of them."""

import functools
import inspect
import itertools
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax.core.scope import subtract_filters
from jax import Array
from jax.typing import DTypeLike

from lm.errors import require
from lm.layers.attention import Attention
from lm.layers.context import Context, State, fresh, nested
from lm.layers.device import pinned, shard
from lm.layers.losses import LOSSES, SOWN, refuse_lost
from lm.layers.pointwise import dense, drop, normalize
from lm.layers.positions import Positions
from lm.layers.weights import Weight, accepts_weights, parameter, takes_weights
from lm.roles import Role


@accepts_weights
class Block(nn.Module):
    """A mixer, then optionally `cross`, a mixer that reads the memory, and an MLP.

    A mixer's output of another width is projected back. With `cross`, the state is a pair. A
    subclass may rearrange the three in `__call__`, or replace `normalize`.
    """

    # A network fills these in from its own settings, so they are no keys of a config.
    SUPPLIED: ClassVar = (
        *("mixer", "mlp", "cross", "norm", "norm_bias", "norm_epsilon"),
        *("post_norm", "residual", "dropout", "locked_dropout", "normed_input"),
    )

    mixer: nn.Module = Attention()
    mlp: nn.Module | None = None
    norm: str = "layer"
    norm_bias: bool = False
    norm_epsilon: float = 1e-5
    post_norm: bool = False
    residual: bool = True
    dropout: float = 0.0
    locked_dropout: bool = False  # One mask for all time steps (Gal and Ghahramani, 2016).
    cross: nn.Module | None = None
    input_norm: bool = True  # Normalise what each sublayer reads.
    output_norm: bool = False  # Normalise what each sublayer adds.
    parallel: bool = False  # The MLP reads the block's input, as the mixer does.
    normed_input: bool = False  # The block's input is normalised already, and the mixer reads it.

    @nn.nowrap
    def init_state(self, batch: int, width: int, capacity: int, dtype: DTypeLike) -> State:
        own = self.mixer.init_state(batch, width, capacity, dtype)
        if self.cross is None:
            return own
        return own, self.cross.init_state(batch, width, capacity, dtype)

    @nn.compact
    def __call__(self, x: Array, state: State, ctx: Context) -> tuple[Array, State]:
        before, start = self._before, x

        def after(x: Array, y: Array, name: str) -> Array:
            y = self.normalize(y, name.replace("_", "_output_")) if self.output_norm else y
            y = drop(y, self.dropout, ctx.train, (1,) if self.locked_dropout else ())
            y = pinned(shard(x + y if self.residual else y))
            return self.normalize(y, name) if self.post_norm else y

        state, memory = (state, None) if self.cross is None else state
        y, state = self.mixer(before(x, "mixer_norm"), state, ctx)
        if y.shape != x.shape:
            y = dense(y, x.shape[-1], "out", role=Role.OUTPUT)
        x = after(x, y, "mixer_norm")
        if self.cross is not None:
            y, memory = self.cross(before(x, "cross_norm"), memory, ctx)
            x, state = after(x, y, "cross_norm"), (state, memory)
        if self.mlp is not None:
            y = self.feed_forward(before(start if self.parallel else x, "mlp_norm"), ctx)
            x = after(x, y, "mlp_norm")
        return x, state

    @nn.nowrap
    def _before(self, x: Array, name: str) -> Array:
        is_ready = self.normed_input and name == "mixer_norm"
        return x if self.post_norm or is_ready or not self.input_norm else self.normalize(x, name)

    @nn.nowrap
    def normalize(self, x: Array, name: str) -> Array:
        return normalize(self.norm, x, name, self.norm_bias, self.norm_epsilon)

    @nn.nowrap
    def feed_forward(self, x: Array, ctx: Context) -> Array:
        """The MLP's `__call__` is `(x, ctx)`, or just `(x)`."""
        assert self.mlp is not None
        later = list(inspect.signature(self.mlp.__call__).parameters.values())[1:2]
        wants = any(
            p.name == "ctx" or (p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD)
            for p in later
        )
        y: Array = self.mlp(x, ctx) if wants else self.mlp(x)
        return y


@accepts_weights
class Downsample(nn.Module):
    """A stage of a pyramidal encoder: the mean of each `factor` tokens of a document.

    There is room for `documents` whole documents in a row. A row that overflows it is NaN.
    """

    factor: int = 2
    documents: int = 1

    def __call__(self, x: Array, ctx: Context) -> tuple[Array, Context]:
        require(not ctx.causal, "Downsampling mixes in later tokens. Use it in an Encoder.")
        require(self.factor > 0, f"The downsampling factor must be at least 1, not {self.factor}.")
        require(self.documents > 0, f"A row holds at least 1 document, not {self.documents}.")
        length = (x.shape[1] + self.documents * (self.factor - 1)) // self.factor
        groups = jnp.cumsum(ctx.real & (ctx.positions % self.factor == 0), 1) - 1
        overflow = groups[:, -1] >= length
        groups = jnp.where(ctx.real, groups, length)

        def pooled(reduce: Callable[..., Array], values: Array) -> Array:
            return jax.vmap(lambda row, group: reduce(row, group, length))(values, groups)

        count = pooled(jax.ops.segment_sum, jnp.ones_like(groups))
        total = pooled(jax.ops.segment_sum, x.astype(jnp.float32))
        mean = (total / jnp.maximum(count, 1)[..., None]).astype(x.dtype)
        positions = jnp.maximum(pooled(jax.ops.segment_max, ctx.positions // self.factor), -1)
        return jnp.where(overflow[:, None, None], jnp.nan, mean), ctx.replace(positions=positions)


class Stacked(NamedTuple):
    layers: tuple[Array, ...]  # The first stage's input, and then each stage's output.
    state: State
    ctx: Context  # That of the last output, which downsampling has made shorter.


@accepts_weights
class Stack(nn.Module):
    """Stages in a row, each with weights of its own, and the position encoding that they share."""

    stages: Sequence[Block | Downsample]
    encoding: Positions = Positions()
    length: int = 0  # The positions that a learned table holds.
    remat: bool = False  # Recompute each block in the backward pass, to save memory.
    scan: bool = False  # Train by a loop over blocks that are all alike, so as to compile only one.
    shortcut: bool = False  # Start each block from a learned blend of its input and the stack's.

    @nn.nowrap
    def init_state(self, batch: int, width: int, capacity: int, dtype: DTypeLike) -> State:
        return tuple(
            fresh(stage).init_state(batch, width, capacity, dtype)
            if isinstance(stage, Block)
            else ()
            for stage in self.stages
        )

    @nn.compact
    def __call__(
        self, x: Array, state: State, ctx: Context, entry: Callable[[Array], Array] | None = None
    ) -> Stacked:
        """`entry` transforms the embeddings once their positions have been added."""
        stages = [fresh(stage) for stage in self.stages]
        parts = (part for stage in stages for part in nested(stage))
        heads = max((getattr(part, "heads", 1) for part in parts), default=1)
        x, encoding = self.encoding.enter(self, x, ctx.positions, self.length, heads)
        x, ctx = shard(entry(x) if entry else x), ctx.replace(encoding=encoding)
        if ctx.train and not self.is_mutable_collection(LOSSES):
            self._require_nothing_lost(stages, x, state, ctx)
        if self.scan and ctx.train and stages and not self.is_initializing():
            return self._scanned(stages[0], x, state, ctx)
        layers, states, blend = [x], list(state), self._blend(x)
        shared = self._traced_once(stages, x, ctx)
        for index, template in enumerate(stages):
            stage = template.clone(parent=self, name=f"layer_{index}")
            if isinstance(stage, Block):
                x = blend(x, index)
                if shared:
                    x, states[index] = shared[index](self._variables(index), x, state[index], ctx)
                else:
                    call = nn.remat(type(stage).__call__) if self.remat else type(stage).__call__
                    x, states[index] = call(stage, x, state[index], ctx)
            else:
                x, ctx = stage(x, ctx)
            layers.append(x)
        return Stacked(tuple(layers), tuple(states), ctx)

    @nn.nowrap
    def _traced_once(self, stages: list[Any], x: Array, ctx: Context) -> list[Callable[..., Any]]:
        """Each stage's `apply`, shared by equal ones, if they are pure and are being compiled.

        Tracing every layer is most of a short command's time. XLA still sees them unrolled.
        """
        assert self.scope is not None
        is_pure = not (ctx.train or self.remat or self.scope.mutable or self.scope.rngs)
        if not (is_pure and isinstance(x, jax.core.Tracer) and takes_weights(stages)):
            return []
        applies = [jax.jit(functools.partial(stage.apply)) for stage in stages]
        return [applies[stages.index(stage)] for stage in stages]

    @nn.nowrap
    def _blend(self, first: Array) -> Callable[[Array, Any], Array]:
        """modded-nanogpt's embedding shortcut, as a function of a block's input and its index."""
        if not self.shortcut:
            return lambda x, index: x
        shape, init = (len(self.stages),), nn.initializers
        keep = jnp.asarray(parameter(self, "stream_share", init.ones, shape, Role.NORM))
        add = jnp.asarray(parameter(self, "embedding_share", init.zeros, shape, Role.NORM))
        return lambda x, index: pinned((keep[index] * x + add[index] * first).astype(x.dtype))

    @nn.nowrap
    def _scanned(self, block: nn.Module, x: Array, state: State, ctx: Context) -> Stacked:
        """The weights are stacked here, so that checkpoints are the same with and without it.

        Kernels are cast first. The stack is then the half-precision form that any step makes of
        them, and no further copy.
        """

        def cast(path: jax.tree_util.KeyPath, leaf: Any) -> Any:
            is_kernel = path[-1] == jax.tree_util.DictKey("kernel")
            return leaf.astype(x.dtype) if is_kernel else leaf

        def ready(params: Any) -> Any:
            if not takes_weights(block):  # A layer from outside `lm` may compute in float32.
                return params
            return jax.tree.map_with_path(cast, params, is_leaf=lambda x: isinstance(x, Weight))

        indices = range(len(self.stages))
        layers: list[Any] = [
            (
                self._variables(index)
                | {"params": ready(self._variables(index).get("params", {}))},
                {"dropout": self.make_rng("dropout")} if self.has_rng("dropout") else {},
                state[index],
                index,
            )
            for index in indices
        ]
        require(
            len({jax.tree.structure(layer) for layer in layers}) == 1,
            "Only layers that are all alike can be scanned. Set model.scan=False.",
        )

        assert self.scope is not None
        mutable = subtract_filters(self.scope.mutable, "params") or ()

        blend = self._blend(x)

        def step(x: Array, layer: tuple[Any, Any, State, Array]) -> tuple[Array, Any]:
            variables, keys, state, index = layer
            x = blend(x, index)
            result: Any = block.apply(variables, x, state, ctx, rngs=keys, mutable=mutable)
            return result[0][0], result

        stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *layers)
        last, (results, sown) = jax.lax.scan(
            jax.checkpoint(step) if self.remat else step, x, stacked
        )
        for (collection, tree), index in itertools.product(sown.items(), indices):
            self.put_variable(collection, f"layer_{index}", jax.tree.map(itemgetter(index), tree))
        outputs, states = zip(*(jax.tree.map(itemgetter(i), results) for i in indices), strict=True)
        # Not the last of the outputs, for which all of them and their gradients would be stored.
        return Stacked((x, *outputs[:-1], last), states, ctx)

    @nn.nowrap
    def _require_nothing_lost(
        self, stages: Sequence[Block | Downsample], x: Array, state: State, ctx: Context
    ) -> None:
        """Flax drops in silence what is sown into a collection that is not mutable."""

        def sown(index: int) -> Any:
            inputs, keys = (x, state[index], ctx), {"dropout": jax.random.key(0)}
            return stages[index].apply(self._variables(index), *inputs, rngs=keys, mutable=SOWN)[1]

        blocks = ((index, stage) for index, stage in enumerate(stages) if isinstance(stage, Block))
        for index in {tuple(map(type, nested(block))): index for index, block in blocks}.values():
            found = jax.eval_shape(functools.partial(sown, index))
            lost = found.keys() - self.variables.keys()
            refuse_lost({c: found[c] for c in lost if not self.is_mutable_collection(c)})

    @nn.nowrap
    def _variables(self, index: int) -> dict[str, Any]:
        name = f"layer_{index}"
        return {collection: x[name] for collection, x in self.variables.items() if name in x}
