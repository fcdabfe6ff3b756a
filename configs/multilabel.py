"""Any number of labels for each text: `--config=multilabel[:NAME] --config.data.train=FILE`.

With no name it is a linear model that tunes itself or, with `--config.init=M`, that network.
"""

from ml_collections import ConfigDict

from lm.classical.classifiers import fit_multilabel
from lm.config import spec
from lm.configs import classify
from lm.kinds.classifier import MultiLabelling
from lm.tasks import MarkLabels


def get_config(name: str = "") -> ConfigDict:
    return classify.for_targets(name, MultiLabelling, MarkLabels, {"": spec(fit_multilabel)}, "f1")
