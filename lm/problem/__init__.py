"""What every kind of model shares. A kind of your own implements `Problem` and `Model`."""

from lm.problem.protocol import Fitted, Model, Plan, Problem, Setup, Splits, Start, Summary

__all__ = ["Fitted", "Model", "Plan", "Problem", "Setup", "Splits", "Start", "Summary"]
