# The public API. `__init__.py` reads these imports, and makes each on first use.

from .experiment.answering import answer
from .experiment.comparing import compare, comparison_table
from .experiment.configs import load_config
from .experiment.convert import export, mix, quantize, save
from .experiment.dry_run import dry_run
from .experiment.reports.page import report
from .experiment.reports.ranking import runs
from .experiment.run import train
from .experiment.sweeps.runner import sweep
from .experiment.use import evaluate, predict
from .inference import choose, correct, generate, score
from .saved.loading import load
from .saved.retrievers import search
from .serving.server import serve

__version__: str
__all__ = [
    "answer",
    "choose",
    "compare",
    "comparison_table",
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
    "runs",
    "save",
    "score",
    "search",
    "serve",
    "sweep",
    "train",
]
