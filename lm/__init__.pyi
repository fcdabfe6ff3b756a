# The public API. `__init__.py` reads these imports, and makes each on first use.

from .experiment.comparing.compare import compare
from .experiment.configs import load_config
from .experiment.converting.export import export
from .experiment.converting.quantize import quantize
from .experiment.dry_run import dry_run
from .experiment.loading import load
from .experiment.mixing import mix
from .experiment.reports.page import report
from .experiment.runs import train
from .experiment.sweeps.runner import sweep
from .experiment.use import evaluate, predict
from .inference import choose, correct, generate, score

__version__: str
__all__ = [
    "choose",
    "compare",
    "correct",
    "dry_run",
    "evaluate",
    "export",
    "generate",
    "load",
    "load_config",
    "mix",
    "predict",
    "quantize",
    "report",
    "score",
    "sweep",
    "train",
]
