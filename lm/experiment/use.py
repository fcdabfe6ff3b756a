"""Measuring and applying a model of any kind. Its own methods list the settings."""

from typing import Any

from lm import inference
from lm.errors import require


def evaluate(model: Any, data: Any, *arguments: Any, **settings: Any) -> Any:
    """The metrics of the model's task."""
    if isinstance(model, inference.TextModel):
        return inference.evaluate(model, data, *arguments, **settings)
    return model.evaluate(data, *arguments, **settings)


def predict(model: Any, inputs: Any, **settings: Any) -> Any:
    """A label, tag sequence or translation for each input, in order."""
    require(hasattr(model, "predict"), f"{model.name} makes no predictions. Try generate or score.")
    return model.predict(inputs, **settings)
