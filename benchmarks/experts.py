"""A mixture of experts: its step beside `transformers`' Mixtral, and its layer beside a dense MLP.

A step is the loss, its gradient, clipping and AdamW. Both sides start from the same weights, must
give the same loss, and add no balancing loss. The peer runs with each of its forms of the experts.
"""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from sides import CannotRun, Options, Row, Side, Work, compare, take_turns
from train_step import BETAS, CLIP, RATE, WEIGHT_DECAY

EXPERTS, ACTIVE, RATIO, VOCABULARY = 8, 2, 2, 512
LEAST_RATIO, MOST_COST = 1.2, 1.5
FORMS = ("grouped_mm", "eager")  # Its third, batched_mm, copies an expert's weights for each token.


class Case(NamedTuple):
    width: int
    layers: int
    rows: int
    length: int
    steps: int = 1  # In a turn.
    device: str = "cpu"  # "cuda" multiplies in bfloat16.


TINY, ON_CPU, ON_GPU = Case(32, 1, 2, 16), Case(256, 2, 16, 128), Case(1024, 4, 16, 1024, 5, "cuda")


def write_model(case: Case, folder: Path) -> Work:
    import torch
    import transformers
    from chat_tuning import write_random_model

    heads = max(case.width // 64, 1)
    sizes: dict[str, Any] = {"hidden_size": case.width, "intermediate_size": RATIO * case.width}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": heads}
    sizes |= {"num_hidden_layers": case.layers, "vocab_size": VOCABULARY}
    sizes |= {"num_local_experts": EXPERTS, "num_experts_per_tok": ACTIVE}
    write_random_model(str(folder))  # For its tokenizer.
    torch.manual_seed(0)
    config = transformers.MixtralConfig(router_aux_loss_coef=0.0, **sizes)
    transformers.MixtralForCausalLM(config).save_pretrained(folder)
    return lambda: None


def our_step(case: Case, folder: Path) -> Work:
    from turns import load_as_the_command, random_batch, trainer_steps

    settings: dict[str, Any] = {"init": str(folder), "optimizer.name": "adamw"}
    settings |= {"train.batch_size": case.rows, "data.context": case.length}
    config = load_as_the_command("text", settings).unlock()
    config.optimizer.update(learning_rate=RATE, warmup=0.0, decay="constant", clip=CLIP)
    config.optimizer.update(b1=BETAS[0], b2=BETAS[1], weight_decay=WEIGHT_DECAY)
    config.task.packed = False  # The peer masks no documents either.

    from lm.experiment.assembly import abstract_stepper
    from lm.pretrained.reading import read_pretrained

    stepper, params = abstract_stepper(config, VOCABULARY, 1), read_pretrained(folder).read_params()
    steps, _ = trainer_steps(stepper, random_batch(case.rows, case.length, VOCABULARY), params)
    return lambda: steps(case.steps)


def their_step(case: Case, folder: Path, form: str) -> Work:
    import torch
    import torch_models
    import transformers

    model: Any = transformers.AutoModelForCausalLM.from_pretrained(
        folder, experts_implementation=form
    )
    model.to(case.device).train()
    optimizer = torch_models.adamw(model.parameters(), RATE, BETAS, WEIGHT_DECAY)
    shape = case.rows, case.length + 1  # As `random_batch` draws them, which would import jax.
    drawn = np.random.default_rng(0).integers(VOCABULARY, size=shape, dtype=np.int32)
    tokens = torch.tensor(drawn, device=case.device).long()

    def work() -> float:
        for _ in range(case.steps):
            with torch.autocast(case.device, torch.bfloat16, enabled=case.device == "cuda"):
                logits = model(tokens[:, :-1], use_cache=False).logits
                loss = torch.nn.functional.cross_entropy(
                    logits.flatten(0, 1), tokens[:, 1:].flatten()
                )
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP)
            optimizer.step()
        return float(loss.detach())

    return work


def layer(case: Case, sparse: bool) -> Work:
    """Its output and both gradients, with the router as it starts, and with the balancing loss."""
    from turns import load_as_the_command

    load_as_the_command("text")

    import jax

    from lm import xla
    from lm.layers import MLP, Context, Experts
    from lm.models.networks import compute_dtype

    form: dict[str, Any] = {"activation": "silu", "gated": True}
    mlp = Experts(EXPERTS, ACTIVE, 0, RATIO, **form) if sparse else MLP(ACTIVE * RATIO, **form)
    ctx, key = Context(jax.numpy.indices((case.rows, case.length))[1]), jax.random.key(0)
    x = jax.random.normal(key, (case.rows, case.length, case.width), compute_dtype("auto"))
    params = jax.jit(mlp.init)(key, x, ctx)["params"]

    def loss(params: Any, x: jax.Array) -> Any:
        y, sown = mlp.apply({"params": params}, x, ctx, mutable="losses")
        return (y * y).sum() + sum(jax.tree.leaves(sown))

    gradient = jax.jit(jax.grad(loss, (0, 1)), compiler_options=xla.compiler_options())

    def work() -> None:
        jax.block_until_ready([gradient(params, x) for _ in range(3 * case.steps)])

    return work


def step_row(case: Case, options: Options) -> Row:
    """Beside the peer's quickest form."""
    folder = options.scratch / "mixtral"
    with contextlib.ExitStack() as stack:
        with Side(write_model, case, folder):
            mine = stack.enter_context(Side(our_step, case, folder))
        forms = FORMS[:1] if options.tiny else FORMS
        peers = {form: stack.enter_context(Side(their_step, case, folder, form)) for form in forms}
        for side in peers.values():
            if not np.isclose(mine.result, side.result, 1e-4 if case.device == "cpu" else 1e-2):
                raise CannotRun(f"Our loss is {mine.result}, and transformers' {side.result}.")
        take_turns([mine, *peers.values()], options.rounds(9))
    work = f"step of Mixtral, width {case.width}"
    rows = (compare(work, f"transformers, {f}", LEAST_RATIO, mine, x) for f, x in peers.items())
    return min(rows, key=lambda row: row.ratio)


def layer_row(case: Case, options: Options) -> Row:
    with Side(layer, case, True) as sparse, Side(layer, case, False) as dense:
        take_turns([sparse, dense], options.rounds(9))
    work = f"{ACTIVE} of {EXPERTS} experts, width {case.width}"
    return compare(work, "our dense MLP", 1 / MOST_COST, sparse, dense)


def rows(options: Options) -> Iterator[Row]:
    case = TINY if options.tiny else ON_CPU
    yield step_row(case, options)
    yield layer_row(case, options)
