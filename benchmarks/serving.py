"""The server's tokens a second for eight clients, beside the same server with one."""

import json
import resource
import statistics
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from decode import PROMPTS, tiny_peer
from sides import CannotRun, Cost, Options, Row

MODEL = "hf:HuggingFaceTB/SmolLM2-135M"


def rows(options: Options) -> Iterator[Row]:
    import lm

    model, tokens = (str(options.scratch / "tiny"), 8) if options.tiny else (MODEL, 64)
    if options.tiny:
        tiny_peer(model, PROMPTS, tokens)

    def ask(prompt: str) -> tuple[str, int]:
        body = {"model": model, "prompt": prompt, "max_tokens": tokens, "temperature": 0}
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(f"{url}/completions", json.dumps(body).encode(), headers)
        with urllib.request.urlopen(request) as response:
            reply = json.load(response)
        return reply["choices"][0]["text"], reply["usage"]["completion_tokens"]

    def turn(clients: int) -> tuple[float, str]:
        """Seconds for a token, and the first reply."""
        start = time.perf_counter()
        with ThreadPoolExecutor(clients) as pool:
            texts, counts = zip(*pool.map(ask, PROMPTS[:clients]), strict=True)
        return (time.perf_counter() - start) / sum(counts), texts[0]

    start = time.perf_counter()
    with lm.serve(model, port=0, dtype="float32") as url:
        starting = time.perf_counter() - start
        turns = [(turn(len(PROMPTS)), turn(1)) for _ in range(options.rounds(3))]
    if len({text for pair in turns for _, text in pair}) > 1:
        raise CannotRun("A reply depends on who else is asking.")
    crowded, alone = ([seconds for seconds, _ in side] for side in zip(*turns, strict=True))
    ratios = [one / many for one, many in zip(alone, crowded, strict=True)]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
    costs = [Cost(statistics.median(side), starting, peak) for side in (crowded, alone)]
    speeds = {"tokens_a_second": " / ".join(f"{1 / cost.seconds:.0f}" for cost in costs)}
    spread, work = (min(ratios), max(ratios)), "A token from the server, 8 clients"
    yield Row(
        work,
        "one client",
        3,
        statistics.median(ratios),
        spread,
        len(ratios),
        costs[0],
        costs[1],
        speeds,
    )
