"""A sweep: the networks of `mixers` on associative recall, as `scripts/recall.py` writes it.

A prompt lists keys, each with a value. The response draws pairs from that list, so each of its
values can be looked up by the key before it (Arora et al., 2023).
"""

from typing import Any

import numpy as np
from ml_collections import ConfigDict

from lm import load_config
from lm.configs.mixers import VARIANTS
from lm.experiment import Sweep

ROWS = 256


def recalled(model: Any, data: Any, config: ConfigDict) -> dict[str, Any]:
    """The share of values that are the likeliest token. `recall` is that for the longest lists."""
    rows, tokenizer = data.valid.rows[:ROWS], model.tokenizer
    ids = np.array([[tokenizer.bos_id, *tokenizer.encode(row[0] + row[1])] for row in rows])
    pairs, places = np.array([len(row[0]) // 2 for row in rows]), np.arange(ids.shape[1])
    asked = (places > 2 * pairs[:, None]) & (places % 2 == 0)
    _, right = model.model.score_at(ids, np.ones_like(asked), asked)
    shares = {n: right[pairs == n].sum() / asked[pairs == n].sum() for n in np.unique(pairs)}
    return {"recall": shares[pairs.max()], "recall by pairs listed": shares.items()}


SWEEP = Sweep(
    VARIANTS, metric="recall", measure=recalled, better={"recall": "higher"}, valid_bytes=2000
)


def get_config() -> ConfigDict:
    return load_config("mixers", {"data.train": "", "train.steps": 600})
