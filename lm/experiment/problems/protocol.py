"""What `lm.train` and `lm.load` ask of a kind of experiment."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Protocol, TypeVar

from etils import epath
from ml_collections import ConfigDict

from lm.experiment.stored import Stored, Tree
from lm.text import Tokenizer

if TYPE_CHECKING:  # A model that is not a network loads without jax.
    from lm.training import Batches, FiniteBatches, Task


class Data(Protocol):
    @property
    def digests(self) -> dict[str, str]:
        """A hash of the content of `train`, of `valid`, and of any other part."""


class _Digested(Protocol):
    @property
    def digest(self) -> str: ...


Part = TypeVar("Part", bound=_Digested)


class Splits(NamedTuple, Generic[Part]):
    """The `Data` of a problem that holds its examples in memory."""

    train: Part
    valid: Part

    @property
    def digests(self) -> dict[str, str]:
        return {"train": self.train.digest, "valid": self.valid.digest}


class Start(NamedTuple):
    """The tokenizer and facts are the run's own if it has begun, or else those of `init`."""

    tokenizer: Tokenizer | None
    facts: dict[str, Any]
    origin: Stored | None  # The model that `init` names, until the run has a checkpoint.


class Descent(NamedTuple):
    """Work for the trainer."""

    task: "Task"
    batches: "Batches"
    valid: "FiniteBatches | None"
    steps_per_epoch: float
    params: Tree = None  # Any part of the task's parameters to start from.
    trainable: Callable[[str], bool] | None = None


class Savable(Protocol):
    def save(self, directory: epath.Path) -> None: ...


class Fit(NamedTuple):
    """A finished model. Fitting is quick, so a resume simply repeats it."""

    model: Savable
    figures: dict[str, float]  # Its row of metrics, such as `valid_loss`.


class Prepared(NamedTuple):
    tokenizer: Tokenizer | None
    facts: dict[str, Any]  # JSON that is kept with the run.
    plan: Descent | Fit


class Summary(NamedTuple):
    """What `lm train` prints at its end."""

    caption: str
    figures: dict[str, Any]
    command: str  # To try next, less `lm` and `--model`, as in `predict --input=FILE`.
    sample: str | None = None


class Problem(Protocol):
    """It writes nothing to the run. It may also have `adopt(config, origin)`, which `load_config`
    calls once `config.model` has become that of `init`, and before it applies the overrides.
    """

    def open(self, config: ConfigDict) -> Any:
        """Checks the settings and reads the `Data`. It may settle keys, such as a field's name."""

    def prepare(self, config: ConfigDict, data: Any, start: Start) -> Prepared:
        """The same in every process, and at every resume."""

    def restore(self, stored: Stored) -> Any:
        """What `lm.load` gives: something with a `kind`, a `name` and a count of `parameters`."""

    def summary(self, model: Any, data: Any) -> Summary: ...
