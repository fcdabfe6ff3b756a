"""Scoring, sampling, calibration and mixing, written once for every `LanguageModel`."""

from lm.inference.ablation import Ablation, ablate_context
from lm.inference.calibration import Calibration, Tempered, calibrate, tempered
from lm.inference.mixture import Mixture, fit_mixture_weights, mixture_of
from lm.inference.protocol import LanguageModel
from lm.inference.sampling import generate, sampling_distribution
from lm.inference.scoring import Evaluation, Scored, evaluate, score, score_documents
from lm.inference.sliding import Sliding, score_sequences, unlimited
from lm.inference.surprisal import Word, score_words
from lm.inference.text_model import TextModel

__all__ = [
    "Ablation",
    "Calibration",
    "Evaluation",
    "LanguageModel",
    "Mixture",
    "Scored",
    "Sliding",
    "Tempered",
    "TextModel",
    "Word",
    "ablate_context",
    "calibrate",
    "evaluate",
    "fit_mixture_weights",
    "generate",
    "mixture_of",
    "sampling_distribution",
    "score",
    "score_documents",
    "score_sequences",
    "score_words",
    "tempered",
    "unlimited",
]
