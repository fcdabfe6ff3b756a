"""Tuning a language model on preferences, with no reward model between."""

import dataclasses
import functools
import logging
import time
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from lm.config import build
from lm.data import ExampleBatches
from lm.data.batches.preferences import (
    PreferenceBatch,
    cut_preference,
    encode_preference,
    preference_batches,
    shapes_for,
)
from lm.data.preferences import Preferences
from lm.errors import require
from lm.inference import TextModel
from lm.kinds.language_model.problem import LanguageModelling
from lm.problem.corpora import new_tokenizer
from lm.problem.laws import require_lawful
from lm.problem.preferences import open_preferences, room_for, summary_of
from lm.problem.protocol import Measurement, Plan, Setup, Splits, Start, Summary
from lm.saved.stored import Stored, Tree
from lm.text.chat import for_chat

_SECONDS_PER_LINE = 10

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class PreferenceTuning(LanguageModelling):
    metrics: ClassVar = {"accuracy": "higher", "accuracy_norm": "higher"}

    needs_init: bool = True

    def inherit(self, setup: Setup, origin: Stored) -> dict[str, Any]:
        return super().inherit(setup, origin) | {"data.carry": False}

    def read(self, setup: Setup) -> Splits[Preferences]:  # type: ignore[override]
        require(
            setup.init or not self.needs_init,
            "This config adapts a model that is already trained. Add --config.init=MODEL.",
        )
        return dataclasses.replace(open_preferences(setup), settings={"data.split": "lines"})

    def plan(self, setup: Setup, data: Splits[Preferences], start: Start) -> Plan:  # type: ignore[override]
        from lm.tasks.distil import TEACHER

        parts = data.train, data.valid
        tokenizer = start.tokenizer or new_tokenizer(setup, [r.whole for r in parts[0].responses])
        if tokenizer.chat_template or any(part.has_messages for part in parts):
            tokenizer = for_chat(tokenizer)
        encoded = [[encode_preference(tokenizer, row) for row in part.rows] for part in parts]
        lengths = [np.array([max(len(s.ids) for s in p) - 1 for p in part]) for part in encoded]
        network = setup.network(tokenizer.vocab_size)
        room, kept = room_for(setup, start, data, lengths, network, self.too_long)
        setup = room.setup
        train, valid = (
            [cut_preference(part[index], setup.data.context) for index in indices]
            for part, indices in zip(encoded, kept, strict=True)
        )
        task = _task(setup, tokenizer.vocab_size, len(train) + len(valid))
        require_lawful(setup.model, task.model, packed=True)
        size, layout = setup.batch_size, (setup.seed, task.shares_prompts)
        batches = [
            preference_batches(pairs, size, *layout, shapes_for(len(pairs), size), first)
            for pairs, first in ((train, 0), (valid, len(train)))
        ]
        plan = Plan(task, batches[0], batches[1], len(batches[0]), tokenizer, start.facts)
        if task.stored:
            plan = plan._replace(
                trainable=lambda name: not name.startswith(f"{TEACHER}/"),
                prepare=functools.partial(with_reference, task, batches, setup.microbatches),
            )
        return room.applied(plan._replace(params=start.origin and start.origin.params))

    def load(self, stored: Stored) -> TextModel:
        """Its fields name a prompt and two responses, and so no other data's."""
        model = super().load(stored)
        return dataclasses.replace(model, text_field="", pair_fields=model.pair_fields and ("", ""))

    def summary(self, model: TextModel, data: Any) -> Summary:
        chat = " --chat" if model.tokenizer.chat_template else ""
        return summary_of(model, data.valid, f"generate{chat} --prompt=TEXT")

    def measure(self, model: TextModel, data: Any, valid_bytes: int) -> Measurement:
        scores = vars(model.evaluate(data.valid.head(valid_bytes)))
        return Measurement(scores, answers=scores["examples"])

    def task_without_data(self, setup: Setup, vocab_size: int) -> tuple[Any, Any]:
        """With the longest row that can be: two texts that each fill the context."""
        import jax

        setup.whole_row_network(vocab_size)
        rows: Any = jax.ShapeDtypeStruct((setup.batch_size, 2 * setup.data.context), "int32")
        pairs: Any = jax.ShapeDtypeStruct((setup.batch_size,), "int32")
        return _task(setup, vocab_size, 1), PreferenceBatch(rows, rows, rows, rows, pairs)

    def can_check_early(self, setup: Setup) -> bool:
        return False


def with_reference(
    task: Any, parts: Sequence[ExampleBatches], microbatches: int, params: Tree
) -> Tree:
    """The first `params`, with their own log-probabilities of every pair stored among them."""
    import jax

    from lm import xla
    from lm.tasks.distil import TEACHER
    from lm.training.loop import feed

    stored = params[TEACHER]["logprobs"]
    mesh, table = stored.sharding.mesh, np.zeros((task.stored, 2), np.float32)
    run = jax.jit(
        lambda params, batch: (batch.pairs, task.logprobs(params, batch)),
        out_shardings=jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec()),
        compiler_options=xla.compiler_options(repeatable=True),
    )
    done, last_line = 0, -np.inf
    for part in parts:
        small = dataclasses.replace(part, batch_size=part.batch_size // microbatches)
        for batch in feed(small, range(len(small)), 0, mesh):
            if time.monotonic() - last_line > _SECONDS_PER_LINE:
                _log.info("Scoring with the reference, once: %d of %d pairs.", done, len(table))
                last_line = time.monotonic()
            pairs, logprobs = jax.device_get(run(params, batch))
            table[pairs[pairs >= 0]] = logprobs[pairs >= 0]
            done += int(np.sum(pairs >= 0))
    filled = jax.make_array_from_callback(stored.shape, stored.sharding, table.ravel().__getitem__)
    return params | {TEACHER: {"logprobs": filled}}


def _task(setup: Setup, vocab_size: int, pairs: int) -> Any:
    from lm.layers.weights import takes_weights

    task = functools.partial(build, setup.task, model=setup.network(vocab_size))
    can_switch_off = setup.lora_scale and takes_weights(task(stored=0))
    return task(stored=0 if can_switch_off else pairs)
