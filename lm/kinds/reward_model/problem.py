"""Fitting a reward to preferences, with a head of one output on an encoder or a decoder."""

import dataclasses
from typing import Any, ClassVar

import numpy as np

from lm.config import build
from lm.data.batches.preferences import (
    RewardBatch,
    cut_scored,
    encode_scored,
    reward_batches,
    shapes_for,
)
from lm.data.preferences import Preferences
from lm.errors import require
from lm.kinds.reward_model.model import RewardModel
from lm.problem.bodies import head_for, start_body
from lm.problem.preferences import open_preferences, room_for, summary_of
from lm.problem.protocol import Measurement, Plan, Problem, Setup, Splits, Start, Summary
from lm.saved.stored import Contents, Stored

FACTS = {"labels": ["reward"]}  # To Hugging Face, it is a classifier with one label.
PAIRED_FACTS = {"labels": ["LABEL_0"]}  # As published cross-encoders name it.


@dataclasses.dataclass(frozen=True)
class RewardModelling(Problem):
    metrics: ClassVar = RewardModel.metrics

    too_long: str = "refuse"  # Or "cut" or "drop": for a pair that the context cannot hold.

    def inherit(self, setup: Setup, origin: Stored) -> dict[str, Any]:
        head = head_for(origin, origin.made_by(self))
        head.dropout = 0.0
        return {"head": head, "data.context": origin.context_within(setup.data.context)}

    def read(self, setup: Setup) -> Splits[Preferences]:
        return open_preferences(setup)

    def plan(self, setup: Setup, data: Splits[Preferences], start: Start) -> Plan:
        tokenizer, body, _ = start_body(setup, start, [r.whole for r in data.train.responses])
        causal = getattr(body, "causal", False)
        encoded = [
            [[encode_scored(tokenizer, side, causal) for side in row[:2]] for row in part.rows]
            for part in (data.train, data.valid)
        ]
        lengths = [np.array([max(map(len, pair)) for pair in part]) for part in encoded]
        room, kept = room_for(setup, start, data, lengths, body, self.too_long)
        size, context = setup.batch_size, room.setup.data.context
        batches, valid = (
            reward_batches(
                [cut_scored(ids, context) for index in indices for ids in part[index]],
                *(size, setup.seed, shapes_for(len(indices), size)),
            )
            for part, indices in zip(encoded, kept, strict=True)
        )
        task = _task(room.setup, tokenizer.vocab_size)
        params = start.origin and start.origin.params_for(self)
        return room.applied(Plan(task, batches, valid, len(batches), tokenizer, FACTS, params))

    def load(self, stored: Stored) -> RewardModel:
        assert stored.tokenizer is not None, "a network has a tokenizer"
        data = stored.config["data"]
        return RewardModel(
            _headed(stored.network(), stored.config["head"]),
            *(stored.device_params(), stored.tokenizer, data["context"], stored.parameters),
            name=stored.name,
            too_long="cut" if self.too_long == "cut" else "refuse",
            fields=(data["text_field"], data["label_field"]),
            paired=stored.facts.get("labels") == PAIRED_FACTS["labels"],
        )

    def summary(self, model: RewardModel, data: Splits[Preferences]) -> Summary:
        model = dataclasses.replace(model, too_long="cut")  # It may have dropped the long pairs.
        return summary_of(model, data.valid, "predict --input=FILE")

    def measure(self, model: RewardModel, data: Any, valid_bytes: int) -> Measurement:
        return Measurement(
            vars(model.evaluate(data.valid, too_long="cut")), answers=len(data.valid)
        )

    def task_without_data(self, setup: Setup, vocab_size: int) -> tuple[Any, RewardBatch]:
        import jax

        rows: Any = jax.ShapeDtypeStruct((setup.batch_size, 2, setup.data.context), "int32")
        return _task(setup, vocab_size), RewardBatch(rows, rows)


def contents(model: RewardModel) -> Contents:
    data = {"context": model.context, "text_field": model.fields[0], "label_field": model.fields[1]}
    facts = PAIRED_FACTS if model.paired else FACTS
    shared = Contents(RewardModelling(model.too_long), model.tokenizer, data, facts)
    return shared.with_head(model.network, model.params)


def _task(setup: Setup, vocab_size: int) -> Any:
    require(setup.data.context >= 2, f"data.context must be at least 2, not {setup.data.context}.")
    return build(setup.task, model=_headed(setup.whole_row_network(vocab_size), setup.head))


def _headed(body: Any, head: Any) -> Any:
    from lm.models import Headed

    require(head, "A network needs a head. Set config.head = spec(lm.models.SentenceHead).")
    return Headed(body, build(head, outputs=1))
