"""Sends `lm serve` mixed requests on loopback, with bad ones and dropped connections among them.

Each good reply must be the one that `lm.generate` gives, and the server's memory must not grow.
"""

import argparse
import collections
import http.client
import json
import random
import subprocess
import sys
import urllib.parse
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import lm
from lm.inference import Decoding, complete

PROMPTS = ["The", "Once upon a time", "It was", "In the beginning there", "Now, "]
BAD: list[dict[str, Any]] = [
    {"max_tokens": -1},
    {"suffix": "x"},
    {"prompt": "x" * 500_000},
    {"model": "other"},
]
CLIENTS, VARIETY = 12, 32
ALLOWED_GROWTH = 1.02  # From the end of the first quarter to the end.


def outcome(url: str, body: dict[str, Any], kind: str, expected: str) -> str:
    """`kind`, if the server did as it should."""
    connection = http.client.HTTPConnection(urllib.parse.urlsplit(url).netloc)
    content = json.dumps(body)[: -5 if kind == "broken" else None]
    try:
        connection.request("POST", "/v1/completions", content, {"Content-Type": "application/json"})
        if kind == "dropped":
            return kind
        response = connection.getresponse()
        if kind in ("bad", "broken"):
            return (
                kind if 400 <= response.status < 500 and json.load(response)["error"] else "wrong"
            )
        if kind == "left":
            return kind if response.readline().startswith(b"data: ") else "wrong"
        events = [line.removeprefix(b"data: ") for line in response if b"{" in line]
        text = "".join(json.loads(event)["choices"][0]["text"] for event in events)
        return kind if text == expected else "wrong"
    finally:
        connection.close()


def resident_megabytes(process: int) -> float:
    return int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(process)])) / 1e3


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--requests", type=int, default=2000)
    arguments, rng = parser.parse_args(), random.Random(0)
    prompts = rng.choices(PROMPTS, k=VARIETY)
    settings: list[dict[str, Any]] = [
        {"max_tokens": rng.randrange(1, 16), "temperature": rng.choice([0, 0.8]), "seed": seed}
        for seed in range(VARIETY)
    ]
    made = complete(lm.load(arguments.model), prompts, [Decoding(**own) for own in settings])
    expected = [best.text for [best] in made]

    def request() -> tuple[dict[str, Any], str, str]:
        kinds = ["whole", "streamed", "bad", "broken", "dropped", "left"]
        [kind], case = rng.choices(kinds, [4, 2, 1, 1, 1, 1]), rng.randrange(VARIETY)
        body = {"model": arguments.model, "prompt": prompts[case], **settings[case]}
        body["stream"] = kind in ("streamed", "left")
        body |= {"max_tokens": 1000} if kind in ("dropped", "left") else {}
        return body | (rng.choice(BAD) if kind == "bad" else {}), kind, expected[case]

    command = [sys.executable, "-m", "lm", "serve", f"--model={arguments.model}", "--port=0"]
    outcomes, memory = collections.Counter[str](), []
    with subprocess.Popen([*command, "--json"], stdout=subprocess.PIPE) as server:
        try:
            assert server.stdout is not None
            url = json.loads(server.stdout.readline())["url"]
            for _ in range(4):
                requests = [request() for _ in range(arguments.requests // 4)]
                with ThreadPoolExecutor(CLIENTS) as pool:
                    outcomes.update(pool.map(lambda each: outcome(url, *each), requests))
                memory.append(resident_megabytes(server.pid))
        finally:
            server.terminate()
    print(json.dumps({**outcomes, "wrong": outcomes["wrong"], "megabytes": memory}))
    return int(outcomes["wrong"] > 0 or memory[-1] > ALLOWED_GROWTH * memory[0])


if __name__ == "__main__":
    sys.exit(main())
