"""Picking answers and corrections by their likelihood, for any `LanguageModel`."""
