"""Many runs and a verdict. `lm.sweep` runs one, and `read_sweep` reads it back without jax."""

from lm.experiment.sweeps.directory import is_sweep
from lm.experiment.sweeps.plan import Ladder, Sweep
from lm.experiment.sweeps.table import Table, read_sweep

__all__ = ["Ladder", "Sweep", "Table", "is_sweep", "read_sweep"]
