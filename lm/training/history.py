"""Moved."""

from lm.training.recovery import require_within

__all__ = ["require_within"]
