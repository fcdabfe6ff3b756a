"""Tokenizers: bytes, characters, words, SentencePiece's BPE and unigram, and imported ones."""

from lm.text.fit import KINDS, fit_tokenizer
from lm.text.imported import ImportedTokenizer
from lm.text.load import load_tokenizer
from lm.text.plain import ByteTokenizer, CharTokenizer, WordTokenizer
from lm.text.subword import SubwordTokenizer
from lm.text.tokenizer import Tokenizer

__all__ = [
    "KINDS",
    "ByteTokenizer",
    "CharTokenizer",
    "ImportedTokenizer",
    "SubwordTokenizer",
    "Tokenizer",
    "WordTokenizer",
    "fit_tokenizer",
    "load_tokenizer",
]
