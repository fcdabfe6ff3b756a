"""Mamba-2's training step beside `transformers`', and what 8 times the length costs each mixer.

With `gpu`, they run at larger sizes and in bfloat16, for `gpu.py`.
"""

import dataclasses
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from sides import CannotRun, Options, Row, Side, Work, compare, take_turns
from train_step import BETAS, CLIP, RATE, WEIGHT_DECAY

LONGER, MOST_TIME, MOST_MEMORY = 8, 1.3, 10  # The time is for each token.


class Case(NamedTuple):
    layers: int
    width: int
    mixer: dict[str, int]
    shape: tuple[int, int, int]  # Rows, tokens in each, and the vocabulary.
    gpu: bool = False


MAMBA_130M = {"head_width": 64, "state_size": 128, "chunk": 128}
TINY = Case(1, 16, {"head_width": 8, "state_size": 4, "chunk": 4}, (2, 8, 68))
ON_A_CPU = Case(2, 256, {"head_width": 64, "state_size": 64, "chunk": 32}, (4, 256, 68))
ON_A_GPU = Case(24, 768, MAMBA_130M, (4, 1024, 50_288), gpu=True)


def our_steps(case: Case, folder: Path) -> Work:
    """Also leaves its batch, its first weights and their config in `folder`."""
    from flax.traverse_util import unflatten_dict
    from turns import load_as_the_command, random_batch, trainer_steps

    from lm.config import build, spec
    from lm.experiment.assembly import abstract_stepper
    from lm.pretrained.linear import MAMBA2
    from lm.pretrained.weights import named_weights
    from lm.training import make_optimizer

    rows, length, vocab_size = case.shape
    config = load_as_the_command("text:mamba", {"train.batch_size": rows, "data.context": length})
    config.model.update(layers=case.layers, width=case.width, dropout=0.0)
    config.model.mixer.update(case.mixer, zero_init=False)
    config.optimizer = spec(make_optimizer, learning_rate=RATE, warmup=0.0, decay="constant")
    config.optimizer.update(b1=BETAS[0], b2=BETAS[1], weight_decay=WEIGHT_DECAY, clip=CLIP)
    batch = random_batch(*case.shape)
    steps, weights = trainer_steps(abstract_stepper(config, vocab_size, steps=1), batch)

    architecture = MAMBA2.architectures["Mamba2ForCausalLM"]
    tensors = named_weights(unflatten_dict(weights, sep="/"), MAMBA2, architecture)
    np.savez(folder / "start.npz", inputs=batch.inputs, targets=batch.targets, **dict(tensors))  # type: ignore[arg-type]
    settings = MAMBA2.config(build(config.model, vocab_size=vocab_size, context=length))
    settings |= {"vocab_size": vocab_size, "chunk_size": case.mixer["chunk"]}
    (folder / "config.json").write_text(json.dumps(settings))
    return lambda: [steps(1) for _ in range(2)]


def their_steps(case: Case, folder: Path) -> Work:
    import torch
    import torch_models
    import transformers

    device = "cuda" if case.gpu else "cpu"
    given = {name: torch.tensor(x).to(device) for name, x in np.load(folder / "start.npz").items()}
    inputs, targets = (given.pop(name).long() for name in ("inputs", "targets"))
    config = transformers.Mamba2Config(**json.loads((folder / "config.json").read_text()))
    model: Any = transformers.Mamba2ForCausalLM(config)
    model.to(device).load_state_dict(
        given | {"lm_head.weight": given["backbone.embeddings.weight"]}
    )
    optimizer = torch_models.adamw(model.parameters(), RATE, BETAS, WEIGHT_DECAY)

    def step() -> float:
        with torch.autocast(device, torch.bfloat16, enabled=case.gpu):
            logits = model(inputs, use_cache=False).logits
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return lambda: [step() for _ in range(2)]


def mamba_rows(options: Options, gpu: bool = False) -> Iterator[Row]:
    case = TINY if options.tiny else ON_A_GPU if gpu else ON_A_CPU
    work = f"step of Mamba-2, {case.layers} x {case.width}"
    ours, theirs = (Side(side, case, options.scratch) for side in (our_steps, their_steps))
    with ours, theirs:
        if not np.allclose(ours.result, theirs.result, rtol=5e-3 if case.gpu else 1e-4):
            raise CannotRun(f"{work}: our losses are {ours.result}, and theirs {theirs.result}.")
        take_turns([ours, theirs], options.rounds(7))
        yield compare(work, "transformers", 1.2, ours, theirs, steps_in_a_turn=2)


def passes(name: str, width: int, length: int, count: int) -> Work:
    """`count` times, one mixer forward and backward over a row. It gives the program's bytes."""
    import jax

    from lm import layers
    from lm.models.networks import compute_dtype
    from lm.training import MeshShape, cpu
    from lm.xla import compiler_options

    cpu.set_up(MeshShape())  # As `lm train` does.
    mixer, rng = getattr(layers, name)(), np.random.default_rng(0)
    x = rng.standard_normal((1, length, width)).astype(compute_dtype("auto"))
    state = mixer.init_state(1, width, 0, x.dtype)
    ctx = layers.Context(jax.numpy.arange(length)[None], train=True)
    shapes = jax.eval_shape(mixer.init, jax.random.key(0), x, state, ctx)
    variables = jax.tree.map(lambda w: 0.1 * rng.standard_normal(w.shape, np.float32), shapes)

    def loss(variables: Any, x: jax.Array, ctx: layers.Context) -> Any:
        return (mixer.apply(variables, x, state, ctx)[0].astype("float32") ** 2).mean()

    inputs = jax.device_put((variables, x, ctx))
    program = jax.jit(jax.value_and_grad(loss, (0, 1))).lower(*inputs).compile(compiler_options())
    memory: Any = program.memory_analysis()
    size = memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes

    def work() -> int:
        for _ in range(count):
            jax.block_until_ready(program(*inputs))
        return int(size)

    return work


def length_rows(options: Options, gpu: bool = False) -> Iterator[Row]:
    """The peer is the same mixer on as many tokens, in 8 shorter rows one after another."""
    width, short = (32, 4) if options.tiny else (1024, 4096) if gpu else (128, 1024)
    long = LONGER * short
    for name in ("Attention", "GatedDeltaNet", "Mamba2")[: 2 if options.tiny else 3]:
        count = int(name != "Attention")  # Its memory is known without running it.
        ours = Side(passes, name, width, long, count)
        theirs = Side(passes, name, width, short, count * LONGER)
        with ours, theirs:
            take_turns([ours, theirs], options.rounds(9) if count else 1)
            growth, peer = ours.result / theirs.result, f"itself at {short:,}"
            row = compare(f"{name} at {long:,} tokens", peer, 1 / MOST_TIME, ours, theirs)
        row = dataclasses.replace(row, notes={"times_the_memory": round(growth, 2)})
        yield row if count else _by_memory(row, LONGER / growth)


def _by_memory(row: Row, ratio: float) -> Row:
    """`ratio` is of the bytes for each token."""
    work, target = f"memory of {row.work}", LONGER / MOST_MEMORY
    return dataclasses.replace(
        row, work=work, target=target, ratio=ratio, ratio_range=(ratio, ratio)
    )
