"""Configs: `spec` describes a call, and `build` makes it."""

from lm.config.sections import section
from lm.config.specs import build, spec

__all__ = ["build", "section", "spec"]
