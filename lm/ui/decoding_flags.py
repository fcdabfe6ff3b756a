"""The flags that make a `Decoding`."""

import re
from collections.abc import Iterable
from typing import Any

from absl.flags import FlagValues

from lm.inference import Decoding
from lm.ui.flags import define

_HELP = {
    "max_tokens": "The most tokens to add.",
    "min_tokens": "No end token comes before so many others.",
    "temperature": "Lower is more predictable, and 0 is greedy.",
    "top_k": "Draw from only this many of the likeliest tokens. 0 is all.",
    "top_p": "Draw from the fewest likeliest tokens that have this much probability.",
    "seed": "The same seed gives the same text.",
    "repetition_penalty": "Multiplies the log-probability of each token already there. 1 is none.",
    "no_repeat_ngram_size": "No run of so many tokens comes twice. 0 allows any repeat.",
    "beams": "Search with this many beams, and draw nothing.",
    "length_penalty": "Beams are ranked by log-probability / length ** this.",
    "early_stopping": "End the search as soon as there is a finished text for each beam.",
    "n": "Texts for each prompt: the best beams, or independent samples.",
    "stop": r"End just before this string, in which \n, \t and \\ are escapes.",
    "long_prompt": "For a prompt longer than the context: cut, or refuse. auto refuses, but cuts "
    "a conversation's old turns and a benchmark's questions.",
}
_ESCAPES = {r"\n": "\n", r"\t": "\t", r"\\": "\\"}

FLAG_GROUP = "Decoding"


def define_decoding(flags: FlagValues, names: Iterable[str] = _HELP, **defaults: Any) -> None:
    for name in names:
        define(flags, name, defaults.get(name, getattr(Decoding, name)), _HELP[name])


def decoding_from(flags: FlagValues) -> Decoding:
    settings: dict[str, Any] = {name: flags[name].value for name in _HELP if name in flags}
    stops = [unescaped(stop) for stop in settings.pop("stop", ())]
    return Decoding(**settings, stop=stops)


def unescaped(text: str) -> str:
    """With the line breaks and tabs that a shell makes hard to type."""
    return re.sub(r"\\[nt\\]", lambda found: _ESCAPES[found[0]], text)
