"""`gpt2_124m` on one GPU in bfloat16, beside PyTorch with `torch.compile` and flash attention.

Both start from the same weights and must give the same losses. They are then timed in turns. Last
comes the memory that a step on one row takes, as its context grows. `--tiny` runs on a CPU.
"""

import argparse
import json
import logging
import math
import os
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
import torch
from ml_collections import ConfigDict
from torch.nn import functional
from torch_models import adamw
from turns import Steps, in_turns, random_batch, ratio, trainer_steps

import lm
from lm.accelerators import peak_flops
from lm.experiment.preparing.assembly import abstract_stepper
from lm.training.trees import count

CHECKED_STEPS = 3
LEAST_RATIO, LEAST_SHARE, MOST_EXPONENT = 1.0, 0.4, 1.1
# Every step counts in the check of the losses: no warm-up, and no layer that starts at zero.
SETTINGS = {
    "optimizer.warmup": 0.0,
    "optimizer.decay": "constant",
    "optimizer.learning_rate": 1e-4,
    "model.mixer.zero_init": False,
    "model.mlp.zero_init": False,
    "train.microbatches": 16,  # So that both sides fit on the card at once.
}
TINY = {
    "model.width": 24,
    "model.layers": 1,
    "tokenizer.vocab_size": 100,
    "data.context": 16,
    "train.batch_size": 4,
    "train.microbatches": 2,
}


def peer(config: ConfigDict, batch: Any, weights: dict[str, np.ndarray], device: str) -> Steps:
    """With nanoGPT's savings: one product for queries, keys and values, and a padded table."""
    vocab_size, heads, settings = (
        len(weights["embedding"]),
        config.model.mixer.heads,
        config.optimizer,
    )
    weights = weights | {"embedding": np.pad(weights["embedding"], [(0, -vocab_size % 64), (0, 0)])}
    for name in [name for name in weights if "/query/" in name]:
        parts = [weights.pop(name.replace("query", part)) for part in ("query", "key", "value")]
        weights[name.replace("query", "all")] = np.concatenate(parts, -1)
    params = {n: torch.tensor(x, device=device, requires_grad=True) for n, x in weights.items()}
    inputs, targets = (torch.tensor(x, device=device).long() for x in batch[:2])
    unused = torch.arange(len(weights["embedding"]), device=device) >= vocab_size

    def norm(x: Any, name: str) -> Any:
        return functional.layer_norm(
            x, x.shape[-1:], params[f"{name}/scale"], params[f"{name}/bias"]
        )

    def dense(x: Any, name: str) -> Any:
        return functional.linear(x, params[f"{name}/kernel"].T, params[f"{name}/bias"])

    def loss(inputs: Any, targets: Any) -> Any:
        x = functional.embedding(inputs, params["embedding"]) + params["stack/position_embedding"]
        for at in (f"stack/layer_{layer}" for layer in range(config.model.layers)):
            h = dense(norm(x, f"{at}/mixer_norm"), f"{at}/mixer/all")
            q, k, v = h.view(*inputs.shape, 3, heads, -1).permute(2, 0, 3, 1, 4)
            h = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
            x = x + dense(h.transpose(1, 2).reshape(x.shape), f"{at}/mixer/out")
            h = dense(norm(x, f"{at}/mlp_norm"), f"{at}/mlp/up")
            x = x + dense(functional.gelu(h, approximate="tanh"), f"{at}/mlp/out")
        logits = (norm(x, "final_norm") @ params["embedding"].T).masked_fill(unused, -torch.inf)
        return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())

    betas = settings.b1, settings.b2
    optimizer = adamw(params.values(), settings.learning_rate, betas, settings.weight_decay)
    on_gpu, parts = device == "cuda", config.train.microbatches
    compiled = torch.compile(loss) if on_gpu else loss

    def steps(count: int) -> float:
        for _ in range(count):
            optimizer.zero_grad()
            total = 0
            for part in zip(inputs.chunk(parts), targets.chunk(parts), strict=True):
                with torch.autocast(device, torch.bfloat16, enabled=on_gpu):
                    share = compiled(*part) / parts
                share.backward()
                total = total + share.detach()
            torch.nn.utils.clip_grad_norm_(params.values(), settings.clip)
            optimizer.step()
        return float(total)

    return steps


def compiled_stepper(settings: dict[str, Any]) -> tuple[Any, int]:
    """The trainer's step, and the bytes of its activations and gradients."""
    config = lm.load_config("gpt2_124m", settings)
    with config.unlocked():
        config.task.packed = False  # As for a corpus of one document. The peer masks none either.
    stepper = abstract_stepper(config, config.tokenizer.vocab_size, config.train.steps)
    with jax.set_mesh(stepper.mesh):
        memory: Any = stepper.program(stepper.batch).run.memory_analysis()
    return stepper, memory.temp_size_in_bytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=2, help="Steps in each turn.")
    parser.add_argument("--kernel", default="auto", help="Our model.mixer.kernel, such as flash.")
    parser.add_argument("--tiny", action="store_true", help="A small model, and no torch.compile.")
    arguments = parser.parse_args()
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch needs room too.
    # Or else we would train on all of a machine's cards, and PyTorch on one.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    logging.basicConfig(format="%(message)s")
    logging.getLogger("lm").setLevel(logging.INFO)  # It names the attention kernel.
    if not arguments.tiny and not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU. Install its build for CUDA, or add --tiny.")
    if not arguments.tiny and jax.default_backend() != "gpu":
        parser.error("jax finds no GPU. Install the extra cuda, or add --tiny.")

    settings = (
        SETTINGS | (TINY if arguments.tiny else {}) | {"model.mixer.kernel": arguments.kernel}
    )
    config = lm.load_config("gpt2_124m", settings)
    rows, length = config.train.batch_size, config.data.context
    batch = random_batch(rows, length, config.tokenizer.vocab_size)
    contexts = [length * factor for factor in ((1,) if arguments.tiny else (2, 4, 8, 16))]
    one_row = settings | {"train.batch_size": 1, "train.microbatches": 1}
    start = time.perf_counter()
    stepper, scratch = compiled_stepper(settings)
    compile_seconds = time.perf_counter() - start
    with ThreadPoolExecutor() as pool:  # These compile while PyTorch does.
        longer = pool.map(lambda n: compiled_stepper(one_row | {"data.context": n}), contexts)
        ours, weights = trainer_steps(stepper, batch)
        sides = ours, peer(config, batch, weights, "cpu" if arguments.tiny else "cuda")
        losses = [[ours(1) for _ in range(CHECKED_STEPS)]]
        start = time.perf_counter()
        losses.append([sides[1](1) for _ in range(CHECKED_STEPS)])
        warm_up_seconds = time.perf_counter() - start
        steppers, memory = zip(*longer, strict=True)
    np.testing.assert_allclose(np.diff(losses[0]), np.diff(losses[1]), rtol=0.1)
    np.testing.assert_allclose(losses[0], losses[1], rtol=2e-3)

    turns = in_turns([lambda s=side: s(arguments.steps) for side in sides], arguments.rounds)
    speeds = rows * length * arguments.steps / np.median(turns, 0)
    peak_bytes = (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use")
    assert np.isfinite(trainer_steps(steppers[-1], random_batch(1, contexts[-1], 100))[0](1))
    # As in PaLM and nanoGPT: 6 for each weight, and attention with no discount for causality.
    model = config.model
    weights_used = count(stepper.abstract_state.params) - length * model.width
    flops = 6 * weights_used + 12 * model.layers * model.width * length
    peak = peak_flops(jax.devices()[0].device_kind)
    # Over the last doubling of the context: 1 is linear, and 2 quadratic.
    exponent = None if arguments.tiny else math.log2(memory[-1] / memory[-2])
    step_seconds = np.median(turns[:, 1]) / arguments.steps
    result = {
        "device": jax.devices()[0].device_kind,
        "versions": {"jax": jax.__version__, "torch": torch.__version__},
        "losses": dict(zip(("lm", "torch"), losses, strict=True)),
        "lm_tokens_per_second": round(speeds[0]),
        "torch_tokens_per_second": round(speeds[1]),
        **ratio(*turns.T),
        "lm_share_of_peak": peak and round(speeds[0] * flops / peak, 4),
        "torch_share_of_peak": peak and round(speeds[1] * flops / peak, 4),
        "lm_compile_seconds": round(compile_seconds, 1),
        "torch_compile_seconds": round(max(warm_up_seconds - CHECKED_STEPS * step_seconds, 0), 1),
        "lm_scratch_bytes": scratch,
        "lm_peak_bytes": peak_bytes,
        "torch_peak_bytes": None if arguments.tiny else torch.cuda.max_memory_allocated(),
        "scratch_bytes_by_context": dict(zip(contexts, memory, strict=True)),
        "memory_exponent": exponent,
    }
    result["met"] = {
        "ratio": result["median_ratio"] >= LEAST_RATIO,
        "share_of_peak": peak and bool(result["lm_share_of_peak"] >= LEAST_SHARE),
        "linear_memory": exponent and exponent <= MOST_EXPONENT,
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
