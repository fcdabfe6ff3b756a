"""Moved."""

from lm.training.loop import batch_shapes

__all__ = ["batch_shapes"]
