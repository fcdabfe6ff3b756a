"""Hugging Face models as settings of our own networks, in both directions and without torch."""

from lm.pretrained.family import Pretrained
from lm.pretrained.reading import read_pretrained
from lm.pretrained.writing import write_pretrained

__all__ = ["Pretrained", "read_pretrained", "write_pretrained"]
