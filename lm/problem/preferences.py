"""What tuning on preferences and training a reward model have in common."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lm.data.preferences import Preferences, read_preferences
from lm.problem.corpora import RUNNING_TEXT, located, require_data
from lm.problem.limits import Room, make_room, position_limit
from lm.problem.protocol import Setup, Splits, Start, Summary
from lm.problem.splits import split

VALID_WORK = 5e12  # The most bytes times parameters that a run's closing figures read.


def open_preferences(setup: Setup) -> Splits[Preferences]:
    data = setup.data
    require_data(data, "preferences")
    unused = "data.train_targets", "data.valid_targets", "tokenizer.sampling"
    setup.refuse("Learning from preferences", *RUNNING_TEXT, *unused)
    fields = data.text_field, data.label_field
    train = read_preferences(located(data.train), *fields)
    return split(
        setup, train, read_preferences(located(data.valid), *fields) if data.valid else None
    )


def room_for(
    setup: Setup,
    start: Start,
    data: Splits[Preferences],
    lengths: Sequence[np.ndarray],
    network: Any,
    too_long: str,
) -> tuple[Room, list[np.ndarray]]:
    """`make_room`, given each part's `lengths`, and the indices of the pairs that each keeps."""
    parts: list[Any] = list(zip((data.train, data.valid), lengths, strict=True))
    room = make_room(setup, start, parts, position_limit(setup, network), too_long)
    context = room.setup.data.context
    return room, [np.flatnonzero((own <= context) | (too_long == "cut")) for own in lengths]


def summary_of(model: Any, valid: Preferences, command: str) -> Summary:
    scores = vars(model.evaluate(valid.head(int(VALID_WORK / model.parameters) + 1)))
    caption = f"on {scores.pop('examples'):,} validation pairs"
    return Summary(caption, {"parameters": model.parameters, **scores}, command)
