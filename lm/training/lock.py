"""Moved."""

from lm.training.processes import LOCK_FILE, run_lock

__all__ = ["LOCK_FILE", "run_lock"]
