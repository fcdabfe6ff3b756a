"""Times `lm` beside its peers. A ratio is the peer's time over ours, so higher is better.

Exits 1 if a benchmark could not run or its sides disagreed. A missed target is only reported.
"""

import argparse
import dataclasses
import os
import pkgutil
import sys
import tempfile
import traceback
from pathlib import Path
from typing import Any

from sides import CannotRun, Options, Row

from lm.errors import UserError
from lm.ui.output import print_json, print_table

# Each takes `Options` and yields rows.
BENCHMARKS = {
    "transformer": "train_step:transformer_rows",
    "lstm": "train_step:lstm_rows",
    "bfloat16": "train_step:bfloat16_rows",
    "experts": "experts:rows",
    "mamba": "linear_time:mamba_rows",
    "length": "linear_time:length_rows",
    "shakespeare": "time_to_loss:rows",
    "gpt2": "decode:rows",
    "quantized": "quantized:rows",
    "generate": "commands:generate_rows",
    "serve": "serving:rows",
    "t5": "translate:rows",
    "chat": "chat_tuning:rows",
    "dpo": "preferences:rows",
    "grpo": "grpo:rows",
    "tokenize": "tokenizing:rows",
    "ngram": "kneser_ney:rows",
    "linear": "fasttext_linear:rows",
    "help": "commands:help_rows",
    "loop": "whole_loop:rows",
    "restart": "commands:start_rows",
}
CACHES = ("LM_CACHE_DIR", "JAX_COMPILATION_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")


def measure(name: str, arguments: argparse.Namespace) -> tuple[list[Row], str | None]:
    """A benchmark's rows, and why it gave no more, if it failed."""
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        if not arguments.keep_caches:
            os.environ.update({cache: f"{folder}/{cache}" for cache in CACHES})
        (scratch := Path(folder, "scratch")).mkdir()
        options = Options(scratch, arguments.tiny, arguments.rounds)
        try:
            for row in pkgutil.resolve_name(BENCHMARKS[name])(options):
                print(f"{row.work}, beside {row.peer}: {row.ratio:.2f}", file=sys.stderr)
                rows.append(row)
        except ModuleNotFoundError as error:
            return rows, f"{error}. `make bench` installs the peers."
        except (CannotRun, UserError) as error:
            return rows, str(error)
        except Exception as error:
            traceback.print_exc()
            return rows, f"{type(error).__name__}: {error}"
    return rows, None


def cells(row: Row) -> dict[str, Any]:
    def both(figure: str, form: str) -> str:
        values = getattr(row.ours, figure), getattr(row.theirs, figure)
        return " / ".join("-" if value is None else format(value, form) for value in values)

    return {
        "work": row.work,
        "peer": row.peer,
        "target": f"{row.target:.3g}",
        "ratio": f"{row.ratio:.2f}",
        "range": "{:.2f} to {:.2f}".format(*row.ratio_range),
        "met": "yes" if row.ratio >= row.target else "NO",
        "seconds": both("seconds", ".3g"),
        "compile s": both("compile_seconds", ".1f"),
        "peak MB": both("peak_megabytes", ",.0f"),
    }


def show(rows: list[Row], failures: dict[str, str]) -> None:
    if rows:
        print_table([list(cells(row).values()) for row in rows], list(cells(rows[0])))
        print("\nEach pair is ours / the peer's.")
    for row in rows:
        if row.notes:
            notes = (f"{name.replace('_', ' ')} {value}" for name, value in row.notes.items())
            print(f"{row.work}: {'; '.join(notes)}")
    for name, cause in failures.items():
        print(f"Could not run {name}: {cause}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"Default: all of {', '.join(BENCHMARKS)}.")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--rounds", type=int, help="Turns for each side. Default: by the work.")
    parser.add_argument("--tiny", action="store_true", help="Only show that the benchmarks run.")
    parser.add_argument(
        "--keep_caches", action="store_true", help="Quicker, but compile times then mean little."
    )
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in BENCHMARKS]:
        parser.error(f"There is no benchmark {unknown[0]!r}. Choose from {', '.join(BENCHMARKS)}.")
    if arguments.rounds is not None and arguments.rounds < 1:
        parser.error("--rounds must be at least 1.")

    results = {name: measure(name, arguments) for name in arguments.names or BENCHMARKS}
    named = [(name, row) for name, (rows, _) in results.items() for row in rows]
    failures = {name: cause for name, (_, cause) in results.items() if cause}
    if arguments.json:
        rows = [
            {"benchmark": name, "met": row.ratio >= row.target} | dataclasses.asdict(row)
            for name, row in named
        ]
        print_json({"tiny": arguments.tiny, "rows": rows, "failures": failures})
    else:
        show([row for _, row in named], failures)
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
