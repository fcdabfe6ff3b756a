"""Chat tuning: next-token prediction on the assistant's turns, with the chats packed into rows."""

import contextlib
import dataclasses
import itertools

import numpy as np

from lm.config import build
from lm.data.batches.responses import cut_chat, encode_responses, packed_batches
from lm.data.chats import holds_chats, read_chats
from lm.data.formats.files import Source
from lm.data.parallel import Pairs, holds_responses, read_responses
from lm.errors import UserError
from lm.problem.corpora import PYTHON_DOCS, first_of
from lm.problem.limits import make_room, position_limit
from lm.problem.protocol import Plan, Setup, Splits, Start
from lm.saved.loading import open_origin
from lm.text import ByteTokenizer, Tokenizer
from lm.text.chat import for_chat

FEWEST_STEPS = 50  # In an epoch. Packing a small data set into fewer would teach it little.


def has_chats(setup: Setup) -> bool:
    data = setup.data
    if data.train in ("", PYTHON_DOCS) or data.train_targets or not setup.is_neural:
        return False
    return holds_chats(first_of(data.train), data.text_field, data.label_field, bool(setup.init))


def read(data: Source, targets: Source | None, text_field: str, label_field: str) -> Pairs:
    """For `open_parallel`. The validation data may be plain pairs."""
    if targets or not holds_chats(data, text_field, label_field):
        return read_responses(data, targets, text_field, label_field)
    return read_chats(data, text_field, label_field)


def plan(
    setup: Setup, data: Splits[Pairs], start: Start, tokenizer: Tokenizer, too_long: str
) -> tuple[Plan, Setup]:
    """The plan, and the setup with the context that the chats need."""
    from lm.tasks import NextToken  # Imports jax, which counting can skip.

    tokenizer, parts = for_chat(tokenizer), (data.train, data.valid)
    encoded = [list(encode_responses(tokenizer, part)) for part in parts]
    lengths = [np.array([len(ids) - 1 for ids, _ in part]) for part in encoded]
    limit = position_limit(setup, setup.network(tokenizer.vocab_size))
    measured = list(zip(parts, lengths, strict=True))
    room = make_room(setup, start, measured, limit, too_long)
    context, rows = room.setup.data.context, setup.batch_size
    kept = (
        [cut_chat(c, context) for c in part if too_long == "cut" or len(c.ids) - 1 <= context]
        for part in encoded
    )
    length = room.usual
    if start.facts.get("packed", [None])[0] == data.train.digest:
        length = min(length, start.facts["packed"][1])
    elif not setup.context_is_set:
        length = min(length, int(max(lengths[0].max(), lengths[0].sum() // (rows * FEWEST_STEPS))))
    batches, valid = (packed_batches(part, rows, length, setup.seed) for part in kept)
    task = build(setup.task, model=room.setup.network(tokenizer.vocab_size), carry=False)
    if isinstance(task, NextToken) and hasattr(task.model, "remat"):
        task = dataclasses.replace(task, remat_beyond=room.usual, sparse=True)
    facts = {"packed": [data.train.digest, length]}
    planned = Plan(task, batches, valid, len(batches), tokenizer, facts, row_tokens=length)
    fitted = room.applied(planned)  # Its batches are for examples that have a row each.
    return planned._replace(facts=fitted.facts, settings=fitted.settings), room.setup


def example(setup: Setup) -> list[tuple[str, bool]]:
    """The first chat or pair as the model reads it, in stretches that it learns or does not."""
    data, is_chat, is_pair = setup.data, False, False
    fields = data.text_field, data.label_field
    with contextlib.suppress(UserError):  # A dry run needs no data, which may be elsewhere.
        is_chat = has_chats(setup)
        is_pair = data.train not in ("", PYTHON_DOCS) and bool(data.label_field or not any(fields))
        is_pair = is_pair and holds_responses(first_of(data.train), *fields)
    if not (is_chat or is_pair):
        return []
    tokenizer = open_origin(setup.init, trust_code=False).tokenizer if setup.init else None
    tokenizer = tokenizer or ByteTokenizer()
    ids, mask = next(encode_responses(tokenizer, read(first_of(data.train), None, *fields)))

    def spelt(ids: list[int]) -> str:
        runs = itertools.groupby(ids, tokenizer.special_ids.__contains__)
        return "".join(
            "".join(map(tokenizer.piece, run)) if is_special else tokenizer.decode(list(run))
            for is_special, run in runs
        )

    stretches = itertools.groupby(zip(ids.tolist(), mask.tolist(), strict=True), lambda t: t[1])
    return [(spelt([id for id, _ in stretch]), learned) for learned, stretch in stretches]
