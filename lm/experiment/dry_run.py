"""What a run would cost, from its step, with no weight allocated and no corpus read."""

import contextlib
from typing import Any, NamedTuple

import jax
from jax.sharding import AbstractMesh, AxisType
from ml_collections import ConfigDict

from lm import xla
from lm.accelerators import Target, parse_target
from lm.config import build
from lm.config.overrides import with_settings
from lm.config.sections import given_keys
from lm.errors import UserError
from lm.experiment.assembly import abstract_stepper, check_sizes
from lm.models.networks import compute_dtype
from lm.problem import Setup
from lm.saved.loading import open_origin
from lm.tasks.frozen import forms_of, parameter_count
from lm.text import ByteTokenizer
from lm.training import MeshShape, trees
from lm.training.memory import Memory, estimate_memory, estimate_scratch
from lm.training.sharding import row_shards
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
    microbatches: int  # For a target, these two are as a run there would settle them.
    remat: bool
    tokens_per_step: int
    flops_per_step: int  # Of the matrix products on all devices, recomputation included.
    state_bytes_per_device: int  # Weights, optimizer state and a batch.
    scratch_bytes_per_device: int  # Activations and gradients. For a target it is an estimate.
    sampling_bytes_per_device: int | None  # What a rollout needs between steps, with its cache.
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


def within_memory(config: ConfigDict, usable_bytes: int) -> ConfigDict:
    """`config` as a dry run would settle it, for this run's devices, which have so much each."""
    if not (usable_bytes and config.init):
        return config
    try:
        return _fitted(config, jax.device_count(), usable_bytes)[0]
    except UserError:  # Its step needs data. Or else the config is at fault, as the run will say.
        return config


def _for_this_machine(config: ConfigDict) -> DryRun:
    stepper = _stepper(config, _forms(config))
    with jax.set_mesh(stepper.mesh):
        traced, sampling = stepper.traced(stepper.batch), _sampling(config, stepper)
        found = traced.lower().compile().memory_analysis()
        sampler = sampling.lower().compile().memory_analysis() if sampling else None
    assert found is not None, "the CPU, GPU and TPU compilers all report memory"
    state = found.argument_size_in_bytes + found.output_size_in_bytes - found.alias_size_in_bytes
    memory = Memory(state, found.temp_size_in_bytes)
    return _plan(config, stepper, traced, memory, sampler and sampler.temp_size_in_bytes)


def _for(target: Target, config: ConfigDict) -> DryRun:
    chip = target.accelerator
    with xla.targeting(xla.Device(chip.platform, chip.kind, chip.compute_capability)):
        config, plan, mesh, traced = _fitted(config, target.devices, chip.usable_bytes)
        if plan.bytes_per_device > chip.usable_bytes:
            raise UserError(_too_large(config, plan, target))
        try:
            with jax.sharding.use_abstract_mesh(mesh):
                traced.lower(lowering_platforms=("cuda" if chip.platform == "gpu" else "tpu",))
        except ValueError as error:  # cuDNN's attention is lowered only where there is a card.
            if "require devices to be present" not in str(error):
                raise
    return plan._replace(usable_bytes_per_device=chip.usable_bytes)


def _fitted(
    config: ConfigDict, devices: int, usable_bytes: int
) -> tuple[ConfigDict, DryRun, AbstractMesh, jax.stages.Traced]:
    """No config knows the size of its `init`, so its step is split, or recomputed, until it fits.

    Only `train.microbatches` and `model.remat` change, and neither if the user has given it.
    """
    check_sizes(config)
    batch = config.train.batch_size, config.train.microbatches
    shape = MeshShape(**config.mesh)
    sizes = shape.sizes(devices, *batch)
    mesh = AbstractMesh(sizes, shape.axes, (AxisType.Auto,) * len(sizes))
    rows, given, forms = batch[0] // row_shards(mesh.shape), set(given_keys(config)), _forms(config)
    sampling = None
    while True:
        with jax.sharding.use_abstract_mesh(mesh):
            stepper = _stepper(config, forms, mesh)
            traced = stepper.traced(stepper.batch)
            if sampling is None and (sampler := _sampling(config, stepper)):
                sampling = estimate_scratch(stepper, sampler)
            state, scratch = memory = estimate_memory(stepper, traced)
            plan = _plan(config, stepper, traced, memory, sampling)
        now, room = config.train.microbatches, usable_bytes - state
        more = [n for n in range(now + 1, rows + 1) if rows % n == 0]
        change: dict[str, Any] = {}
        if config.init and scratch > room > 0:
            if more and "train.microbatches" not in given:
                enough = (n for n in more if scratch * now / n <= room)
                change = {"train.microbatches": next(enough, more[-1])}
            elif not config.model.get("remat", True) and "model.remat" not in given:
                change = {"model.remat": True}
        if not change:
            return config, plan, mesh, traced
        config = with_settings(config, change)


def _forms(config: ConfigDict) -> dict[str, Any]:
    """Those of the weights of `init`, with or without a head. With no weights they are float32."""
    if config.init and (config.lora.rank or config.freeze):
        with contextlib.suppress(UserError):
            params = open_origin(config.init, trust_code=False).params
            dtype = config.model.get("dtype", "float32")
            return forms_of({"body": params} | params, dtype)
    return {}


def _sampling(config: ConfigDict, stepper: Stepper) -> jax.stages.Traced | None:
    problem, vocab_size = build(config.problem), _vocabulary(config) or ASSUMED_VOCABULARY
    if not hasattr(problem, "rollout_without_data"):
        return None
    sample, prompts = problem.rollout_without_data(Setup.of(config), vocab_size)
    key = jax.eval_shape(jax.random.key, 0)
    return jax.jit(sample).trace(stepper.abstract_state.params, prompts, key)


def _vocabulary(config: ConfigDict) -> int:
    """0 if it is left to the corpus."""
    known = config.model.get("vocab_size", config.tokenizer.vocab_size)
    return int(known or (ByteTokenizer.vocab_size if config.tokenizer.kind == "bytes" else 0))


def _stepper(
    config: ConfigDict, forms: dict[str, Any], mesh: AbstractMesh | None = None
) -> Stepper:
    vocab_size = _vocabulary(config) or ASSUMED_VOCABULARY
    return abstract_stepper(config, vocab_size, max(config.train.steps, 1), mesh, forms)


def _plan(
    config: ConfigDict,
    stepper: Stepper,
    traced: jax.stages.Traced,
    memory: Memory,
    sampling: int | None,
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
        parameters=parameter_count(params),
        vocab_size=_vocabulary(config) or ASSUMED_VOCABULARY,
        vocab_size_is_assumed=not _vocabulary(config),
        dtype=compute_dtype(config.model.dtype).name,
        mesh=mesh,
        microbatches=config.train.microbatches,
        remat=bool(config.model.get("remat", False)),
        tokens_per_step=getattr(stepper.batch, "size", jax.tree.leaves(stepper.batch)[0].size),
        flops_per_step=matmul_flops(traced.jaxpr.jaxpr),
        state_bytes_per_device=memory.state,
        scratch_bytes_per_device=memory.scratch,
        sampling_bytes_per_device=sampling,
        bytes_per_device=memory.state + max(memory.scratch, sampling or 0),
        usable_bytes_per_device=None,
        arrays=arrays,
        example=build(config.problem).example(Setup.of(config)),
    )


def _too_large(config: ConfigDict, plan: DryRun, target: Target) -> str:
    """The cause, and those remedies that this config has left."""
    chip, state = target.accelerator, plan.state_bytes_per_device
    rows = config.train.batch_size // row_shards(plan.mesh)
    state_fits = state < chip.usable_bytes
    step_is_large = state_fits and state + plan.scratch_bytes_per_device > chip.usable_bytes
    remedies = {
        f"raise train.microbatches (to {rows} at most)": step_is_large
        and config.train.microbatches < rows,
        "set model.remat=True": step_is_large and not config.model.get("remat", True),
        "split the weights further with mesh.fsdp": plan.mesh["data"] > 1,
        "lower train.batch_size or task.group": state_fits and plan.sampling_bytes_per_device,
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
