"""Moved."""

from lm.training.processes import StopRequest

__all__ = ["StopRequest"]
