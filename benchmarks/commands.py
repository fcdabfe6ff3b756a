"""What the commands add to the work itself: `lm --help`, a short text, and a second start."""

import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from decode import tiny_peer
from sides import LM, CannotRun, Options, Row, Side, Work, compare, run, take_turns

RECIPE = "shakespeare"
MODEL, PROMPT, TOKENS = "hf:HuggingFaceTB/SmolLM2-135M", "The history of the city begins with", 20
PEER = """
import sys, torch, transformers
source, prompt, tokens = sys.argv[1:]
model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
tokenizer = transformers.AutoTokenizer.from_pretrained(source)
given = tokenizer(prompt, return_tensors="pt")
[ids] = model.generate(**given, max_new_tokens=int(tokens), do_sample=False)
print(tokenizer.decode(ids, skip_special_tokens=True))
"""


def program(*command: str) -> Work:
    return lambda: run(*command)


def help_rows(options: Options) -> Iterator[Row]:
    with (
        Side(program, *LM, "--help") as ours,
        Side(program, sys.executable, "-c", "import jax") as theirs,
    ):
        take_turns([ours, theirs], options.rounds(5))
    yield compare("lm --help", "import jax", 1 / 0.3, ours, theirs)


def generate_rows(options: Options) -> Iterator[Row]:
    """From start to exit. The call beforehand fills the compilation cache."""
    source = str(options.scratch / "tiny") if options.tiny else MODEL
    if options.tiny:
        with Side(tiny_peer, source, [], 0, warm_up=False):
            pass
    flags = f"--model={source}", f"--prompt={PROMPT}", f"--max_tokens={TOKENS}", "--temperature=0"
    script = sys.executable, "-c", PEER, source.removeprefix("hf:"), PROMPT, str(TOKENS)
    with (
        Side(program, *LM, "generate", *flags, warm_up=not options.tiny) as ours,
        Side(program, *script, warm_up=not options.tiny) as theirs,
    ):
        take_turns([ours, theirs], options.rounds(3))
    if not options.tiny and ours.result.stdout != theirs.result.stdout:
        raise CannotRun(f"The texts differ:\n{ours.result.stdout}{theirs.result.stdout}")
    yield compare(f"lm generate, {TOKENS} tokens", "transformers", 1.5, ours, theirs)


def start(folder: Path) -> Work:
    """Each turn is a new run with the same cache, and gives how many programs it compiled."""
    cache = folder / "compiled"
    flags = f"--config={RECIPE}", "--config.train.steps=10", "--json"
    every = {"JAX_COMPILATION_CACHE_DIR": cache, "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": 0}

    def work() -> int:
        before = set(cache.glob("*"))
        run(*LM, "train", *flags, f"--workdir={tempfile.mkdtemp(dir=folder)}", **every)
        return len(set(cache.glob("*")) - before)

    return work


def start_rows(options: Options) -> Iterator[Row]:
    with (
        Side(start, options.scratch, warm_up=False) as first,
        Side(start, options.scratch, warm_up=False) as second,
    ):
        take_turns([first, second], 1)
    if second.result or not first.result:
        raise CannotRun(f"Two starts compiled {first.result} and then {second.result} programs.")
    notes = {"programs_compiled": second.result, "at_the_first_start": first.result}
    yield compare(f"a second start of {RECIPE}", "the first", 1.0, second, first, **notes)
