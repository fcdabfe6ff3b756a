"""Losses for the trainer."""

from lm.tasks.classify import Classify
from lm.tasks.distil import Distil
from lm.tasks.elmo import BothWays
from lm.tasks.lora import LoRA
from lm.tasks.next_token import NextToken
from lm.tasks.tag import Tag
from lm.tasks.translate import Translate

__all__ = ["BothWays", "Classify", "Distil", "LoRA", "NextToken", "Tag", "Translate"]
