"""Token embeddings under a stack of blocks. Every architecture is a setting of these two."""

import dataclasses
import math
from collections.abc import Mapping
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax import Array

from lm import xla
from lm.errors import require, require_choice
from lm.layers import MLP, Attention, Block, Context, Downsample, Positions, Stack, State
from lm.layers.context import fresh
from lm.layers.device import look_up, shard
from lm.layers.pointwise import dense, drop, normalize
from lm.layers.positions import position_encoding
from lm.layers.weights import Matrix, accepts_weights, matrix, parameter, rows, times_transposed
from lm.roles import Role

UNLIMITED = 2**24  # A capacity that no bounded mixer fills.


def compute_dtype(name: str) -> jnp.dtype:
    """`auto` is bfloat16 on an accelerator, and float32 on a CPU, where bfloat16 is no faster."""
    require_choice("dtype", name, ("auto", "float32", "bfloat16", "float16"))
    if name == "auto":
        name = "float32" if xla.platform() == "cpu" else "bfloat16"
    return jnp.dtype(name)


class Vectors(NamedTuple):
    """What a network makes of its tokens."""

    final: Array  # [B, S, D]
    positions: Array  # [B, S]. S is T, unless a stage downsamples.
    layers: tuple[Array, ...]  # The embeddings and then each block's output, before any final norm.
    state: State


class _Network(nn.Module):
    """Weights are float32, and `dtype` is the precision of the products."""

    causal: ClassVar[bool]

    vocab_size: int
    context: int  # The most tokens in a sequence.
    width: int = 128
    layers: int = 4  # 0: the embeddings alone.
    mixer: nn.Module | Mapping[str, nn.Module] = Attention()
    pattern: str = ""  # For a mapping of mixers: their names, as in "lstm,local", repeated.
    mlp: nn.Module | None = MLP()
    positions: str | Positions = "rotary"
    norm: str = "rms"
    norm_bias: bool = False
    norm_epsilon: float = 1e-5
    post_norm: bool = False
    embedding_norm: bool = False  # Normalise the sum of a token's and its position's embeddings.
    residual: bool = True
    dropout: float = 0.0  # Of the embeddings and of each sublayer's output.
    locked_dropout: bool = False
    word_dropout: float = 0.0  # Of whole rows of the embedding table.
    embedding_std: float = 0.02
    remat: bool = False
    scan: bool = False
    dtype: str = "auto"
    block: Block | None = dataclasses.field(default=None, kw_only=True)  # Or a subclass of it.
    embedding_scale: float = dataclasses.field(default=1.0, kw_only=True)  # Of the input alone.
    first_norm: bool = dataclasses.field(default=True, kw_only=True)  # Before the first mixer.

    @nn.nowrap
    def init_state(self, batch: int, capacity: int = 0) -> State:
        """The state before any token. One pass needs no capacity; decoding needs its length."""
        return self._stack().init_state(batch, self.width, capacity, compute_dtype(self.dtype))

    @nn.nowrap
    def mixers(self) -> list[nn.Module]:
        """The template of each layer's mixer."""
        cycle = self._cycle()
        return [cycle[index % len(cycle)] for index in range(self.layers)]

    @nn.nowrap
    def _stack(self) -> Stack:
        for setting in ("vocab_size", "context", "width"):
            value = getattr(self, setting)
            require(value > 0, f"The model's {setting} must be at least 1, not {value}.")
        require(self.layers >= 0, f"The model's layers must be 0 or more, not {self.layers}.")
        require(
            0 < self.embedding_std < math.inf,
            f"The model's embedding_std must be above 0, not {self.embedding_std}.",
        )
        cycle = self._cycle()
        require(
            not self.scan or (len(cycle) == 1 and not isinstance(cycle[0], Downsample)),
            "Only layers that are all alike can be scanned. Use one mixer, or unset model.scan.",
        )
        stages = [self._stage(mixer, index) for index, mixer in enumerate(self.mixers())]
        encoding = position_encoding(self.positions, self.causal)
        return Stack(stages, encoding, self.context, self.remat, self.scan, parent=None)

    @nn.nowrap
    def _cycle(self) -> list[nn.Module]:
        mixers = vars(self)["mixer"]
        if not isinstance(mixers, Mapping):
            require(not self.pattern, "A pattern needs several mixers. Give `mixer` a mapping.")
            return [mixers]
        require(mixers, "The mapping of mixers is empty. Give it at least one.")
        # A mapping's own order will not do: configs sort their keys.
        require(
            self.pattern or len(mixers) == 1,
            f'Several mixers need a pattern that orders them, such as "{",".join(mixers)}".',
        )
        names = [name.strip() for name in self.pattern.split(",")] if self.pattern else mixers
        for name in names:
            require_choice("mixer in the pattern", name, mixers)
        return [mixers[name] for name in names]

    @nn.nowrap
    def _stage(self, mixer: nn.Module, index: int) -> Block | Downsample:
        if isinstance(mixer, Downsample):
            return fresh(mixer)
        require(
            isinstance(mixer, nn.Module) and hasattr(mixer, "init_state"),
            "A mixer must be a Linen module with `init_state`, such as LSTM(), or spec(LSTM) in a "
            f"config. This is of type {type(mixer).__name__}.",
        )
        block = vars(self)["block"] or Block(parent=None)
        require(
            isinstance(block, Block),
            f"A block must be a subclass of lm.layers.Block, and {type(block).__name__} is not.",
        )
        settings = {name: vars(self).get(name) for name in Block.SUPPLIED} | {"mixer": mixer}
        return fresh(block, **settings | {"normed_input": index == 0 and not self.first_norm})

    @nn.nowrap
    def _read(
        self, tokens: Array, state: State, ctx: Context, table: Matrix | None, extra: Array | None
    ) -> Vectors:
        def norm(x: Array, name: str) -> Array:
            return normalize(self.norm, x, name, self.norm_bias, self.norm_epsilon)

        def entered(x: Array) -> Array:
            x = drop(x, self.dropout, ctx.train, (1,) if self.locked_dropout else ())
            return x.astype(compute_dtype(self.dtype))

        stack = self._stack().clone(parent=self, name="stack")
        if table is None:
            init = nn.initializers.normal(self.embedding_std)
            table = matrix(self, "embedding", init, (self.vocab_size, self.width), Role.EMBEDDING)
        x = shard(rows(table, tokens))
        x = x if self.embedding_scale == 1 else x * self.embedding_scale
        if self.word_dropout:
            x *= drop(jnp.ones(self.vocab_size), self.word_dropout, ctx.train)[tokens][..., None]
        x = x if extra is None else x + extra
        state = self.init_state(len(tokens)) if state is None else state
        if self.embedding_norm:
            layers, state, ctx = stack(x, state, ctx, lambda x: entered(norm(x, "embedding_norm")))
        else:
            layers, state, ctx = stack(entered(x), state, ctx)
        final = layers[-1] if self.post_norm else norm(layers[-1], "final_norm")
        return Vectors(final, ctx.positions, layers, state)


@accepts_weights
class Encoder(_Network):
    """A vector for each token that depends on its whole document. A mixer may be a `Downsample`."""

    causal: ClassVar[bool] = False

    segments: int = 0  # Learned vectors that say which text of a pair a token belongs to.

    def __call__(self, tokens: Array, positions: Array, train: bool = False) -> tuple[Array, Array]:
        """`[B, T]` twice -> vectors `[B, S, D]` and their positions `[B, S]`."""
        return self.read(tokens, positions, train=train)[:2]

    @nn.compact
    def read(
        self,
        tokens: Array,
        positions: Array,
        *,
        train: bool = False,
        table: Matrix | None = None,
        extra: Array | None = None,
        segments: Array | None = None,
    ) -> Vectors:
        """`table` replaces its own embeddings, and `extra`, `[B, T, D]`, is added to them."""
        if self.segments:
            init = nn.initializers.normal(self.embedding_std)
            marks = parameter(
                self, "segment_embedding", init, (self.segments, self.width), Role.TABLE
            )
            marks = marks[0] if segments is None else look_up(marks, segments)
            extra = marks if extra is None else extra + marks
        return self._read(tokens, None, Context(positions, causal=False, train=train), table, extra)


@accepts_weights
class Decoder(_Network):
    """The next token's logits, given the tokens so far and, with `cross`, an encoder's output."""

    causal: ClassVar[bool] = True
    OUTPUT_WEIGHTS: ClassVar = ("embedding", "unembedding", "output_bias")  # What `logits` reads.

    cross: nn.Module | None = None  # In each block, a mixer that reads the memory.
    tied: bool = True  # Whether the embedding table is also the output layer.
    output_bias: bool = False
    logit_scale: float = 1.0
    base_width: int = 0  # Turns on muP: the width at which the optimizer's settings were tuned.
    logit_cap: float = 0.0  # Logits become `cap * tanh(logits / cap)`, as in Gemma 2. 0: no cap.
    value_embeddings: bool = False  # Add to each attention's values a row of a table of its own.
    embedding_shortcut: bool = False  # Blend the embeddings into each block's input.

    def __call__(
        self,
        tokens: Array,
        positions: Array,
        state: State = None,
        train: bool = False,
        only: Array | None = None,
    ) -> tuple[Array, State]:
        """`[B, T]` twice -> float32 `[B, T, V]`, or `[B, V]` for `only` one index of each row."""
        x, _, _, state = self.read(tokens, positions, state=state, train=train)
        return self.logits(x if only is None else x[jnp.arange(len(x)), only]), state

    @nn.compact
    def read(
        self,
        tokens: Array,
        positions: Array,
        *,
        state: State = None,
        train: bool = False,
        table: Matrix | None = None,
        extra: Array | None = None,
        memory: Array | None = None,
        memory_mask: Array | None = None,
        packed: bool = True,
        visible: Array | None = None,
        fresh: bool = False,
    ) -> Vectors:
        """As `Encoder.read`. `Context` explains `memory`, its mask, `visible` and `fresh`."""
        ctx = Context(positions, memory, memory_mask, visible, packed=packed, train=train)
        if self.value_embeddings:
            ctx = ctx.replace(tokens=tokens, vocab_size=self.vocab_size)
        require(self.base_width >= 0, f"base_width must be 0 or more, not {self.base_width}.")
        return self._read(
            tokens, state, ctx.replace(mup=self.base_width > 0, fresh=fresh), table, extra
        )

    @nn.nowrap
    def _stack(self) -> Stack:
        return fresh(super()._stack(), shortcut=self.embedding_shortcut)

    @nn.compact
    def logits(self, x: Array, table: Matrix | None = None) -> Array:
        """Final vectors `[..., D]` -> float32 `[..., V]`. `table` is the one given to `read`."""
        flat = x.reshape(-1, self.width)
        scale = self.logit_scale * (self.base_width or self.width) / self.width
        flat = flat if scale == 1 else flat * scale
        if self.tied:
            table = self.get_variable("params", "embedding") if table is None else table
            logits = times_transposed(flat, table)
        else:
            logits = dense(flat, self.vocab_size, "unembedding", False, role=Role.UNEMBEDDING)
            logits = logits.astype(jnp.float32)
        if self.output_bias:
            logits += parameter(
                self, "output_bias", nn.initializers.zeros, (self.vocab_size,), Role.BIAS
            )
        cap = self.logit_cap
        require(0 <= cap < math.inf, f"The model's logit_cap must be 0 or more, not {cap}.")
        logits = cap * jnp.tanh(logits / cap) if cap else logits
        return shard(logits, -1).reshape(*x.shape[:-1], -1)

    @nn.nowrap
    def streams(self) -> bool:
        """Whether a state of fixed size can read a text of any length."""
        small, large = (
            jax.eval_shape(lambda c=c: self.init_state(1, c)) for c in (UNLIMITED, 2 * UNLIMITED)
        )
        return small == large and not position_encoding(self.positions, True).absolute
