"""Ranks classifiers by their accuracy on the same examples."""

from collections.abc import Sequence

import numpy as np

from lm.data import Labelled, Source
from lm.errors import require
from lm.experiment.compare import CONFIDENCE, Comparison, Standing, interval_of
from lm.inference.classifier import Classifier
from lm.metrics import resample_ratios

MOST_UNITS = 1000  # More examples are dealt at random into so many groups, to bound memory.


def compare_classifiers(
    models: Sequence[Classifier],
    data: Labelled | Source,
    text_field: str | None = None,
    label_field: str | None = None,
    seed: int = 0,
) -> Comparison:
    """The intervals say how much the figures owe to the choice of examples."""
    readings = [model.read(data, None, text_field, label_field) for model in models]
    require(
        len({(r.text_field, r.label_field, len(r)) for r in readings}) == 1,
        f"The models were trained on different fields of {data}. Set text_field and label_field.",
    )
    size = len(readings[0])
    units = np.random.default_rng(seed).permutation(size) % MOST_UNITS
    entries = []
    for model, examples in zip(models, readings, strict=True):
        logprobs = model.logprobs(examples.texts)
        right = logprobs.argmax(1) == examples.targets(model.labels)
        entries.append((model.name, model.measure(examples, logprobs), np.bincount(units, right)))
    entries.sort(key=lambda entry: -entry[1].accuracy)
    sizes, values = np.bincount(units), [scores.accuracy for _, scores, _ in entries]
    resampled = resample_ratios(np.stack([entry[2] for entry in entries]), sizes, seed=seed)
    standings = []
    for index, (name, scores, _) in enumerate(entries):
        paired = interval_of(resampled[index] - resampled[0], len(sizes)) if index else None
        verdict = "worse" if paired and paired.high < 0 else "cannot tell"
        standings.append(
            Standing(
                model=name,
                group=1,
                rank=values.index(scores.accuracy) + 1,
                value=scores.accuracy,
                interval=interval_of(resampled[index], len(sizes)),
                difference=scores.accuracy - values[0] if index else None,
                difference_interval=paired,
                verdict=verdict if index else "best",
                evaluation=scores,
            )
        )
    unit = "examples" if size <= MOST_UNITS else f"groups of the {size:,} examples"
    return Comparison("accuracy", "lines", CONFIDENCE, len(sizes), unit, tuple(standings), ())
