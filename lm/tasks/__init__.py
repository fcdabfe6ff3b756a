"""Losses for the trainer."""

from lm.layers.losses import forward, with_layer_losses
from lm.tasks.contrast import InBatchNegatives
from lm.tasks.distil import Distil
from lm.tasks.grpo import GRPO
from lm.tasks.labels import Classify, MarkLabels, Regress, Tag
from lm.tasks.lora import LoRA
from lm.tasks.masked_lm import MaskedTokens
from lm.tasks.next_token import BothWays, NextToken, Translate
from lm.tasks.parsing import Parse
from lm.tasks.preferences import DPO, BradleyTerry
from lm.tasks.spans import ExtractSpan
from lm.tasks.word2vec import Word2Vec

__all__ = [
    "DPO",
    "GRPO",
    "BothWays",
    "BradleyTerry",
    "Classify",
    "Distil",
    "ExtractSpan",
    "InBatchNegatives",
    "LoRA",
    "MarkLabels",
    "MaskedTokens",
    "NextToken",
    "Parse",
    "Regress",
    "Tag",
    "Translate",
    "Word2Vec",
    "forward",
    "with_layer_losses",
]
