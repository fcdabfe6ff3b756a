"""A sentence encoder is measured on scored pairs, just as word vectors are."""

from lm.cli.kinds.word_vectors import define_eval, run_eval

__all__ = ["define_eval", "run_eval"]
