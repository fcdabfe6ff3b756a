"""What every kind of model shares. A kind of your own implements `Problem` and `Model`."""

from lm.problem.protocol import Fitted, Model, Plan, Problem, Setup, Splits, Start, Summary
from lm.problem.splits import split

__all__ = ["Fitted", "Model", "Plan", "Problem", "Setup", "Splits", "Start", "Summary", "split"]
