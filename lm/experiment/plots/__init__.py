"""Figures of vectors and of attention, as files."""
