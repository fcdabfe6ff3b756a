"""What a run would cost, from its step, with no weight allocated and no corpus read."""

from typing import NamedTuple

import jax
from jax.sharding import AbstractMesh, AxisType
from ml_collections import ConfigDict

from lm import xla
from lm.accelerators import Target, parse_target
from lm.config import build
from lm.errors import UserError
from lm.experiment.assembly import abstract_stepper, check_sizes
from lm.models.networks import compute_dtype
from lm.problem import Setup
from lm.text import ByteTokenizer
from lm.training import MeshShape, trees
from lm.training.memory import Memory, estimate_memory
from lm.training.sharding import AXES
from lm.training.speed import matmul_flops
from lm.training.step import Stepper

ASSUMED_VOCABULARY = 4000


class Placement(NamedTuple):
    name: str
    shape: tuple[int, ...]
    sharding: tuple[str | None, ...]  # The mesh axis that splits each side, if any does.
    shard_shape: tuple[int, ...]


class DryRun(NamedTuple):
    devices: str
    parameters: int
    vocab_size: int
    vocab_size_is_assumed: bool  # The config leaves it to a corpus.
    dtype: str
    mesh: dict[str, int]
    tokens_per_step: int
    flops_per_step: int  # Of the matrix products on all devices, recomputation included.
    state_bytes_per_device: int  # Weights, optimizer state and a batch.
    scratch_bytes_per_device: int  # Activations and gradients. For a target it is an estimate.
    bytes_per_device: int
    usable_bytes_per_device: int | None  # Of a target.
    arrays: list[Placement]
    example: list[tuple[str, bool]]  # The first chat or pair, in stretches that are learned or not.


def dry_run(config: ConfigDict, target: str | None = None) -> DryRun:
    """Plans a step for `target`, such as "8xH100" or "v5e-16", which this machine need not have.

    A mesh, a batch or a need for memory that does not fit raises a `UserError`. With no target, the
    step is compiled for all of `jax.devices()`, which may be virtual.
    """
    return _for_this_machine(config) if target is None else _for(parse_target(target), config)


def _for_this_machine(config: ConfigDict) -> DryRun:
    stepper = _stepper(config)
    with jax.set_mesh(stepper.mesh):
        traced = stepper.traced(stepper.batch)
        found = traced.lower().compile().memory_analysis()
    assert found is not None, "the CPU, GPU and TPU compilers all report memory"
    state = found.argument_size_in_bytes + found.output_size_in_bytes - found.alias_size_in_bytes
    return _plan(config, stepper, traced, Memory(state, found.temp_size_in_bytes))


def _for(target: Target, config: ConfigDict) -> DryRun:
    check_sizes(config)
    chip, batch = target.accelerator, (config.train.batch_size, config.train.microbatches)
    sizes = MeshShape(**config.mesh).sizes(target.devices, *batch)
    mesh = AbstractMesh(sizes, AXES, (AxisType.Auto,) * len(AXES))
    device = xla.Device(chip.platform, chip.kind, chip.compute_capability)
    with xla.targeting(device), jax.sharding.use_abstract_mesh(mesh):
        stepper = _stepper(config, mesh)
        traced = stepper.traced(stepper.batch)
        plan = _plan(config, stepper, traced, estimate_memory(stepper, traced))
        if plan.bytes_per_device > chip.usable_bytes:
            raise UserError(_too_large(config, plan, target))
        traced.lower(lowering_platforms=("cuda" if chip.platform == "gpu" else "tpu",))
    return plan._replace(usable_bytes_per_device=chip.usable_bytes)


def _vocabulary(config: ConfigDict) -> int:
    """0 if it is left to the corpus."""
    known = config.model.get("vocab_size", config.tokenizer.vocab_size)
    return int(known or (ByteTokenizer.vocab_size if config.tokenizer.kind == "bytes" else 0))


def _stepper(config: ConfigDict, mesh: AbstractMesh | None = None) -> Stepper:
    vocab_size = _vocabulary(config) or ASSUMED_VOCABULARY
    return abstract_stepper(config, vocab_size, max(config.train.steps, 1), mesh)


def _plan(
    config: ConfigDict, stepper: Stepper, traced: jax.stages.Traced, memory: Memory
) -> DryRun:
    params, mesh = stepper.abstract_state.params, dict(stepper.mesh.shape)
    arrays = [
        Placement(
            name,
            x.shape,
            tuple(axis if mesh.get(axis, 1) > 1 else None for axis in x.sharding.spec),
            x.sharding.shard_shape(x.shape),
        )
        for name, x in trees.named(params).items()
    ]
    return DryRun(
        devices=f"{stepper.mesh.size} x {xla.device().kind}",
        parameters=trees.count(params),
        vocab_size=_vocabulary(config) or ASSUMED_VOCABULARY,
        vocab_size_is_assumed=not _vocabulary(config),
        dtype=compute_dtype(config.model.dtype).name,
        mesh=mesh,
        tokens_per_step=config.train.batch_size * config.data.context,
        flops_per_step=matmul_flops(traced.jaxpr.jaxpr),
        state_bytes_per_device=memory.state,
        scratch_bytes_per_device=memory.scratch,
        bytes_per_device=sum(memory),
        usable_bytes_per_device=None,
        arrays=arrays,
        example=getattr(build(config.problem), "example", lambda _: [])(Setup.of(config)),
    )


def _too_large(config: ConfigDict, plan: DryRun, target: Target) -> str:
    """The cause, and those remedies that this config has left."""
    chip, state = target.accelerator, plan.state_bytes_per_device
    rows = config.train.batch_size // (plan.mesh["data"] * plan.mesh["fsdp"])
    state_fits = state < chip.usable_bytes
    remedies = {
        f"raise train.microbatches (to {rows} at most)": state_fits
        and config.train.microbatches < rows,
        "set model.remat=True": state_fits and not config.model.get("remat", True),
        "split the weights further with mesh.fsdp": plan.mesh["data"] > 1,
        "shorten data.context": state_fits,
        "take more devices, with mesh.fsdp or mesh.tensor": plan.mesh["data"] == 1,
    }
    message = (
        f"This step does not fit {target}. Each device would need about "
        f"{plan.bytes_per_device / 1e9:.1f} GB, of which {state / 1e9:.1f} GB are weights and "
        f"optimizer state, and has {chip.usable_bytes / 1e9:.1f} GB. You can "
        f"{', or '.join(remedy for remedy, helps in remedies.items() if helps)}."
    )
    if chip.usable_bytes < plan.bytes_per_device < 0.95 * chip.gibibytes * 2**30:
        message += " XLA_PYTHON_CLIENT_MEM_FRACTION=0.95 would also give jax enough of each card."
    return message
