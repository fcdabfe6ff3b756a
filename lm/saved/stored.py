"""Any model at rest: a run, a folder in Hugging Face's layout, or a quantized one."""

import dataclasses
import functools
import hashlib
import json
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from etils import epath
from ml_collections import ConfigDict

from lm import storage
from lm.config import build
from lm.config.names import name_of, resolve
from lm.config.specs import wanted
from lm.config.trust import is_part
from lm.errors import UserError, require
from lm.saved.placement import Placement
from lm.text import Tokenizer

Tree = Any

DATA_DEFAULTS = {  # The section `data` of every config.
    **dict.fromkeys(("train", "valid", "train_targets", "valid_targets", "unlabelled"), ""),
    "mix": "",
    "weights": "",
    "hub_tokens": 0,  # To fetch shards for. 0 is as many as `train.steps` take, and -1 is all.
    "split": "auto",
    "markers": "auto",
    "group_copies": True,
    "limit": 0,
    "folds": 0,
    "text_field": "",
    "label_field": "",
    "encoding": "",
    "former_reading": "",  # How a run of release 0.1 read its tables, if not as they are now.
    "context": 128,
    "carry": False,
    "buckets": False,
}


@dataclasses.dataclass(frozen=True, eq=False)
class Stored:
    """Its `config` is plain, and holds at least `problem`, `model`, `head` and `data`."""

    name: str
    config: dict[str, Any]
    tokenizer: Tokenizer | None
    facts: dict[str, Any]  # What its problem learned from the data, such as the labels.
    read_params: Callable[[], Tree] | None = None  # For a network.
    fitted: epath.Path | None = None  # Otherwise, where the model saved itself.
    placement: Placement = dataclasses.field(default=Placement(), kw_only=True)
    commit: str = dataclasses.field(default="", kw_only=True)  # Of a model on the Hub.

    @functools.cached_property
    def params(self) -> Tree:
        """On the host. A leaf needs only `shape`, `dtype` and slicing, so it may still be on disk.

        A matrix may be a `Weight`.
        """
        if self.read_params is None:
            raise UserError(f"{self.name} is not a neural network, and this needs one.")
        return self.read_params()

    @property
    def parts(self) -> list[Any]:
        """The specs that loading it builds."""
        return [self.config[key] for key in ("problem", "model", "head")]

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

    @property
    def is_network(self) -> bool:
        """Whether `model` is a Linen module. It runs none of the model's own code to tell."""
        own = is_part(self.config["model"]["call"])
        return self.fitted is None and (not own or is_neural(self.config))

    def made_by(self, problem: Any) -> bool:
        """Whether its own problem is of the same class as this one, or among its `stages`."""
        names = name_of(type(problem)), *getattr(problem, "stages", ())
        return self.config["problem"]["call"] in names

    def params_for(self, problem: Any) -> Tree:
        """What that problem's network starts from: the head too, if it made this one."""
        return self.params if self.made_by(problem) else {"body": self.body_params}

    def context_within(self, limit: int) -> int:
        return int(min(limit, self.config["data"]["context"]))

    def problem(self) -> Any:
        return build(self.config["problem"])

    def load(self) -> Any:
        """The model, ready for use."""
        return self.problem().load(self)

    def device_params(self) -> Tree:
        """`params` where, and in the precision that, `placement` says."""
        return self._placed

    @functools.cached_property
    def _placed(self) -> Tree:
        return self.placement.put(self.params, self.facts.get("roles"))

    def network(self) -> Any:
        """Its `dtype` is the placement's, whatever it was trained in."""
        assert self.tokenizer is not None, "a network has a tokenizer"
        model, context = self.config["model"], self.config["data"]["context"]
        is_class = isinstance(resolve(model["call"]), type)  # A function that fits is never called.
        require(is_class, f"{self.name} is not a neural network, and this needs one.")
        network = build_network(model, self.tokenizer.vocab_size, context)
        return network.clone(dtype=self.placement.dtype) if hasattr(network, "dtype") else network


class Contents(NamedTuple):
    """What is stored of a model that is in memory, so that its `problem` can load it again."""

    problem: Any
    tokenizer: Tokenizer | None
    data: dict[str, Any]  # Those of `DATA_DEFAULTS` that say how it reads.
    facts: Mapping[str, Any] = {}
    network: Any = None  # The body, if it has a `head`.
    head: Any = None
    params: Tree = None
    fitted: Any = None  # In their place, something that can `save` itself,
    fitted_by: Callable[..., Any] | None = None  # and the function that gives such.

    def with_head(self, headed: Any, params: Tree) -> "Contents":
        return self._replace(network=headed.body, head=headed.head, params=params)


def build_network(model: ConfigDict | Mapping[str, Any], vocab_size: int, context: int) -> Any:
    """One that was imported has a vocabulary size and a context of its own."""
    return build(model, **wanted(model, vocab_size=vocab_size, context=context))


def is_neural(config: ConfigDict | Mapping[str, Any]) -> bool:
    """Otherwise `model` names a function that counts or fits, such as `fit_ngram`."""
    return hasattr(resolve(config["model"]["call"]), "init_with_output")


def _without(params: Tree, names: tuple[str, ...]) -> Tree:
    if not isinstance(params, Mapping):
        return params
    return {name: _without(x, names) for name, x in params.items() if name not in names}
