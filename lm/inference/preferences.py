"""How often a model prefers the response that was chosen."""

import numpy as np

from lm.data.batches.preferences import encode_preference
from lm.data.preferences import Preferences
from lm.inference.protocol import LanguageModel
from lm.inference.sliding import score_sequences
from lm.metrics.intervals import bootstrap_interval
from lm.metrics.scores import Averages
from lm.text import Tokenizer

_PAIRS_AT_ONCE = 256


def agreement(data: Preferences, scores: np.ndarray, **others: np.ndarray) -> Averages:
    """From each pair's two `scores`, `[N, 2]`. `others` are scores with an accuracy of their own.

    A tie counts as half right. `longer` is the accuracy of always choosing the longer response.
    """

    def wins(both: np.ndarray) -> np.ndarray:
        return 0.5 + 0.5 * (both[:, 0] > both[:, 1]) - 0.5 * (both[:, 0] < both[:, 1])

    lengths = np.reshape([len(response.whole) for response in data.responses], (-1, 2))
    rivals = {name: wins(both) for name, both in (others | {"longer": lengths}).items()}
    with np.errstate(invalid="ignore"):  # A counted model may give both no chance.
        found = Averages(accuracy=wins(scores), **rivals, margin=scores[:, 0] - scores[:, 1])
    hits = found.per_example["accuracy"]
    ends = bootstrap_interval(hits.resample(), hits.units) if len(data) > 1 else (0.0, 1.0)
    vars(found).update(zip(("accuracy_low", "accuracy_high"), ends, strict=True))
    return found


def likelihood_agreement(
    model: LanguageModel, tokenizer: Tokenizer, data: Preferences, stride: int = 0
) -> Averages:
    """A language model prefers the likelier response: in all, or for `accuracy_norm` per token."""
    totals, counts = [], []
    for first in range(0, len(data), _PAIRS_AT_ONCE):
        rows = data.rows[first : first + _PAIRS_AT_ONCE]
        sides = [side for row in rows for side in encode_preference(tokenizer, row)]
        scored = score_sequences(model, [ids for ids, _ in sides], stride)
        for (_, mask), logprobs in zip(sides, scored, strict=True):
            totals.append(logprobs[mask[1:]].sum(dtype=np.float64))
            counts.append(max(mask.sum(), 1))
    scores = np.reshape(totals, (-1, 2))
    return agreement(data, scores, accuracy_norm=scores / np.reshape(counts, (-1, 2)))
