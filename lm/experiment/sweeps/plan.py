"""What a sweep compares: from a config's own `SWEEP`, a grid or random draws to its variants."""

import collections
import dataclasses
import decimal
import itertools
import logging
import math
import random
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from lm.errors import UserError, require, require_choice

CONFIG = "config"  # The one key that is not a config's own: it chooses another config.
MOST_VARIANTS = 1000

Settings = dict[str, str]  # By dotted key, as flags would give them.

_NUMBER = r"[-+]?\d+(?:\.\d+)?(?:[eE][-+]?\d+)?"
_RANGE = re.compile(rf"({_NUMBER})\.\.({_NUMBER})")
_STEPPED = re.compile(rf"{_RANGE.pattern}:({_NUMBER})")
_DRAWS_PER_VARIANT = 100  # After so many repeats, the grid counts as used up.
_MOST_INVALID = 100  # Draws in a row.
_MOST_STEPS = 100_000

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Ladder:
    """A scaling study: several widths at each budget, and a run of `train.max_flops` to predict.

    Attributes:
      budgets: Shares of `train.max_flops`.
      sizes: The parameters of the models at each budget, as multiples of a guess at the best.
      tokens_per_parameter: That guess.
    """

    budgets: Sequence[float] = (1 / 27, 1 / 9, 1 / 3)
    sizes: Sequence[float] = (0.3, 0.55, 1.0, 1.8, 3.2)
    tokens_per_parameter: float = 20.0

    def __post_init__(self) -> None:
        require(
            len(set(self.budgets)) == len(self.budgets) >= 2
            and all(0 < share < 1 for share in self.budgets),
            "A ladder's budgets are two or more different shares, each above 0 and below 1.",
        )
        require(
            len(self.sizes) >= 3 and min(*self.sizes, self.tokens_per_parameter) > 0,
            "A ladder needs three or more sizes, and tokens_per_parameter, all above 0.",
        )


@dataclasses.dataclass(frozen=True)
class Sweep:
    """What a config file may carry as `SWEEP`, so that `lm sweep` needs no other flag.

    Attributes:
      variants: The keys that each sets, by its name. The first is the baseline. A list in place of
        a value holds candidates, of which the best in validation is used.
      seeds: Runs of each variant.
      metric: The figure that decides. By default, the usual one for the kind of model.
      measure: `(model, data, config)` -> further figures, and curves of `(x, y)` named "Y by X".
      better: For each figure of `measure` that may decide, "lower" or "higher".
      trains: If not, `measure` alone is applied, to the model that the config's `trained` names.
      valid_bytes: The most validation text that is scored. It is the same for all variants.
      halving: If not 0, the variants train in rounds, and only one in so many goes on from each.
      ladder: Makes the variants of a scaling study, whose table has a law in place of verdicts.
    """

    variants: Mapping[str, Mapping[str, Any]] = dataclasses.field(default_factory=dict)
    seeds: int = 3
    metric: str = ""
    measure: Callable[[Any, Any, Any], Mapping[str, Any]] | None = None
    better: Mapping[str, str] = dataclasses.field(default_factory=dict)
    trains: bool = True
    valid_bytes: int = 500_000
    halving: int = 0
    ladder: Ladder | None = None

    def __post_init__(self) -> None:
        require(1 <= self.seeds <= 1000, f"--seeds must be from 1 to 1000, not {self.seeds}.")
        require(self.valid_bytes >= 1, f"--valid_bytes must be 1 or more, not {self.valid_bytes}.")
        require(self.halving == 0 or self.halving >= 2, "--halving must be 2 or more, or 0.")
        require(self.trains or not self.halving, "Nothing is trained, so leave out --halving.")
        for direction in self.better.values():
            require_choice("direction", direction, ("lower", "higher"))
        require(self.measure or not self.better, "`better` is for the figures of a `measure`.")
        require(self.better or self.trains, "Without training, give a `measure` and `better`.")


class Variant(NamedTuple):
    name: str
    settings: Settings
    candidates: list[Settings]  # One of which, if there are any, is added to the settings.

    @property
    def choices(self) -> list[Settings]:
        """All the settings that a run of it may have."""
        return [self.settings | candidate for candidate in self.candidates] or [self.settings]


def list_variants(
    named: Mapping[str, Mapping[str, Any]],
    vary: Mapping[str, Sequence[Any]],
    tune: Mapping[str, Sequence[Any]],
    samples: int,
    check: Callable[[Variant], None] = lambda variant: None,
) -> list[Variant]:
    """Each of `named` at every point of `vary`, or at the first and `samples` random ones.

    A random point is drawn again if `check` raises a `UserError` for one of its variants.
    """
    for key, values in [*vary.items(), *tune.items()]:
        require(values and not isinstance(values, str), f"Give {key} a list of values.")
    grid, tuned = ({key: _listed(values) for key, values in x.items()} for x in (vary, tune))
    named = named or {"": {}}
    for own in named.values():
        keys = collections.Counter([*own, *grid, *tuned])
        twice = [key for key, count in keys.items() if count > 1]
        require(not twice, f"The sweep sets {', '.join(twice)} in two ways. Leave one out.")

    def variant(title: str, point: Settings) -> Variant:
        name = " ".join(filter(None, [title, describe(point)])) or "baseline"
        return _variant(name, {**named[title], **point, **tuned})

    def check_point(point: Settings) -> None:
        for title in named:
            check(variant(title, point))

    points = _random_points(grid, samples, check_point) if samples else _all_points(grid)
    variants, seen = [], collections.Counter[str]()
    for each in itertools.starmap(variant, itertools.product(named, points)):
        seen[each.name] += 1
        count = seen[each.name]
        variants.append(each._replace(name=f"{each.name} ({count})") if count > 1 else each)
    return variants


def describe(settings: Settings) -> str:
    return " ".join(f"{key}={value}" for key, value in settings.items())


def _variant(name: str, given: Mapping[str, Any]) -> Variant:
    tuned = [key for key, value in given.items() if isinstance(value, list)]
    require(len(tuned) <= 1, f"Only one key can be tuned, and {name} has {', '.join(tuned)}.")
    require("seed" not in tuned, "A seed is noise, and not a setting to tune. Use --seeds.")
    settings = {key: str(value) for key, value in given.items() if key not in tuned}
    return Variant(name, settings, [{key: str(value)} for key in tuned for value in given[key]])


def _listed(values: Sequence[Any]) -> list[str]:
    """With each `LOW..HIGH:STEP` written out, less any value that stands before it."""
    listed: list[str] = []
    for value in map(str, values):
        if not (stepped := _STEPPED.fullmatch(value)):
            listed.append(value)
            continue
        low, high, step = map(decimal.Decimal, stepped.groups())
        require(
            0 < step <= high - low <= _MOST_STEPS * step,
            f"Write {value} as LOW..HIGH:STEP, with from 1 to {_MOST_STEPS:,} steps upwards.",
        )
        known = {decimal.Decimal(each) for each in listed if re.fullmatch(_NUMBER, each)}
        numbers = (low + index * step for index in range(int((high - low) / step) + 1))
        listed += [f"{number:f}" for number in numbers if number not in known]
    return listed


def _all_points(grid: Mapping[str, list[str]]) -> list[Settings]:
    for value in itertools.chain(*grid.values()):
        require(not _RANGE.fullmatch(value), f"{value} is a range to draw from. Add --samples=N.")
    size = math.prod(map(len, grid.values()))
    require(size <= MOST_VARIANTS, f"The grid has {size:,} points. Draw some with --samples=N.")
    return [dict(zip(grid, point, strict=True)) for point in itertools.product(*grid.values())]


def _random_points(
    grid: Mapping[str, list[str]], samples: int, check: Callable[[Settings], None]
) -> list[Settings]:
    """The draws are the same every time, so more `samples` only add to the list."""
    require(grid, "--samples draws from the values of --vary. Add --vary=KEY=V1,V2.")
    require(0 < samples < MOST_VARIANTS, f"--samples must be from 1 to {MOST_VARIANTS - 1}.")
    points, rng = [{key: values[0] for key, values in grid.items()}], random.Random(0)
    for key, value in points[0].items():
        require(
            not _RANGE.fullmatch(value),
            f"The first value of {key} is the baseline's. Put one before the range {value}.",
        )
    # Where there is a range, the baseline's value is not drawn: it would take half of the draws.
    pools = {k: v[1:] if any(map(_RANGE.fullmatch, v)) else v for k, v in sorted(grid.items())}
    check(points[0])
    invalid, in_a_row = list[Settings](), 0
    for _ in range(_DRAWS_PER_VARIANT * samples):
        drawn = {key: _draw(rng.choice(pool), rng) for key, pool in pools.items()}
        if (point := {key: drawn[key] for key in grid}) in points + invalid:
            continue
        try:
            check(point)
        except UserError as error:
            for key, value in point.items():  # A mistyped name is no bad luck.
                if not re.fullmatch(_NUMBER, value):
                    check(points[0] | {key: value})
            invalid, in_a_row = [*invalid, point], in_a_row + 1
            require(in_a_row < _MOST_INVALID, f"{in_a_row} draws in a row were invalid. {error}")
            _log.info("Drawing again. %s", error)
            continue
        points, in_a_row = [*points, point], 0
        if len(points) > samples:
            break
    require(points[1:] or not invalid, "No draw was valid. Change the values of --vary.")
    return points


def _draw(value: str, rng: random.Random) -> str:
    """`LOW..HIGH` is uniform in the logarithm if it is positive, and whole if both ends are."""
    if not (ends := _RANGE.fullmatch(value)):
        return value
    low, high = map(float, ends.groups())
    require(low < high, f"Write the range {value} with its lower end first.")
    number = low * (high / low) ** rng.random() if low > 0 else rng.uniform(low, high)
    whole = all(end.lstrip("+-").isdecimal() for end in ends.groups())
    return str(round(number)) if whole else str(min(max(float(f"{number:.3g}"), low), high))
