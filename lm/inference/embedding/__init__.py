"""Vectors of words and of texts, from any model, and searching by them."""
