"""Ways to train any network other than in full."""

import fnmatch
from typing import Any

from ml_collections import ConfigDict

from lm.experiment.problems.protocol import Descent
from lm.experiment.stored import Tree


def adapted(config: ConfigDict, descent: Descent) -> Descent:
    """`descent` with the parameters that match a pattern of `config.freeze` held still."""
    patterns = [pattern.strip() for pattern in config.freeze.split(",") if pattern.strip()]
    if not patterns:
        return descent
    learns = descent.trainable or (lambda name: True)
    return descent._replace(
        trainable=lambda name: learns(name) and not any(fnmatch.fnmatch(name, p) for p in patterns)
    )


def model_params(config: dict[str, Any], params: Tree) -> Tree:
    """The model's own parameters, from those of a checkpoint."""
    return params
