"""Scoring, sampling, calibration and mixing, written once for every `LanguageModel`."""

from lm.inference.ablation import Ablation, ablate_context
from lm.inference.calibration import Calibration, Tempered, calibrate, tempered
from lm.inference.decoding.beams import beam_search
from lm.inference.decoding.chat import Chat
from lm.inference.decoding.generation import Completion, complete, generate, stream
from lm.inference.decoding.sampling import sample, sampling_distribution
from lm.inference.decoding.search import Hypothesis
from lm.inference.decoding.settings import Decoding
from lm.inference.mixture import Mixture, fit_mixture_weights, mixture_of
from lm.inference.protocol import LanguageModel
from lm.inference.scoring import Evaluation, Scored, evaluate, score, score_documents
from lm.inference.sliding import Sliding, score_sequences, unlimited
from lm.inference.surprisal import Word, score_words
from lm.inference.text_model import TextModel

__all__ = [
    "Ablation",
    "Calibration",
    "Chat",
    "Completion",
    "Decoding",
    "Evaluation",
    "Hypothesis",
    "LanguageModel",
    "Mixture",
    "Scored",
    "Sliding",
    "Tempered",
    "TextModel",
    "Word",
    "ablate_context",
    "beam_search",
    "calibrate",
    "complete",
    "evaluate",
    "fit_mixture_weights",
    "generate",
    "mixture_of",
    "sample",
    "sampling_distribution",
    "score",
    "score_documents",
    "score_sequences",
    "score_words",
    "stream",
    "tempered",
    "unlimited",
]
