"""Sampling and beam search, each written once for every `LanguageModel`, and the text they give."""
