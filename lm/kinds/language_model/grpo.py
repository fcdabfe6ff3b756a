"""Reinforcement learning: sample a group for each prompt, score it, and learn from the better."""

import dataclasses
import functools
import logging
from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec

from lm import xla
from lm.config import build
from lm.config.trust import StoredName
from lm.data.batches.buckets import bucket_length
from lm.data.batches.examples import ExampleBatches
from lm.data.chats import conversation_in
from lm.data.formats.fields import Record
from lm.data.prompts import Prompt, Prompts, read_prompts
from lm.errors import require, require_choice
from lm.inference import TextModel
from lm.inference.decoding.generation import before_a_word
from lm.kinds.language_model.problem import LanguageModelling
from lm.kinds.language_model.rewards import Reward, Sample, Scored, functions_of
from lm.layers.weights import takes_weights, unpacked
from lm.metrics.mean import Mean
from lm.models import NeuralLM
from lm.models.groups import group_logprobs, sample_groups
from lm.problem.corpora import TARGETS, located, require_data
from lm.problem.protocol import Measurement, Plan, Setup, Splits, Start, Summary
from lm.problem.splits import split
from lm.saved.record import read_record
from lm.saved.stored import Stored, Tree
from lm.tasks.distil import TEACHER, without_teacher
from lm.tasks.grpo import GRPO, Groups, PolicyGradient, has_signal
from lm.tasks.lora import attached, switched_off
from lm.text import Tokenizer
from lm.text.chat import encode_chat, for_chat
from lm.training import processes

USUAL_TOKENS = 256
KEPT_PROMPTS, KEPT_COMPLETIONS = 4, 4  # Of each validation.

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Reinforcement(LanguageModelling):
    """A batch is `train.batch_size` prompts, and so `task.group` times as many completions."""

    metrics: ClassVar = {"reward": "higher"}

    chat: bool = True  # A text is the user's turn, if the model has a chat template.

    def inherit(self, setup: Setup, origin: Stored) -> dict[str, Any]:
        own = {
            f"data.{key}": origin.config["data"].get(key, "auto") for key in ("split", "markers")
        }
        own["problem.join"] = origin.config["problem"].get("join", True)
        return super().inherit(setup, origin) | own

    def read(self, setup: Setup) -> Splits[Prompts]:  # type: ignore[override]
        data, reward = setup.data, build(setup.task).reward
        require(
            setup.init, "GRPO improves a model that is already trained. Add --config.init=MODEL."
        )
        require_data(data, "prompts")
        unused = *TARGETS, "data.buckets", "tokenizer.sampling"
        setup.refuse("GRPO", *unused, "distil.teacher")
        require_choice("problem.too_long", self.too_long, ("refuse", "cut", "drop"))
        if not isinstance(reward, StoredName):  # A report reads the data, and runs no reward.
            functions_of(reward)
        train = read_prompts(located(data.train), data.text_field)
        valid = read_prompts(located(data.valid), data.text_field) if data.valid else None
        return split(setup, train, valid)

    def plan(self, setup: Setup, data: Splits[Prompts], start: Start) -> Plan:  # type: ignore[override]
        assert start.tokenizer is not None, "it starts from a language model"
        rows, tokenizer = [*data.train.rows, *data.valid.rows], start.tokenizer
        if not all(isinstance(row.content, str) for row in rows) or tokenizer.chat_template:
            tokenizer = for_chat(tokenizer)
        network = setup.whole_row_network(tokenizer.vocab_size)
        fields = ("", "") if start.facts.get("responses") else None
        reader = TextModel(NeuralLM(network, None), tokenizer, 0, pair_fields=fields)
        reader = dataclasses.replace(reader, joins_pairs=self.join)
        asked = [self._asked(reader, row) for row in rows]
        task = _task(setup, network, max(len(each.ids) for each in asked))
        batches, valid = (
            self._batches(setup, asked, indices, task.method.max_tokens)
            for indices in np.split(np.arange(len(rows)), [len(data.train)])
        )
        reward = Reward(
            task.method.reward,
            (data.train, data.valid),
            task.method.trust_code,
            setup.data.label_field,
        )
        rollout = Rollout(task, tokenizer, asked, reward, setup.lora_scale, setup.microbatches)
        params = start.origin and start.origin.params
        if params and task.holds_reference:
            params = {**params, TEACHER: params}
        trainable = (
            (lambda name: not name.startswith(f"{TEACHER}/")) if task.holds_reference else None
        )
        shape = task, batches, valid, len(batches), tokenizer, start.facts, params, trainable
        return Plan(*shape, rollout=rollout)

    def task_without_data(self, setup: Setup, vocab_size: int) -> tuple[Any, Any]:
        """For prompts and completions that fill the context."""
        task = _task(setup, setup.whole_row_network(vocab_size), setup.data.context // 2)
        method, array = task.method, jax.ShapeDtypeStruct
        prompts = setup.batch_size, setup.data.context + 1 - method.max_tokens
        groups = setup.batch_size, method.group
        each = array((*groups, method.max_tokens), "float32")
        tokens = array(prompts, "int32"), array(each.shape, "int32")
        scores = [array(groups, "float32")] * 2
        return task, Groups(*tokens, each, each if method.beta else None, *scores)

    def rollout_without_data(self, setup: Setup, vocab_size: int) -> tuple[Any, Any]:
        """The sampler, `(params, prompts, key)`, and its prompts' shape, for a dry run's memory."""
        task, batch = self.task_without_data(setup, vocab_size)
        return functools.partial(_sampled, task, setup.lora_scale, (0,)), batch.prompts

    def example(self, setup: Setup) -> list[tuple[str, bool]]:
        return []

    def can_check_early(self, setup: Setup) -> bool:
        return False

    def summary(self, model: TextModel, data: Any) -> Summary:
        """From the run's log, so that nothing needs the reward once training is over."""
        record = read_record(model.name)
        if all(row.get("no_signal") == 1 for row in record.rows):
            _log.warning(
                "The rewards never differed within a group, so they taught the model nothing. "
                "Check task.reward against the completions in samples.jsonl."
            )
        best = record.best_row
        names = [n for n in ("reward", "kl", "entropy", "length") if f"valid_{n}" in best]
        figures = {"parameters": model.parameters} | {n: best[f"valid_{n}"] for n in names}
        chat = " --chat" if self.chat and model.tokenizer.chat_template else ""
        return Summary("sampled on validation prompts", figures, f"generate{chat} --prompt=TEXT")

    def measure(self, model: TextModel, data: Any, valid_bytes: int) -> Measurement:
        record = read_record(model.name)
        task = record.config["task"]
        conditions = f"{task['reward']} {task['temperature']} {task['max_tokens']}"
        return Measurement({"reward": record.best_row["valid_reward"]}, conditions)

    def _asked(self, reader: TextModel, prompt: Prompt) -> "Asked":
        tokenizer, turns = reader.tokenizer, prompt.content
        if isinstance(turns, str):
            if not (self.chat and tokenizer.chat_template):
                return Asked(prompt, *before_a_word(reader, turns))
            turns = [{"role": "user", "content": turns}]
        chat = conversation_in(prompt.file, Record(prompt.line, dict(prompt.fields)), turns, [])
        ids = encode_chat(tokenizer, chat.messages, True, **chat.variables).ids
        return Asked(prompt, ids, is_chat=True)

    def _batches(
        self, setup: Setup, asked: list["Asked"], indices: np.ndarray, max_tokens: int
    ) -> ExampleBatches:
        """Of indices into `asked`, in which it cuts any prompt that is to be cut."""
        context = setup.data.context
        room = context + 1 - max_tokens  # The last token is never read.
        if long := [index for index in indices if len(asked[index].ids) > room]:
            first = asked[long[0]].prompt
            finding = (
                f"{first.file}, line {first.line}: {len(long):,} of {len(indices):,} prompts leave "
                f"no room for {max_tokens:,} tokens in a context of {context:,}. This is the first."
            )
            require(
                self.too_long == "cut" or (self.too_long == "drop" and len(long) < len(indices)),
                f"{finding} Lower task.max_tokens, raise data.context, or set problem.too_long=cut "
                "or drop.",
            )
            _log.warning(
                "%s They are %s.", finding, "cut" if self.too_long == "cut" else "left out"
            )
            for index in long:  # The first token stays, as it may be the start token.
                ids = asked[index].ids
                kept = np.delete(ids, slice(1, 1 + len(ids) - room))
                asked[index] = dataclasses.replace(asked[index], ids=kept)
            indices = indices if self.too_long == "cut" else np.setdiff1d(indices, long)

        def collate(chosen: np.ndarray, _: int) -> np.ndarray:
            return np.where(chosen >= 0, indices[chosen], -1).astype(np.int32)

        return ExampleBatches(
            np.ones(len(indices), int), collate, setup.batch_size, seed=setup.seed
        )


def _task(setup: Setup, network: Any, longest_prompt: int) -> PolicyGradient:
    method: GRPO = build(setup.task)
    context = setup.data.context
    room = max(context + 1 - longest_prompt, context // 4, 1)
    method = dataclasses.replace(method, max_tokens=method.max_tokens or min(USUAL_TOKENS, room))
    require(
        method.max_tokens <= context,
        f"task.max_tokens is {method.max_tokens:,}, which leaves no room for a prompt in a "
        f"data.context of {context:,}. Lower the one, or raise the other.",
    )
    return PolicyGradient(
        network, method, holds_reference=bool(method.beta and not setup.lora_scale)
    )


@dataclasses.dataclass(frozen=True)
class Asked:
    """A prompt as the model reads it."""

    prompt: Prompt
    ids: np.ndarray
    spaced: bool = False  # It ends with a space that the ids leave to the completion.
    is_chat: bool = False

    def sample(self, tokenizer: Tokenizer, tokens: np.ndarray) -> Sample:
        ids = tokens[tokens >= 0].tolist()
        # A network may have more outputs than its tokenizer has tokens.
        new = [id for id in ids if id < tokenizer.vocab_size and id not in tokenizer.stop_ids]
        before = [] if self.is_chat else self.ids[-8:].tolist()  # A space may belong to neither.
        text = tokenizer.decode(before + new)[len(tokenizer.decode(before)) :]
        return Sample(self.prompt, text.removeprefix(" ") if self.spaced else text, ids)


class Rollout:
    """From the indices of some prompts, of which -1 is padding, to a batch of scored groups."""

    def __init__(
        self,
        task: PolicyGradient,
        tokenizer: Tokenizer,
        asked: Sequence[Asked],
        reward: Reward,
        lora_scale: float,
        microbatches: int,
    ):
        self._task, self._tokenizer, self._asked, self._reward = task, tokenizer, asked, reward
        self._microbatches = microbatches
        self._longest, self.updates = max(len(each.ids) for each in asked), task.method.updates
        # Every process gets the whole of what was sampled.
        options = xla.compiler_options(repeatable=True)
        compiled = functools.partial(
            jax.jit, out_shardings=PartitionSpec(), compiler_options=options
        )
        sampled = functools.partial(_sampled, task, lora_scale, tokenizer.stop_ids)
        self._sample, self._refer = compiled(sampled), compiled(self._reference)

    def at(self, step: int, steps: int) -> Any:
        return functools.partial(self, progress=(step, steps))

    def __call__(
        self, params: Tree, indices: np.ndarray, key: Array, progress: tuple[int, int] = (0, 0)
    ) -> tuple[Groups, dict[str, Any]]:
        method, real = self._task.method, indices >= 0
        asked = [self._asked[index] for index in indices[real]]
        width = bucket_length(max(len(each.ids) for each in asked), self._longest)
        prompts = np.full((len(indices), width), -1, np.int32)
        for row, each in zip(np.flatnonzero(real), asked, strict=True):
            prompts[row, : len(each.ids)] = each.ids

        tokens, old, entropy = jax.device_get(self._sample(params, prompts, key))
        lengths = (tokens >= 0).sum(2)
        used = bucket_length(int(lengths.max()), method.max_tokens)
        tokens, old = tokens[..., :used], old[..., :used]
        reference = np.asarray(self._refer(params, prompts, tokens)) if method.beta else None

        groups = zip(asked, tokens[real], strict=True)
        samples = [each.sample(self._tokenizer, row) for each, group in groups for row in group]
        with jax.set_mesh(None):  # A reward's own network is on this process's devices alone.
            scored = Scored(*processes.on_leader(lambda: self._reward(samples, *progress)))
        rewards = np.full(lengths.shape, np.nan)
        rewards[real] = np.reshape(scored.rewards, (-1, method.group))

        ended = np.isin(tokens[real], self._tokenizer.stop_ids).any(2)
        values = {"reward": rewards, "length": lengths[real], "truncated": ~ended}
        values |= {"no_signal": ~has_signal(rewards[real]), **scored.metrics}
        metrics = {name: Mean(np.nansum(x), np.isfinite(x).sum()) for name, x in values.items()}
        metrics["entropy"] = Mean(entropy.sum(), lengths.sum())
        if method.beta:
            metrics["kl"] = Mean(
                (np.expm1(reference - old) - (reference - old)).sum(), lengths.sum()
            )
        batch = method.scored(Groups(prompts, tokens, old, reference), rewards)
        return batch, metrics | {"samples": _kept(samples, scored, method.group)}

    def _reference(self, params: Tree, prompts: Array, completions: Array) -> Array:
        """The first model is a frozen copy, or else this one with its adapters switched off."""
        first = params.get(TEACHER) or switched_off(params)
        temperature, parts = self._task.method.temperature, self._microbatches

        def part(rows: tuple[Array, Array]) -> Array:
            return group_logprobs(self._task.model, first, *rows, temperature)

        # As in the trainer, each takes every `parts`-th row, so that no row changes device.
        split = [x.reshape(-1, parts, *x.shape[1:]).swapaxes(0, 1) for x in (prompts, completions)]
        return jax.lax.map(part, tuple(split)).swapaxes(0, 1).reshape(completions.shape)


def _sampled(
    task: PolicyGradient,
    lora_scale: float,
    ends: tuple[int, ...],
    params: Tree,
    prompts: Array,
    key: Array,
) -> Any:
    method, model = task.method, task.model
    params = attached(params, lora_scale) if lora_scale else params
    params = without_teacher(params if takes_weights(model) else unpacked(params))
    shape = method.group, method.max_tokens, ends
    return sample_groups(model, params, prompts, key, *shape, method.temperature)


def _kept(samples: Sequence[Sample], scored: Scored, group: int) -> list[dict[str, Any]]:
    return [
        {name: column[index] for name, column in scored.columns.items() if index < len(column)}
        | {"prompt": sample.prompt.text, "completion": sample.text, "reward": scored.rewards[index]}
        for index, sample in enumerate(samples[: KEPT_PROMPTS * group])
        if index % group < KEPT_COMPLETIONS
    ]
