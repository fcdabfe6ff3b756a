"""A number for each text: `--config=regress[:NAME] --config.data.train=FILE`.

With no name it is a linear model that tunes itself or, with `--config.init=M`, that network.
"""

from ml_collections import ConfigDict

from lm.classical.classifiers import fit_ridge
from lm.config import spec
from lm.configs import classify
from lm.kinds.classifier import Regression
from lm.tasks import Regress


def get_config(name: str = "") -> ConfigDict:
    return classify.for_targets(name, Regression, Regress, {"": spec(fit_ridge)}, "loss")
