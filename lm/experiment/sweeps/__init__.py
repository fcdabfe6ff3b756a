"""Many runs and a verdict. `lm.sweep` runs one, and `read_sweep` reads it back without jax."""

from lm.experiment.sweeps.directory import Outcome, is_sweep
from lm.experiment.sweeps.plan import Ladder, Sweep
from lm.experiment.sweeps.table import Table, VariantResult, read_sweep

__all__ = ["Ladder", "Outcome", "Sweep", "Table", "VariantResult", "is_sweep", "read_sweep"]
