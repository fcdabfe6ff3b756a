"""Any model at rest: a run, a folder in Hugging Face's layout, or a quantized one."""

import dataclasses
import functools
import hashlib
import json
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from etils import epath
from ml_collections import ConfigDict

from lm import storage
from lm.config import build
from lm.config.names import resolve
from lm.config.specs import wanted
from lm.errors import UserError, require
from lm.experiment.placement import Placement
from lm.text import Tokenizer

Tree = Any


@dataclasses.dataclass(frozen=True, eq=False)
class Stored:
    """Its `config` is plain, and holds at least `problem`, `model`, `head` and `data`."""

    name: str
    config: dict[str, Any]
    tokenizer: Tokenizer | None
    facts: dict[str, Any]  # What its problem learned from the data, such as the labels.
    read_params: Callable[[], Tree] | None = None  # For a network.
    fitted: epath.Path | None = None  # Otherwise, where the model saved itself.
    code: epath.Path | None = None  # The user's files that `config` names.
    placement: Placement = dataclasses.field(default=Placement(), kw_only=True)

    @functools.cached_property
    def params(self) -> Tree:
        """On the host. A leaf needs only `shape`, `dtype` and slicing, so it may still be on disk.

        A matrix may be a `Weight`.
        """
        if self.read_params is None:
            raise UserError(f"{self.name} is not a neural network, and this needs one.")
        return self.read_params()

    @property
    def body_params(self) -> Tree:
        """Those of `config["model"]`, without any head or a language model's output layer."""
        return _without(self.params.get("body", self.params), ("unembedding", "output_bias"))

    @property
    def parameters(self) -> int:
        import jax

        from lm.layers.weights import Weight

        leaves = jax.tree.leaves(self.params, lambda x: isinstance(x, Weight))
        full = (jax.eval_shape(type(x).full, x) if isinstance(x, Weight) else x for x in leaves)
        return sum(math.prod(x.shape) for x in full)

    @property
    def digest(self) -> str:
        """A hash of what it has learned."""
        digest = hashlib.sha256(json.dumps(self.facts, sort_keys=True).encode())
        if self.fitted:
            for file in sorted(storage.files_under(self.fitted)):
                digest.update(file.read_bytes())
        else:
            import jax

            for leaf in jax.tree.leaves(self.params):
                digest.update(np.asarray(leaf).tobytes())
        return digest.hexdigest()

    def shares_problem(self, config: ConfigDict) -> bool:
        return bool(self.config["problem"]["call"] == config.problem.call)

    def params_for(self, problem: str) -> Tree:
        """What a network with that problem's head starts from: the head too, if it is one."""
        return self.params if self.made_by(problem) else {"body": self.body_params}

    def restore(self) -> Any:
        """The model, ready for use."""
        return build(self.config["problem"]).restore(self)

    def made_by(self, problem: str) -> bool:
        """Whether its problem is the one of that name in `lm.experiment.problems`."""
        return bool(self.config["problem"]["call"] == f"lm.experiment.problems.{problem}")

    def device_params(self) -> Tree:
        """`params` where, and in the precision that, `placement` says."""
        return self._placed

    @functools.cached_property
    def _placed(self) -> Tree:
        return self.placement.put(self.params)

    def network(self) -> Any:
        """Its `dtype` is the placement's, whatever it was trained in."""
        assert self.tokenizer is not None, "a network has a tokenizer"
        require(is_neural(self.config), f"{self.name} is not a neural network, and this needs one.")
        network = build_network(self.config, self.tokenizer.vocab_size)
        return network.clone(dtype=self.placement.dtype) if hasattr(network, "dtype") else network


def build_network(config: ConfigDict | Mapping[str, Any], vocab_size: int) -> Any:
    """`config.model`. One that was imported has a vocabulary size and a context of its own."""
    sizes = {"vocab_size": vocab_size, "context": config["data"]["context"]}
    return build(config["model"], **wanted(config["model"], **sizes))


def trainable_network(config: ConfigDict, vocab_size: int) -> Any:
    """`build_network`, if it can read rows of `data.context` tokens."""
    network, context = build_network(config, vocab_size), config.data.context
    require(
        context <= network.context,
        f"data.context is {context}, and this model reads at most {network.context} tokens.",
    )
    return network


def is_neural(config: ConfigDict | Mapping[str, Any]) -> bool:
    """Otherwise `model` names a function that counts or fits, such as `fit_ngram`."""
    return hasattr(resolve(config["model"]["call"]), "init_with_output")


def _without(params: Tree, names: tuple[str, ...]) -> Tree:
    if not isinstance(params, Mapping):
        return params
    return {name: _without(x, names) for name, x in params.items() if name not in names}
