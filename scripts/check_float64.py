"""Compares imported models with `transformers` when both compute in float64.

    python scripts/check_float64.py [ORG/NAME ...]

Some models magnify float32's rounding, so that `check_pretrained.py` cannot tell it from a wrong
formula. This needs the extra `peers`, and exits with 1 if a difference in float64 is over 1e-4. It
also prints how far each library's float32 is from the other's, and from float64.
"""

import contextlib
import json
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import torch
from check_pretrained import TEXT, our_outputs, problem_of, their_model, their_outputs

from lm.saved.loading import open_stored
from lm.saved.stored import Stored

TOLERANCE = 1e-4
MODELS = ("EleutherAI/pythia-70m", "answerdotai/ModernBERT-base")


@contextlib.contextmanager
def widened() -> Iterator[None]:
    """Both libraries ask for float32 by name, as in a softmax. Within this, they get float64."""
    with (
        jax.enable_x64(),
        mock.patch.object(jnp, "float32", jnp.float64),
        mock.patch("lm.models.networks.compute_dtype", lambda name: jnp.dtype("float64")),
        mock.patch.multiple(torch, float=torch.float64, float32=torch.float64),
        mock.patch.object(torch.Tensor, "float", torch.Tensor.double),
    ):
        yield


def compare(stored: Stored, source: str) -> Iterator[dict[str, Any]]:
    assert stored.tokenizer is not None
    ids, model = stored.tokenizer.framed(TEXT).tolist(), their_model(source, problem_of(stored))
    ours, theirs = our_outputs(stored, ids, ids), their_outputs(model, ids, ids)
    with widened():
        for name, module in list(model.double().named_modules()):
            if name.endswith("rotary_emb"):  # Its frequencies were rounded when it was made.
                model.set_submodule(name, type(module)(model.config))
        our_wide, their_wide = our_outputs(stored, ids, ids), their_outputs(model, ids, ids)
    pairs = {
        "in_float64": (our_wide, their_wide),
        "in_float32": (ours, theirs),
        "our_rounding": (ours, their_wide),
        "their_rounding": (theirs, their_wide),
    }
    for key in ours:
        assert our_wide[key].dtype == their_wide[key].dtype == np.float64
        gaps = {name: float(np.abs(a[key] - b[key]).max()) for name, (a, b) in pairs.items()}
        yield {"of": key, "largest": float(np.abs(their_wide[key]).max()), **gaps}


def main() -> int:
    passed = True
    for name in sys.argv[1:] or MODELS:
        for row in compare(open_stored(f"hf:{name}"), name):
            print(json.dumps({"model": name, **row}), flush=True)
            passed &= row["in_float64"] <= TOLERANCE
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
