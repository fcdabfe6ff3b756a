"""Runs the tasks of EleutherAI's lm-eval on any of our models. It needs the `harness` extra.

usage: python -m lm.harness --model=lm-jax --model_args=model=M --tasks=TASKS [LM-EVAL'S FLAGS]
"""

import collections
import dataclasses
import hashlib
import logging
import os
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from lm.errors import EXIT_USER_ERROR, UserError, import_extra, require
from lm.inference import Decoding, TextModel, complete
from lm.inference.continuations import fit_context, score_endings
from lm.saved.loading import load
from lm.saved.placement import MeshLike, with_devices
from lm.storage import PathLike
from lm.text.chat import for_chat
from lm.text.tokenizer import BREAK, Continuation, common_prefix

if not TYPE_CHECKING:
    import_extra("lm_eval.models", "harness")  # It lists its own models only in an empty registry.

from lm_eval.api.instance import Instance
from lm_eval.api.model import LM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows

__all__ = ["HarnessModel"]

_REQUESTS_PER_SAVE = 1024  # With lm-eval's --use_cache, a run that is stopped loses no more.
_SETTINGS = {"max_gen_toks": "max_tokens", "until": "stop", "num_beams": "beams"} | {
    name: name for name in ("temperature", "top_k", "top_p", "repetition_penalty", "length_penalty")
}


@register_model("lm-jax")
class HarnessModel(LM):
    """Follows lm-eval's Hugging Face back end: no end token is scored, and long contexts are cut.

    lm-eval passes `batch_size`, `max_batch_size` and `device` to every model. Here batches are
    sized in tokens, and jax picks the device. `dtype` and `mesh` are those of `lm.load`.
    """

    def __init__(
        self,
        model: TextModel | PathLike,
        trust_code: bool = False,
        long_prompt: str = "cut",
        seed: int = 0,
        batch_size: object = None,
        max_batch_size: object = None,
        device: object = None,
        dtype: str = "auto",
        mesh: MeshLike = None,
    ):
        super().__init__()
        # Or else lm-eval's bootstrap forks this process, which jax's threads may not survive.
        os.environ.setdefault("DISABLE_MULTIPROC", "1")
        long_prompt = "cut" if long_prompt == "auto" else long_prompt
        self._decoding = Decoding(seed=seed, long_prompt=long_prompt)
        if not isinstance(model, TextModel):
            model = load(model, trust_code, ["language_model"], dtype, with_devices(mesh))
        self._model: TextModel = model
        self._chats = False  # Whether the contexts are what `apply_chat_template` wrote.

    @property
    def tokenizer_name(self) -> str:
        """What lm-eval caches a chat's requests under."""
        tokenizer = self._model.tokenizer
        return hashlib.sha256((tokenizer.digest + tokenizer.chat_template).encode()).hexdigest()

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        require(
            chat_template in (False, True, None, "default"),
            f"lm keeps only a model's default chat template, and not {chat_template!r}.",
        )
        return self._model.tokenizer.chat_template if chat_template else None

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        """Without `add_generation_prompt`, the last message is left open, to be continued."""
        tokenizer = self._model.tokenizer
        text = tokenizer.markup(chat_history, add_generation_prompt)
        if not self._chats:
            self._model = dataclasses.replace(self._model, tokenizer=for_chat(tokenizer))
            self._chats = True
        if add_generation_prompt:
            return text
        *earlier, last = chat_history
        grown = tokenizer.markup([*earlier, {**last, "content": last["content"] + BREAK}], False)
        return grown[: grown.rindex(BREAK)]

    def loglikelihood(self, requests: list[Instance]) -> list[tuple[float, bool]]:
        model, results = self._model, {}
        endings = [self._ending(*request.args[:2]) for request in requests]
        places = [f"Document {request.doc_id} of {request.task_name}" for request in requests]
        endings = fit_context(model, endings, places, self._decoding.long_prompt)
        order = sorted(range(len(requests)), key=lambda index: -len(endings[index].ids))
        for first in range(0, len(order), _REQUESTS_PER_SAVE):
            indices = order[first : first + _REQUESTS_PER_SAVE]
            scored = score_endings(model.model, [endings[i] for i in indices], greedy=True)
            for index, result in zip(indices, scored, strict=True):
                results[index] = result.logprob, bool(result.greedy)
                self.cache_hook.add_partial("loglikelihood", requests[index].args, results[index])
        return [results[index] for index in range(len(requests))]

    def loglikelihood_rolling(self, requests: list[Instance]) -> list[float]:
        windows = [self._windows(request.args[0]) for request in requests]
        scored = iter(score_endings(self._model.model, [w for own in windows for w in own]))
        return [sum(next(scored).logprob for _ in own) for own in windows]

    def generate_until(self, requests: list[Instance]) -> list[str]:
        # A task repeats a request to draw several samples, so each repeat needs its own seed.
        repeats = collections.Counter[tuple[str, Decoding]]()
        prompts, settings, texts = [request.args[0] for request in requests], [], []
        for prompt, request in zip(prompts, requests, strict=True):
            own = self._settings(request.args[1])
            settings.append(dataclasses.replace(own, seed=own.seed + repeats[prompt, own]))
            repeats[prompt, own] += 1
        # As ids, since a benchmark's prompt is read as it stands, even if it ends in a space.
        tokenizer = self._model.tokenizer
        ids = list(map(tokenizer.encode_markup if self._chats else tokenizer.prompt, prompts))
        for request, [best] in zip(requests, complete(self._model, ids, settings), strict=True):
            self.cache_hook.add_partial("generate_until", request.args, best.text)
            texts.append(best.text)
        return texts

    def _ending(self, context: str, text: str) -> Continuation:
        tokenizer = self._model.tokenizer
        if not self._chats:
            return tokenizer.continuations(context, [text])[0]
        ids = tokenizer.encode_markup(context + tokenizer.escaped(text))
        return Continuation(ids, common_prefix(tokenizer.encode_markup(context.rstrip()), ids))

    def _windows(self, text: str) -> Sequence[Continuation]:
        tokenizer = self._model.tokenizer
        ids = tokenizer.encode(text).tolist()
        size = self._model.model.context or max(len(ids), 1)
        return [
            Continuation(np.array([*read, scored[-1]], np.int32), len(read) + 1 - len(scored))
            for read, scored in get_rolling_token_windows(ids, tokenizer.bos_id, size, 1)
        ]

    def _settings(self, asked: dict[str, Any]) -> Decoding:
        settings = dict(normalize_gen_kwargs(asked))
        settings.setdefault("temperature", float(bool(settings.pop("do_sample"))))
        settings["until"] = tuple(filter(None, settings["until"]))
        unknown = ", ".join(sorted(set(settings) - set(_SETTINGS)))
        require(not unknown, f"lm does not implement {unknown}. Take it out of generation_kwargs.")
        return dataclasses.replace(self._decoding, **{_SETTINGS[k]: v for k, v in settings.items()})


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    logging.getLogger("lm").addHandler(logging.StreamHandler())
    logging.getLogger("lm").setLevel(logging.INFO)
    try:
        cli_evaluate()
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(EXIT_USER_ERROR)
