"""The acceptance run on one GPU of 80 GB. It needs PyTorch, but no network and no data set.

kernels: each fused attention kernel against the plain form, and a step's memory at long contexts.
train: `gpt2_124m` through `lm train`, killed and resumed, then `lm eval` and `lm generate`.
speed: its step, with and without `train.deterministic`, beside `torch.compile` and flash attention.
mixers: only if it is named. Mamba-2's step beside `transformers`, and the cost of longer rows.
experts: only if it is named. Mixtral's step beside `transformers`, and its layer beside an MLP.
tuning: only if it is named. Chat tuning, DPO and GRPO, each beside TRL, which it needs with peft.

It prints one JSON object, and exits 1 if a check fails or a target is missed.
"""

import argparse
import dataclasses
import json
import logging
import math
import os
import signal
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from sides import LM, CannotRun, Options, Row, Side, Work, run, take_turns
from turns import random_batch, ratio, trainer_steps

import lm
from lm.accelerators import peak_flops
from lm.storage import read_rows

Result = dict[str, Any]  # Figures, and under "met" whether each check or target holds.
Arguments = argparse.Namespace

LEAST_RATIO, LEAST_SHARE, MOST_EXPONENT, MOST_SECONDS = 1.1, 0.45, 1.1, 600
STEPS_IN_A_TURN = 3
# Each process of jax takes a set share of the card, so that several can use it at once.
SHARE = "XLA_PYTHON_CLIENT_MEM_FRACTION"

KERNEL_CASES: list[tuple[str, dict[str, Any]]] = [
    ("cudnn", {"packed": False}),
    ("cudnn", {"packed": False, "head_width": 128, "group": 4, "window": 200}),
    ("pallas", {}),
    ("pallas", {"head_width": 128, "group": 4, "causal": False}),
    ("flash", {"window": 200}),
    ("flash", {"head_width": 128, "group": 4, "causal": False}),
]
TRAINING = {
    "model.dtype": "bfloat16",
    "train.steps": 200,
    "train.batch_size": 64,
    "train.microbatches": 1,
    "train.log_every": 1,
    "train.checkpoint_every": 50,
    "train.eval_batches": 2,
}
# Every step counts in the check of the losses: no warm-up, and no layer that starts at zero.
TIMING = {
    "optimizer.warmup": 0.0,
    "optimizer.decay": "constant",
    "optimizer.learning_rate": 1e-4,
    "model.mixer.zero_init": False,
    "model.mlp.zero_init": False,
    "train.microbatches": 16,  # So that the three sides fit on the card at once.
}
TINY = {
    "model.width": 24,
    "model.layers": 1,
    "tokenizer.vocab_size": 400,
    "data.context": 32,
    "train.batch_size": 16,
    "train.microbatches": 2,
}


def kernels(arguments: Arguments) -> Result:
    with Side(_kernel_checks, arguments) as side:
        return dict(side.result)


def _kernel_checks(arguments: Arguments) -> Work:
    _start_jax(share=0.25)
    import jax

    from lm.layers import fused

    def check(kernel: str, settings: dict[str, Any]) -> Result:
        error = fused.disagreement(kernel, fused.Case(**settings), 100 if arguments.tiny else 1000)
        return {"error": error, "met": {"agrees": error <= fused.TOLERANCE}}

    def memory() -> Result:
        one_row = {"train.batch_size": 1, "train.microbatches": 1, "model.layers": 1}
        scratch = {}
        for context in (16, 32) if arguments.tiny else (8192, 16384):
            stepper = _stepper(arguments, one_row | {"data.context": context})
            with jax.set_mesh(stepper.mesh):
                scratch[context] = _scratch_bytes(stepper)
        loss = trainer_steps(stepper, random_batch(1, context, 100))[0](1)
        exponent = math.log2(scratch[context] / scratch[context // 2])  # 1 is linear, 2 quadratic.
        met = {"finite": math.isfinite(loss)}
        met |= {} if arguments.tiny else {"linear": exponent <= MOST_EXPONENT}
        return {"scratch_bytes_by_context": scratch, "exponent": exponent, "met": met}

    def work() -> Result:
        # A CPU interprets the Pallas kernels, and has no cuDNN.
        cases = KERNEL_CASES[2::2] if arguments.tiny else KERNEL_CASES
        found = {f"{kernel} {case}": attempt(check, kernel, case) for kernel, case in cases}
        found["memory"] = attempt(memory)
        return found | {"met": {name: passed(result) for name, result in found.items()}}

    return work


def train(arguments: Arguments) -> Result:
    folder: Path = arguments.scratch
    workdir, sample = folder / "run", folder / "sample.txt"
    sample.write_text(Path(__file__).with_name("sides.py").read_text())
    settings = TRAINING | (TINY | {"optimizer.learning_rate": 0.02} if arguments.tiny else {})
    settings["data.train"] = arguments.data or _python_library(folder, arguments.tiny)
    settings["model.mixer.kernel"] = arguments.kernel
    command = [*LM, "train", "--config=gpt2_124m", f"--workdir={workdir}", "--json"]
    command += [f"--config.{key}={value}" for key, value in settings.items()]

    before = _kill_midway(command, workdir / "metrics.jsonl")
    command += [f"--profile={arguments.profile}"] if arguments.profile else []
    # It compiles anew, as it would on another node, and must still give the same bits.
    resumed = run(*command, JAX_COMPILATION_CACHE_DIR=folder / "compiled again", **{SHARE: 0.55})
    after = read_rows(workdir / "metrics.jsonl")
    # A row holds timings, so only those up to the checkpoint that it resumed from are unchanged.
    saved = sum(old == new for old, new in zip(before, after, strict=False))
    repeated = [(x["loss"], x["grad_norm"]) for x in before[saved:]]

    def use(command: str, *flags: str, **variables: str) -> Any:
        words = *LM, command, f"--model={workdir}", "--json", *flags
        return json.loads(run(*words, **variables, **{SHARE: 0.2}).stdout)

    with ThreadPoolExecutor() as pool:
        jobs = [
            pool.submit(use, "eval", f"--data={sample}"),
            pool.submit(use, "eval", f"--data={sample}", JAX_PLATFORMS="cpu"),
            pool.submit(use, "generate", "--prompt=def ", "--min_tokens=20", "--max_tokens=20"),
        ]
    scores, on_cpu, generated = (job.result() for job in jobs)
    return {
        "attention": [line for line in resumed.stderr.splitlines() if "kernel" in line],
        "first_loss": after[0]["loss"],
        "valid_loss": after[-1]["valid_loss"],
        "killed_at": len(before),
        "resumed_from": saved,
        "share_of_peak": statistics.median(row["share_of_peak"] for row in after),
        "nll": scores["nll"],
        "nll_on_cpu": on_cpu["nll"],
        "text": generated["text"],
        "met": {
            "learns": after[-1]["valid_loss"] < 0.7 * after[0]["loss"],
            "resumes": saved > 0 and len(after) == TRAINING["train.steps"],
            "same_bits": bool(repeated)
            and repeated == [(x["loss"], x["grad_norm"]) for x in after[saved : len(before)]],
            "scores_as_a_cpu": math.isclose(scores["nll"], on_cpu["nll"], rel_tol=1e-4),
            "generates": bool(generated["text"]),
        },
    }


def _python_library(folder: Path, tiny: bool) -> Path:
    """A record for each of its modules, tests aside: some 11 MB that every machine has."""
    root = Path(sysconfig.get_path("stdlib"))
    left_out = {"site-packages", "dist-packages", "test", "tests", "idle_test"}
    files = sorted(root.glob("asyncio/*.py") if tiny else root.rglob("*.py"))
    kept = (file for file in files if left_out.isdisjoint(file.relative_to(root).parts))
    records = (json.dumps({"text": file.read_text("utf-8", "replace")}) for file in kept)
    path = folder / "python.jsonl"
    path.write_text("\n".join(records))
    return path


def _kill_midway(command: list[str], metrics: Path) -> list[dict[str, Any]]:
    """Sends SIGKILL some steps after the second checkpoint, and gives the rows logged by then."""
    with subprocess.Popen(command, stdout=sys.stderr, env=os.environ | {SHARE: "0.55"}) as process:
        try:
            while process.poll() is None:
                if metrics.exists() and metrics.read_bytes().count(b"\n") >= 110:
                    break
                time.sleep(0.005)
        finally:
            process.kill()
    if process.returncode != -signal.SIGKILL:
        raise CannotRun(f"lm train ended by itself, with status {process.returncode}.")
    return read_rows(metrics)


def speed(arguments: Arguments) -> Result:
    ours, free = (Side(_our_steps, arguments, exact, warm_up=False) for exact in (True, False))
    theirs = Side(_their_steps, arguments, warm_up=False)
    sides = {"lm": ours, "lm_not_deterministic": free, "torch": theirs}
    with ours, free, theirs:
        with ThreadPoolExecutor() as pool:
            list(pool.map(Side.take_turn, (ours, theirs)))
        free.take_turn()  # It picks its kernels by timing them, and so compiles on an idle card.
        losses = {name: side.result["losses"] for name, side in sides.items()}
        take_turns(list(sides.values()), arguments.rounds)

    config, result = lm.load_config("gpt2_124m", _timed(arguments)), {}
    model, context = config.model, config.data.context
    # As in PaLM and nanoGPT: 6 for each weight, and attention with no discount for causality.
    flops = 6 * (ours.result["parameters"] - context * model.width)
    flops += 12 * model.layers * model.width * context
    peak = peak_flops(ours.result["device"])
    for name, side in sides.items():
        seconds = statistics.median(side.seconds[1:])
        rate = STEPS_IN_A_TURN * config.train.batch_size * context / seconds
        result[name] = side.result | {
            "losses": losses[name],
            "tokens_per_second": round(rate),
            "share_of_peak": peak and round(rate * flops / peak, 4),
            "compile_seconds": round(max(side.seconds[0] - seconds, 0), 1),
        }
    our_turns, free_turns, their_turns = (np.array(side.seconds[1:]) for side in sides.values())
    against_torch = ratio(our_turns, their_turns)
    met = {
        f"{name}_losses": np.allclose(losses[name], losses["torch"], rtol=2e-3)
        and np.allclose(np.diff(losses[name]), np.diff(losses["torch"]), rtol=0.1)
        for name in ("lm", "lm_not_deterministic")
    }
    if not arguments.tiny:
        met["ratio"] = against_torch["median_ratio"] >= LEAST_RATIO
        met |= {"share_of_peak": result["lm"]["share_of_peak"] >= LEAST_SHARE} if peak else {}
    cost = round(float(np.median(our_turns / free_turns)) - 1, 3)  # As a share of a step's time.
    return result | against_torch | {"cost_of_determinism": cost, "met": met}


def _our_steps(arguments: Arguments, deterministic: bool) -> Work:
    """Also leaves the first weights for the peer."""
    _start_jax(share=0.3)
    import jax

    stepper = _stepper(arguments, {"train.deterministic": deterministic})
    steps, weights = trainer_steps(stepper, _batch(arguments))
    np.savez(arguments.scratch / "weights.npz", **weights)  # type: ignore[arg-type]
    device, parameters = jax.devices()[0], sum(x.size for x in weights.values())
    return lambda: {
        "losses": [steps(1) for _ in range(STEPS_IN_A_TURN)],
        "version": jax.__version__,
        "device": device.device_kind,
        "parameters": parameters,
        "peak_bytes": (device.memory_stats() or {}).get("peak_bytes_in_use"),
    }


def _their_steps(arguments: Arguments) -> Work:
    os.environ["JAX_PLATFORMS"] = "cpu"  # Reading the config must not take the card.
    import torch
    from torch_models import gpt2_steps

    if not arguments.tiny and not torch.cuda.is_available():
        raise CannotRun("PyTorch finds no GPU. Install its build for CUDA, or add --tiny.")
    config = lm.load_config("gpt2_124m", _timed(arguments))
    weights = dict(np.load(arguments.scratch / "weights.npz"))
    steps = gpt2_steps(config, _batch(arguments), weights, "cpu" if arguments.tiny else "cuda")
    return lambda: {
        "losses": [steps(1) for _ in range(STEPS_IN_A_TURN)],
        "version": str(torch.__version__),
        "peak_bytes": None if arguments.tiny else torch.cuda.max_memory_allocated(),
    }


def _timed(arguments: Arguments) -> dict[str, Any]:
    return TIMING | (TINY if arguments.tiny else {}) | {"model.mixer.kernel": arguments.kernel}


def _batch(arguments: Arguments) -> Any:
    config = lm.load_config("gpt2_124m", _timed(arguments))
    return random_batch(config.train.batch_size, config.data.context, config.tokenizer.vocab_size)


def _stepper(arguments: Arguments, settings: dict[str, Any]) -> Any:
    from lm.experiment.assembly import abstract_stepper

    config = lm.load_config("gpt2_124m", _timed(arguments) | settings)
    with config.unlocked():
        config.task.packed = False  # As for a corpus of one document. The peer masks none either.
    return abstract_stepper(config, config.tokenizer.vocab_size, config.train.steps)


def _scratch_bytes(stepper: Any) -> int:
    return int(stepper.program(stepper.batch).run.memory_analysis().temp_size_in_bytes)


def _start_jax(share: float) -> None:
    os.environ[SHARE] = str(share)
    logging.basicConfig(format="%(message)s")
    logging.getLogger("lm").setLevel(logging.INFO)  # It names the attention kernel.


def tuning(arguments: Arguments) -> Result:
    from gpu_tuning import TARGETS, stage

    given = arguments.scratch, arguments.rounds, arguments.tiny
    found = {name: attempt(stage, name, *given) for name in TARGETS}
    return found | {"met": {name: passed(result) for name, result in found.items()}}


def experts(arguments: Arguments) -> Result:
    from experts import ON_GPU, TINY, layer_row, step_row

    options, case = _options(arguments), TINY if arguments.tiny else ON_GPU
    return _judged({"step": step_row(case, options), "layer": layer_row(case, options)}, arguments)


def mixers(arguments: Arguments) -> Result:
    from linear_time import length_rows, mamba_rows

    rows = (row for part in (mamba_rows, length_rows) for row in part(_options(arguments), True))
    return _judged({row.work: row for row in rows}, arguments)


def _options(arguments: Arguments) -> Options:
    """For the rows of `run.py`, whose sides share the card."""
    os.environ[SHARE] = "0.25"
    return Options(arguments.scratch, arguments.tiny, arguments.rounds)


def _judged(rows: dict[str, Row], arguments: Arguments) -> Result:
    met = {name: arguments.tiny or row.ratio >= row.target for name, row in rows.items()}
    return {name: dataclasses.asdict(row) for name, row in rows.items()} | {"met": met}


def attempt(part: Callable[..., Result], *given: Any) -> Result:
    """A part that fails in any way is reported, and the others still run."""
    try:
        return part(*given)
    except Exception as error:
        traceback.print_exc()
        return {"error": f"{type(error).__name__}: {error}"[-2000:], "met": {"runs": False}}


def passed(result: Result) -> bool:
    return all(result["met"].values())


def main() -> int:
    style = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=style)
    parser.add_argument("parts", nargs="*", help="Default: kernels, train and speed.")
    parser.add_argument("--data", help="10 MB of text or more. Default: Python's own library.")
    parser.add_argument("--kernel", default="auto", help="Our model.mixer.kernel, such as flash.")
    parser.add_argument("--rounds", type=int, default=5, help="Turns that each side is timed for.")
    parser.add_argument("--profile", help="A folder for a trace of a step of the resumed run.")
    parser.add_argument("--tiny", action="store_true", help="On a CPU, with no target for speed.")
    arguments = parser.parse_args()
    names = arguments.parts or ["kernels", "train", "speed"]
    timed = {"speed": speed, "mixers": mixers, "experts": experts, "tuning": tuning}
    if set(names) - {"kernels", "train", *timed} or arguments.rounds < 1:
        parser.error(f"The parts are kernels, train, {', '.join(timed)}. --rounds is at least 1.")
    start = time.perf_counter()
    # Or else we would train on all of a machine's cards, and PyTorch on one.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    if arguments.tiny:
        os.environ["JAX_PLATFORMS"] = "cpu"
    elif run(sys.executable, "-c", "import jax; print(jax.default_backend())").stdout != "gpu\n":
        parser.error("jax finds no GPU. Install the extra cuda, or add --tiny.")

    with tempfile.TemporaryDirectory() as scratch:
        arguments.scratch, os.environ["LM_CACHE_DIR"] = Path(scratch), scratch
        with ThreadPoolExecutor() as pool:  # The kernels are checked while a tokenizer is fitted.
            untimed = (part for part in (kernels, train) if part.__name__ in names)
            jobs = {part.__name__: pool.submit(attempt, part, arguments) for part in untimed}
        results = {name: job.result() for name, job in jobs.items()}
        for name, part in timed.items():
            results |= {name: attempt(part, arguments)} if name in names else {}
    seconds = round(time.perf_counter() - start)
    met = {name: passed(result) for name, result in results.items()}
    if not arguments.tiny and set(names) <= {"kernels", "train", "speed"}:
        met["ten_minutes"] = seconds <= MOST_SECONDS
    print(json.dumps(results | {"seconds": seconds, "met": met}, indent=1))
    return 0 if all(met.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
