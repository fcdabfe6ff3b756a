"""Counted models: smoothed n-grams, and the ARPA files that hold them."""

from lm.classical.arpa import read_arpa, write_arpa
from lm.classical.ngram import NGram
from lm.classical.smoothing import fit_ngram

__all__ = ["NGram", "fit_ngram", "read_arpa", "write_arpa"]
