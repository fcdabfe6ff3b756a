"""Scoring, sampling, calibration and mixing, written once for every `LanguageModel`."""

from lm.inference.ablation import Ablation, ablate_context
from lm.inference.calibration import Calibration, Tempered, calibrate, tempered
from lm.inference.choosing.choice import Choice, choice_accuracy, choose
from lm.inference.choosing.continuations import score_continuations
from lm.inference.choosing.correction import Correcting, Correction, correct
from lm.inference.choosing.prompting import Reasoning, choose_by_vote, with_examples
from lm.inference.decoding.beams import beam_search
from lm.inference.decoding.chat import Chat
from lm.inference.decoding.generation import Completion, complete, generate, stream
from lm.inference.decoding.sampling import sample, sampling_distribution
from lm.inference.decoding.search import Hypothesis
from lm.inference.decoding.settings import Decoding
from lm.inference.kinds.search import Index
from lm.inference.kinds.word_vectors import WordVectors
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
    "Choice",
    "Completion",
    "Correcting",
    "Correction",
    "Decoding",
    "Evaluation",
    "Hypothesis",
    "Index",
    "LanguageModel",
    "Mixture",
    "Reasoning",
    "Scored",
    "Sliding",
    "Tempered",
    "TextModel",
    "Word",
    "WordVectors",
    "ablate_context",
    "beam_search",
    "calibrate",
    "choice_accuracy",
    "choose",
    "choose_by_vote",
    "complete",
    "correct",
    "evaluate",
    "fit_mixture_weights",
    "generate",
    "mixture_of",
    "sample",
    "sampling_distribution",
    "score",
    "score_continuations",
    "score_documents",
    "score_sequences",
    "score_words",
    "stream",
    "tempered",
    "unlimited",
    "with_examples",
]
