"""Measuring and applying models of any kind. A model's own methods list the settings."""

import functools
import os
from typing import Any

from lm.data import encoded_as
from lm.errors import require
from lm.experiment.sweeps import is_sweep
from lm.experiment.sweeps.scoring import score_sweep
from lm.saved.loading import load


def evaluate(model: Any, data: Any, *arguments: Any, encoding: str = "", **settings: Any) -> Any:
    """The metrics of the model's task. `encoding` is that of a file that is not Unicode.

    Given a sweep's directory, it gives the sweep's table with each run scored on `data`.
    """
    with encoded_as(encoding):
        if isinstance(model, str | os.PathLike) and is_sweep(model):
            loader = functools.partial(load, trust_code=settings.pop("trust_code", False))
            return score_sweep(
                model, str(data), loader, lambda m: m.evaluate(data, *arguments, **settings)
            )
        return model.evaluate(data, *arguments, **settings)


def predict(model: Any, inputs: Any, **settings: Any) -> Any:
    """A label, tag sequence or translation for each input, in order."""
    require(hasattr(model, "predict"), f"{model.name} makes no predictions. Try generate or score.")
    return model.predict(inputs, **settings)
