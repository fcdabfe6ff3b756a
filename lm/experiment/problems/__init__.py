"""One file for each kind of experiment. `protocol.py` says what they do."""

import importlib
from typing import Any

# Imported on first use, so that loading a model imports only what its own kind needs.
_HOMES = {
    "Classification": "classification",
    "Contrast": "contrast",
    "LanguageModelling": "language_model",
    "MaskedLM": "masked_lm",
    "SpanCorruption": "span_corruption",
    "Tagging": "tagging",
    "Translation": "translation",
    "WordEmbedding": "word_embedding",
    "TwoWayModelling": "elmo",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
