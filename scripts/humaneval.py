"""HumanEval's pass@k by lm-eval's own task, on the file under $LM_DATA_DIR.

usage: python scripts/humaneval.py [--model=M --run_code] [--strip] [--samples=N] [--limit=N]

With no model, a stand-in replays the canonical solutions, which must all pass. With one sample the
decoding is greedy, and with more it is that of lm-eval's humaneval_64.

lm-eval fetches the program that runs the answers from the Hub. Here OpenAI's `human-eval` does,
so nothing is fetched. Neither is a sandbox: run a model's code in a container or a spare machine.
"""

import argparse
import functools
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import datasets
import lm_eval
import numpy as np
import yaml
from human_eval.evaluation import estimate_pass_at_k
from human_eval.execution import check_correctness
from lm_eval.tasks import TaskManager

from lm.data import read_records
from lm.data.download import data_path
from lm.harness import HarnessModel
from lm.inference import TextModel
from lm.text import ByteTokenizer

TIMEOUT = 10.0  # Seconds for the tests of one answer.
# The stand-in goes on as a real model would. It passes only if the task's stop strings end it.
RAMBLING = "\nprint(1 / 0)\n"


class Replay:
    """Continues each prompt with its text, byte by byte. A row's state is what is left to write."""

    tokenizer = ByteTokenizer()
    vocab_size, context = tokenizer.vocab_size, None

    def __init__(self, texts: dict[str, str]):
        self.texts = texts

    def start(self, prompt: Any, mask: Any, capacity: int) -> tuple[np.ndarray, np.ndarray]:
        prompts = (self.tokenizer.decode(ids[real]) for ids, real in zip(prompt, mask, strict=True))
        state = np.full((len(prompt), capacity), self.tokenizer.eos_id)
        for row, text in zip(state, prompts, strict=True):
            ids = self.tokenizer.encode(self.texts.get(text, ""))[:capacity]
            row[: len(ids)] = ids
        return self.step(np.roll(state, 1, 1), None)

    def step(self, state: np.ndarray, token: Any) -> tuple[np.ndarray, np.ndarray]:
        state = np.roll(state, -1, 1)
        return np.where(np.arange(self.vocab_size) == state[:, :1], 0.0, -np.inf), state


def read_problems() -> list[dict[str, Any]]:
    return [dict(row.fields) for row in read_records(data_path("humaneval/HumanEval.jsonl.gz"))]


def stripped(problem: dict[str, Any]) -> dict[str, Any]:
    """With the line end that closes the prompt moved to its solution.

    Some tokenizers join a line end to the indent after it. Alone, it then ends the function.
    """
    prompt = problem["prompt"].rstrip()
    solution = problem["prompt"].removeprefix(prompt) + problem["canonical_solution"]
    return problem | {"prompt": prompt, "canonical_solution": solution}


def replaying(problems: Sequence[dict[str, Any]]) -> TextModel:
    model: Any = Replay({p["prompt"]: p["canonical_solution"] + RAMBLING for p in problems})
    return TextModel(model, model.tokenizer, parameters=0, name="the canonical solutions")


def build_predictions(answers: list[list[str]], problems: list[Any]) -> list[list[str]]:
    return [[p["prompt"] + text for text in own] for own, p in zip(answers, problems, strict=True)]


def pass_at_k(
    references: list[str], predictions: list[list[str]], k: list[int]
) -> dict[str, float]:
    [reference], [programs] = references, predictions
    test, _, name = reference.removesuffix(")").rpartition("\ncheck(")
    problem = {"task_id": name, "prompt": "", "test": test, "entry_point": name}
    run = functools.cache(lambda program: check_correctness(problem, program, TIMEOUT)["passed"])
    passed = sum(map(run, programs))
    return {f"pass@{n}": float(estimate_pass_at_k(len(programs), [passed], n)[0]) for n in k}


def local_task(problems: Sequence[dict[str, Any]], samples: int) -> dict[str, Any]:
    class Loader(yaml.SafeLoader):
        pass

    functions = {"utils.pass_at_k": pass_at_k, "utils.build_predictions": build_predictions}
    Loader.add_constructor("!function", lambda _, node: functions[node.value])
    folder = Path(lm_eval.__file__).parent / "tasks" / "humaneval"
    task, sampled = (
        yaml.load((folder / name).read_text(), Loader)
        for name in ("humaneval.yaml", "humaneval_64.yaml")
    )
    if samples > 1:
        task |= {"repeats": samples, "generation_kwargs": sampled["generation_kwargs"]}
    task["metric_list"][0]["k"] = sorted({k for k in (1, 10, 100, samples) if k <= samples})
    data = {"test": datasets.Dataset.from_list(problems)}
    return task | {"custom_dataset": lambda **_: data}


def evaluate(
    model: Any, problems: Sequence[dict[str, Any]], samples: int = 1, cache: str | None = None
) -> dict[str, float]:
    """Runs the code that `model` writes."""
    output = lm_eval.simple_evaluate(
        HarnessModel(model),
        tasks=[local_task(problems, samples)],
        task_manager=TaskManager(include_defaults=False),
        use_cache=cache,
        confirm_run_unsafe_code=True,
        torch_random_seed=None,
    )
    [metrics] = output["results"].values()
    return {name.split(",")[0]: x for name, x in metrics.items() if name.startswith("pass@")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model")
    parser.add_argument("--run_code", action="store_true", help="Lets the model's code be run.")
    parser.add_argument("--strip", action="store_true", help="Drops each prompt's last line end.")
    parser.add_argument("--samples", type=int, default=1)
    parser.add_argument("--limit", type=int)
    parser.add_argument("--cache", help="Keeps the greedy answers, to be scored again.")
    flags = parser.parse_args()
    if flags.model and not flags.run_code:
        parser.error("This runs what the model writes, with no sandbox. To allow it: --run_code.")
    logging.basicConfig()
    logging.getLogger("lm").setLevel(logging.INFO)
    problems = read_problems()[: flags.limit]
    problems = list(map(stripped, problems)) if flags.strip else problems
    figures = evaluate(flags.model or replaying(problems), problems, flags.samples, flags.cache)
    print(f"{len(problems)} problems: {figures}")


if __name__ == "__main__":
    main()
