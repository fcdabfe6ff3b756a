"""Tells a run that leaves an accelerator nearly idle what to change."""

import logging
import statistics
from collections.abc import Callable

from ml_collections import ConfigDict

from lm import xla
from lm.config.sections import builtin_of
from lm.training.logs import Metrics

IDLE_SHARE = 0.05  # Of the peak rate. A step that suits its device reaches 0.3 or more.
JUDGED_ROWS = 3  # Their median counts, so that one slow start does not.
# Each config is for a model that has fewer parameters than this.
_LARGER = {"text:small": 15e6, "text:medium": 70e6, "text:large": 250e6}

_log = logging.getLogger(__name__)


def warn_if_idle(config: ConfigDict) -> Callable[[Metrics], None]:
    """Gives a hook for `train`, which warns at most once."""
    shares: list[float] = []

    def watch(row: Metrics) -> None:
        if xla.platform() == "cpu" or len(shares) == JUDGED_ROWS:
            return
        shares.append(row["share_of_peak"])
        if len(shares) == JUDGED_ROWS and (share := statistics.median(shares)) < IDLE_SHARE:
            _log.warning(
                "This run leaves the %s nearly idle, at %.1f%% of its peak rate. %s",
                *(xla.device().kind, 100 * share, _remedy(config, row)),
            )

    return watch


def _remedy(config: ConfigDict, row: Metrics) -> str:
    if builtin_of(config).partition(":")[0] in ("text", "demo") and not config.init:
        tokens = row["step"] * config.train.batch_size * config.data.context
        parameters = row["flops"] / tokens / 6
        for name, limit in _LARGER.items():
            if parameters < limit:
                return f"If you have the text for a larger model, use --config={name}."
    return "Raise train.batch_size, or lower train.microbatches or the number of devices."
