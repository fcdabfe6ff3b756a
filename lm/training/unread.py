"""Moved."""

import functools

from lm.training.checkpoints import Checkpoints

UnreadCheckpoints = functools.partial(Checkpoints, lazy=True)
