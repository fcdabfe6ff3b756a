"""What has changed since a release stored a config: code that moved, and settings that are new."""

import importlib
import sys
from types import ModuleType
from typing import Any

MOVED = {
    "lm.experiment.problems.Classification": "lm.kinds.classifier.Classification",
    "lm.experiment.problems.Contrast": "lm.kinds.sentence_encoder.Contrast",
    "lm.experiment.problems.LanguageModelling": "lm.kinds.language_model.LanguageModelling",
    "lm.experiment.problems.MaskedLM": "lm.kinds.masked_language_model.MaskedLM",
    "lm.experiment.problems.SpanCorruption": "lm.kinds.translator.SpanCorruption",
    "lm.experiment.problems.Tagging": "lm.kinds.tagger.Tagging",
    "lm.experiment.problems.Translation": "lm.kinds.translator.Translation",
    "lm.experiment.problems.TwoWayModelling": "lm.kinds.language_model.TwoWayModelling",
    "lm.experiment.problems.WordEmbedding": "lm.kinds.word_vectors.WordEmbedding",
}

# What a stored config means by a key that it lacks, where that is not the key's default. A key is
# found by its section, such as "data", or by the name of the part that it is an argument of.
BEFORE_KEY: dict[str, dict[str, Any]] = {
    "data": {
        "former_reading": "unknown",
        "group_copies": False,
        "markers": "text",
        "weights": "",
        "hub_tokens": 0,
    },
    "lm.classical.classifiers.fit_linear": {"rivals": 0},
    "lm.kinds.classifier.Classification": {"balance": False},
    "lm.kinds.language_model.LanguageModelling": {"join": False, "too_long": "drop"},
    "lm.kinds.sentence_encoder.Contrast": {"too_long": "cut"},
    "lm.kinds.translator.Translation": {"too_long": "drop"},
}


def first_name(value: Any) -> Any:
    """A name as it was first stored, for a hash that must not change. Other values are kept."""
    return next((old for old, new in MOVED.items() if new == value), value)


def offer_moved_names() -> None:
    """Lets a run's stored copy of a config file import these names from where they were."""
    for old in {name.rpartition(".")[0] for name in MOVED}:
        package, _, last = old.rpartition(".")
        setattr(importlib.import_module(package), last, sys.modules.setdefault(old, _Former(old)))


class _Former(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if (new := MOVED.get(f"{self.__name__}.{name}")) is None:
            raise AttributeError(name)
        return getattr(importlib.import_module(new.rpartition(".")[0]), name)
