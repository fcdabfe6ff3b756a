"""Moved."""

from lm.training.logs import show_progress

__all__ = ["show_progress"]
