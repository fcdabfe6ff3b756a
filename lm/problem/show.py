"""How commands and reports show a model that has only the `Model` protocol. This imports no jax.

Each kind's `show.py` has this form: `compare`, `PANELS`, `LOSS_PER_TOKEN`, and for each command
that it serves (eval, predict, score, generate) a `define_COMMAND` and a `run_COMMAND`.
`define_compare` gives the flags that are passed on to `compare`. It may have
`hosts(sides, settings)`, which says whether that takes these sides though they are not all of the
kind, and `own_data(model)`, which makes data for `lm quantize` to measure on if it is given none.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from absl.flags import FlagValues

from lm.data.formats.texts import Example, Fields, read_examples
from lm.errors import require, require_choice
from lm.metrics.intervals import CONFIDENCE, Comparison, rank
from lm.metrics.scores import figures_of
from lm.problem.panels import Inspected, attention
from lm.problem.protocol import Model
from lm.readable import visible
from lm.ui.flags import define_label_field, given
from lm.ui.output import arriving_batches, print_json, print_scores, print_text
from lm.ui.panels import Panel

PANELS: list[Callable[[Inspected], Iterator[Panel]]] = [attention]
LOSS_PER_TOKEN = True  # If so, two runs' losses compare only under one tokenizer.
_BATCH = 1 << 19  # Characters, roughly.

define_eval = define_compare = define_label_field


def run_eval(model: Model, flags: FlagValues) -> None:
    scores = evaluate(model, flags.data, **given(flags, ["text_field", "label_field"]))
    print_scores(figures_of(scores) | {"parameters": model.parameters}, flags.json)


def define_predict(flags: FlagValues) -> None:
    """It has no flags of its own."""


def run_predict(model: Any, flags: FlagValues) -> None:
    """A prediction may be a plain value, a mapping or a named tuple."""
    require(hasattr(model, "predict"), f"{model.name} makes no predictions. Try lm eval.")
    for rows in arriving_rows(flags, getattr(model, "text_field", "")):
        for row, found in zip(rows, model.predict([row.text for row in rows]), strict=True):
            found = found._asdict() if hasattr(found, "_asdict") else found
            fields = {"file": row.file} if row.file else {}
            fields |= found if isinstance(found, dict) else {"prediction": found}
            fields = {name: np.asarray(value).tolist() for name, value in fields.items()}
            if flags.json:
                print_json(fields)
            else:
                print_text("\t".join(visible(str(value)) for value in fields.values()))


def arriving_rows(
    flags: FlagValues, usual: str = "", pairs: bool = True, outputs: int = 0
) -> Iterator[list[Example]]:
    """Those of `--input`, in batches of bounded size. A plain file in a folder is one text.

    `usual` is the model's field, and `outputs` is how many numbers it gives for each row.
    """
    fields = Fields(flags.text_field or ""), Fields(usual)
    rows = read_examples(flags.input, *fields, whole_files=True, pairs=pairs)
    return arriving_batches(rows, flags.input, _BATCH, lambda row: 100 + len(row.text) + outputs)


def evaluate(model: Model, data: Any, **settings: Any) -> Any:
    """`model.evaluate`, which refuses a setting that it does not take."""
    require_settings(model.evaluate, model, settings)
    return model.evaluate(data, **settings)


def require_settings(function: Callable[..., Any], model: Model, names: Iterable[str]) -> None:
    taken = inspect.signature(function).parameters
    takes_more = any(p.kind is p.VAR_KEYWORD for p in taken.values())
    for name in names:
        allowed = name in taken or (takes_more and name not in ("split", "stride"))
        require(allowed, f"{name} does not apply to {model.name}. Leave it out.")


def compare(
    models: Sequence[Model], data: Any, seed: int = 0, metric: str | None = None, **settings: Any
) -> Comparison:
    """Ranks them by a metric, with a paired bootstrap over the examples."""
    if metric:  # Scoring may be slow.
        require_choice("metric", metric, models[0].metrics)
    scores = [evaluate(model, data, **settings) for model in models]
    return ranked_by(models[0].metrics, models, scores, data, seed, metric)


def ranked_by(
    metrics: Mapping[str, str],
    models: Sequence[Any],
    scores: Sequence[Any],
    data: Any,
    seed: int,
    metric: str | None = None,
) -> Comparison:
    """By `metric`, or else by the first of `metrics` that their `scores` on `data` have."""
    require(
        all(getattr(each, "per_example", None) for each in scores),
        f"{models[0].name} gives no values for each example, so there can be no interval. Make its "
        "`evaluate` return an lm.metrics.Averages.",
    )
    known = [name for name in metrics if getattr(scores[0], name, None) is not None]
    require_choice("metric", metric := metric or known[0], known)
    others = [name for name in known if name != metric]
    found = [each.per_example.get(metric) for each in scores]
    require(any(found), f"{models[0].name} gives no {metric} for each example. Choose another.")
    require(
        len({values and (values.digest, values.size) for values in found}) == 1,
        f"The models are not scored on the same examples of {data}, so their figures do not "
        "compare. They may read different fields (set text_field and label_field), or have "
        "different vocabularies.",
    )
    first, resampled = found[0], np.stack([values.resample(seed) for values in found])
    ranked = rank(models, scores, metric, metrics[metric], resampled, first.units)
    size = first.size
    unit = first.unit if first.units == size else f"groups of the {size:,} {first.unit}"
    return Comparison(metric, "lines", CONFIDENCE, first.units, unit, ranked, (), tuple(others))
