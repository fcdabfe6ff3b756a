"""Losses for the trainer."""

from lm.tasks.classify import Classify
from lm.tasks.elmo import BothWays
from lm.tasks.next_token import NextToken
from lm.tasks.tag import Tag
from lm.tasks.translate import Translate

__all__ = ["BothWays", "Classify", "NextToken", "Tag", "Translate"]
