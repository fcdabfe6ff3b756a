"""Wall clock to a validation loss of 1.88 on Tiny Shakespeare, beside nanoGPT's recipe for a CPU.

Each turn is a whole command with empty caches. The peer stops at its last step even if it has not
reached the goal, which can only lower the ratio.
"""

import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from sides import LM, CannotRun, Options, Row, Side, Work, compare, run, take_turns

GOAL = 1.88


def ours(scratch: Path) -> Work:
    def work() -> dict[str, float]:
        folder = tempfile.mkdtemp(dir=scratch)
        flags = "--config=shakespeare:fast", f"--workdir={folder}/run", "--json"
        caches = {"LM_CACHE_DIR": folder, "JAX_COMPILATION_CACHE_DIR": f"{folder}/compiled"}
        return dict(json.loads(run(*LM, "train", *flags, **caches).stdout))

    return work


def peer(text: str) -> Work:
    script = Path(__file__).with_name("nanogpt.py")
    return lambda: json.loads(run(sys.executable, script, text, f"--goal={GOAL}").stdout)


def rows(options: Options) -> Iterator[Row]:
    from lm.problem.corpora import located

    if options.tiny:  # It has no small size. A test trains our side.
        return
    text = located("data:tinyshakespeare/input.txt.gz")
    with Side(ours, options.scratch, warm_up=False) as a, Side(peer, text, warm_up=False) as b:
        take_turns([a, b], options.rounds(3))
        if a.result["valid_loss"] > GOAL:
            raise CannotRun(f"shakespeare:fast ended at {a.result['valid_loss']}, above {GOAL}.")
        reached = {
            f"{name}_loss": f"{side.result['valid_loss']:.3f} at step {side.result['step']}"
            for name, side in [("our", a), ("peer", b)]
        }
        yield compare(f"Shakespeare to a loss of {GOAL}", "nanoGPT's recipe", 6.0, a, b, **reached)
