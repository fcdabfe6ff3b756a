"""Everything that is checked or computed before a run writes anything."""

import logging
from typing import Any

from ml_collections import ConfigDict

from lm import training
from lm.config.specs import plain
from lm.experiment.configs import base_config
from lm.experiment.directory import RunDirectory
from lm.experiment.loading import open_origin
from lm.experiment.preparing.adaptation import check_adaptation
from lm.experiment.preparing.assembly import check_sizes, planned_steps, stepper_for
from lm.experiment.problems.protocol import Descent, Prepared, Problem, Start
from lm.layers.weights import unpacked
from lm.training.feed import batch_shapes
from lm.training.history import require_within
from lm.training.manifest import require_same_layout
from lm.training.trees import count, named

_log = logging.getLogger(__name__)


def prepare(problem: Problem, config: ConfigDict, data: Any, directory: RunDirectory) -> Prepared:
    """The problem's plan, checked against the run so far. It settles `train.steps`."""
    directory.check(plain(config), data.digests, plain(base_config()))
    check_sizes(config)
    manifests = training.Checkpoints(directory.path).manifests()
    start = _start(config, directory, has_weights=bool(manifests))
    prepared = problem.prepare(config, data, start)
    descent = prepared.plan
    check_adaptation(config, descent.task if isinstance(descent, Descent) else None)
    if not isinstance(descent, Descent):
        return prepared

    stepper = stepper_for(config, descent.task, batch_shapes(descent.batches), 1, descent.trainable)
    descent = descent._replace(task=stepper.task, trainable=stepper.trainable)
    params = stepper.abstract_state.params
    config.train.steps = planned_steps(config, descent.steps_per_epoch, count(params))
    wanted = named({"params": params})
    if descent.params is not None:
        descent = descent._replace(params=unpacked(descent.params))
        given = named({"params": descent.params})
        layouts = {name: [list(x.shape), "float32"] for name, x in given.items()}
        shared = {name: x for name, x in wanted.items() if name in given or _in_body(name, given)}
        require_same_layout(layouts, shared, config.init or "The starting point")
    for step, manifest in manifests.items():
        saved = {name: x for name, x in manifest["arrays"].items() if name.startswith("params/")}
        require_same_layout(saved, wanted, f"The checkpoint of step {step}")
        require_within(step, config.train.steps, directory.path)
    return prepared._replace(plan=descent)


def _start(config: ConfigDict, directory: RunDirectory, has_weights: bool) -> Start:
    origin = None
    if config.init and not has_weights:
        _log.info("The model, its weights and its tokenizer are those of %s.", config.init)
        origin = open_origin(config.init, trust_code=False)  # Its code is run as config's.
    if tokenizer := directory.saved_tokenizer():
        return Start(tokenizer, directory.read()["facts"], origin)
    return Start(origin.tokenizer, origin.facts, origin) if origin else Start(None, {}, None)


def _in_body(name: str, given: dict[str, Any]) -> bool:
    """A stack is started whole: a layer that the origin lacks is a mistake in the config."""
    prefix, stack, _ = name.partition("/stack/layer_")
    return bool(stack) and any(n.startswith(prefix + stack) for n in given)
