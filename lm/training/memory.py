"""Estimates a step's memory on one accelerator from its trace, with no compiler for that device.

It walks the operations in order, and keeps each array from when it is written until it is last
read. Two rules stand in for the compiler:

- Fusion. The result of a cheap operation, such as an activation, is computed again inside each
  operation that reads it. It is stored only if a product, a kernel or a loop needs it whole, or if
  it has the batch's rows, and storing it takes much less memory than keeping its inputs.
- Sharding. An array that has the batch's rows is split as they are, or as a layer pins it. One that
  has a weight's shape is split as that weight is, and is gathered for the length of a product.
"""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core
from jax.interpreters import partial_eval

from lm.training.sharding import row_shards
from lm.training.step import Stepper

# These read their inputs through any cheap operations, and store their results.
_REDUCING = ("reduce", "arg", "cum", "gather", "scatter", "dynamic_update_slice", "concatenate")
# These also need their inputs stored, as does a kernel.
_OPAQUE = ("dot_general", "ragged_dot", "conv_general", "sort", "top_k", "optimization_barrier")


class Memory(NamedTuple):
    state: int  # Bytes of the weights, the optimizer's state and a batch. This is exact.
    scratch: int  # The most bytes beyond those: activations, gradients and copies of weights.


def estimate_memory(stepper: Stepper, traced: jax.stages.Traced) -> Memory:
    """For each device of the stepper's mesh, given `stepper.traced(stepper.batch)`."""
    jaxpr, state = traced.jaxpr.jaxpr, stepper.abstract_state
    jaxpr, _ = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)
    walk = _Walk(stepper.mesh.shape, jax.tree.leaves(state.params))
    marks = jax.tree.map(lambda _: False, state)._replace(
        carry=jax.tree.map(lambda _: True, state.carry)
    )
    has_rows = jax.tree.leaves((marks, jax.tree.map(lambda _: True, stepper.batch)))
    inputs = [
        walk.store(walk.value(variable.aval, walk.row_shards if rows else 0))
        for variable, rows in itertools.zip_longest(jaxpr.invars, has_rows)
    ]
    given = sum(x.bytes for x in inputs)
    walk.read(walk.run(jaxpr, inputs))  # The new state is written over the old.
    return Memory(given, walk.peak() - given)


def estimate_scratch(stepper: Stepper, traced: jax.stages.Traced) -> int:
    """For a program between steps, such as a sampler, traced on the parameters and then rows."""
    jaxpr, params = traced.jaxpr.jaxpr, jax.tree.leaves(stepper.abstract_state.params)
    jaxpr, _ = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)
    walk = _Walk(stepper.mesh.shape, params)
    inputs = [
        walk.store(walk.value(variable.aval, walk.row_shards * (index >= len(params))))
        for index, variable in enumerate(jaxpr.invars)
    ]
    walk.read([*walk.run(jaxpr, inputs), *inputs])
    return walk.peak() - sum(x.bytes for x in inputs)


@dataclasses.dataclass(eq=False)
class _Value:
    """An array in the step: stored, or else computed from its `sources` wherever it is read."""

    size: int  # On all devices together.
    itemsize: int
    shards: int
    has_rows: bool
    sources: frozenset["_Value"] = frozenset()
    written: int | None = None  # The time at which it is stored.
    last_read: int = 0

    @property
    def bytes(self) -> int:
        return self.size * self.itemsize // self.shards

    def held(self) -> frozenset["_Value"]:
        """The stored arrays that reading this one reads."""
        return self.sources if self.written is None else frozenset([self])


class _Walk:
    def __init__(self, mesh: Any, weights: Sequence[jax.ShapeDtypeStruct]):
        self.mesh, self.row_shards = mesh, row_shards(mesh)
        self.weight_shards = {
            _sides(x.shape): x.size // math.prod(x.sharding.shard_shape(x.shape)) for x in weights
        }
        self.time = 0
        self.stored: list[_Value] = []

    def value(self, aval: Any, row_shards: int) -> _Value:
        """`row_shards` is 0 for an array that does not have the batch's rows."""
        shape = getattr(aval, "shape", ())
        has_rows = bool(row_shards and shape)
        shards = row_shards if has_rows else self.weight_shards.get(_sides(shape), 1)
        itemsize = aval.dtype.itemsize if hasattr(aval, "dtype") else 0
        return _Value(math.prod(shape), itemsize, shards, has_rows)

    def store(self, x: _Value) -> _Value:
        if x.written is None:
            self.read([x])
            x.written = x.last_read = self.time
            self.stored.append(x)
        return x

    def read(self, values: Sequence[_Value]) -> None:
        for source in _held(values):
            source.last_read = self.time

    def peak(self) -> int:
        changes = np.zeros(self.time + 2, np.int64)
        for x in self.stored:
            changes[x.written] += x.bytes
            changes[x.last_read + 1] -= x.bytes
        return int(changes.cumsum().max())

    def run(self, jaxpr: Any, inputs: Sequence[_Value]) -> list[_Value]:
        known = dict(zip(jaxpr.invars, inputs, strict=True))

        def look_up(atom: Any) -> _Value:
            constant = isinstance(atom, core.Literal) or atom not in known
            return self.value(atom.aval, 0) if constant else known[atom]

        for equation in jaxpr.eqns:
            self.time += 1
            results = self._apply(equation, list(map(look_up, equation.invars)))
            known.update(zip(equation.outvars, results, strict=True))
        return list(map(look_up, jaxpr.outvars))

    def _apply(self, equation: Any, inputs: list[_Value]) -> list[_Value]:
        name, bodies = equation.primitive.name, list(core.jaxprs_in_params(equation.params))
        if name == "scan":
            return self._scan(equation, bodies[0], inputs)
        if name == "while":
            return self._while(equation, inputs[equation.params["cond_nconsts"] :])
        if name == "cond":
            return self.run(max(bodies, key=lambda body: len(body.eqns)), inputs[1:])
        if name.startswith(
            ("jit", "remat", "checkpoint", "closed_call", "custom_jvp", "custom_vjp")
        ):
            if equation.params.get("differentiated"):  # What remat computes again, from these.
                inputs = list(map(self.store, inputs))
            return self.run(bodies[0], inputs)
        if name in ("reshape", "transpose"):  # Another view of the same memory.
            return inputs[:1]
        if name == "sharding_constraint":
            return [self._pinned(inputs[0], equation.params["sharding"].spec)]

        results = [self.value(x.aval, self._split(equation, inputs, x)) for x in equation.outvars]
        if name == "shard_map":
            results = list(map(self._pinned, results, equation.params["out_specs"]))
        opaque = name.startswith(_OPAQUE) or (bodies and not name.startswith(_REDUCING))
        if opaque:
            inputs = list(map(self.store, inputs))
        if name == "dot_general" and self.mesh["fsdp"] > 1:
            for x in (x for x in inputs + results if not x.has_rows):
                self.store(_Value(x.size, x.itemsize, max(x.shards // self.mesh["fsdp"], 1), False))
        for x in results:
            x.sources = _held(inputs)
            saves_memory = x.has_rows and _bytes(x.sources) >= 1.5 * x.bytes > 0
            if opaque or name.startswith(_REDUCING) or saves_memory:
                self.store(x)
        return results

    def _split(self, equation: Any, inputs: list[_Value], result: Any) -> int:
        """Into how many parts the result's rows are split, or 0 if it has none."""
        name = equation.primitive.name
        shards = max((x.shards for x in inputs if x.has_rows), default=0)
        if name == "dot_general" and not all(x.has_rows for x in inputs):
            return shards and self.row_shards
        sums = name.startswith(("dot_general", "scatter", "reduce"))
        is_gradient = sums and _sides(getattr(result.aval, "shape", ())) in self.weight_shards
        return 0 if is_gradient else shards

    def _pinned(self, x: _Value, spec: jax.sharding.PartitionSpec) -> _Value:
        axes = jax.tree.leaves(tuple(spec))
        if "data" in axes:  # The compiler makes the array, and those it comes from, in such shards.
            for same in (y for y in {x, *x.held()} if y.size == x.size):
                same.shards, same.has_rows = math.prod(self.mesh[axis] for axis in axes), True
        return x

    def _scan(self, equation: Any, body: Any, inputs: list[_Value]) -> list[_Value]:
        """One turn of the loop, during which its constants, inputs and stacked outputs are kept."""
        inputs, start = list(map(self.store, inputs)), self.time

        def like(x: _Value, variable: Any) -> _Value:
            return self.value(variable.aval, x.shards if x.has_rows else 0)

        def is_stacked(outer: Any, inner: Any) -> bool:
            return bool(outer.aval.ndim > inner.aval.ndim)

        turn = [
            dataclasses.replace(like(x, inner), sources=x.held()) if is_stacked(outer, inner) else x
            for x, outer, inner in zip(inputs, equation.invars, body.invars, strict=True)
        ]
        outputs = self.run(body, turn)
        results, carried = [], []
        for x, outer, inner in zip(outputs, equation.outvars, body.outvars, strict=True):
            results.append(self.store(like(x, outer) if is_stacked(outer, inner) else x))
            if is_stacked(outer, inner):
                results[-1].written = start
            else:
                carried.append(x)
        # A carry is updated in place. Among the inputs, the carries come before the stacked ones.
        end = sum(map(lambda x, y: x is y, inputs, turn))
        first = end - len(carried)
        for before, after in zip(inputs[first:end], carried, strict=True):
            if after.has_rows and not before.has_rows:  # It began as zeros.
                before.shards = after.shards
        self.read([*inputs[:first], *inputs[end:], *outputs, *results])
        return results

    def _while(self, equation: Any, inputs: list[_Value]) -> list[_Value]:
        """One turn, whose carry is updated in place.

        What depends on its constants alone, such as a cast of the weights, is made once and kept.
        """
        inputs, first = list(map(self.store, inputs)), len(self.stored)
        start, kept = self.time, set(inputs[: equation.params["body_nconsts"]])
        results = list(map(self.store, self.run(equation.params["body_jaxpr"].jaxpr, inputs)))
        for x in self.stored[first:]:
            if x.sources and x.sources <= kept:
                x.written = start
                kept.add(x)
        self.read([*kept, *results])
        return results


def _sides(shape: Sequence[int]) -> tuple[int, ...]:
    """What a weight's shape has in common with its transpose's, and with a stack's."""
    return tuple(sorted(shape[-2:]))


def _held(values: Sequence[_Value]) -> frozenset[_Value]:
    return frozenset().union(*(x.held() for x in values))


def _bytes(values: frozenset[_Value]) -> int:
    return sum(x.bytes for x in values)
