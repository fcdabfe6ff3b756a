"""Scoring, sampling, calibration and mixing, written once for every `LanguageModel`."""

from lm.inference.ablation import ablate_context
from lm.inference.calibration import calibrate, tempered
from lm.inference.choosing import (
    Reasoning,
    choice_accuracy,
    choose,
    choose_by_vote,
    group_accuracy,
    label_scores,
    with_examples,
)
from lm.inference.continuations import score_continuations
from lm.inference.correction import Correcting, correct
from lm.inference.decoding.beams import beam_search
from lm.inference.decoding.chat import Chat
from lm.inference.decoding.generation import complete, generate, stream
from lm.inference.decoding.sampling import sample, sampling_distribution
from lm.inference.decoding.search import Decoding
from lm.inference.decoding.speculation import with_draft
from lm.inference.index import Index
from lm.inference.mixture import fit_mixture_weights, mixture_of
from lm.inference.protocol import LanguageModel, put_rows, take_rows
from lm.inference.scoring import evaluate, score, score_words
from lm.inference.surprisal import word_surprisals
from lm.inference.text_model import TextModel
from lm.inference.vectors import WordVectors

__all__ = [
    "Chat",
    "Correcting",
    "Decoding",
    "Index",
    "LanguageModel",
    "Reasoning",
    "TextModel",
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
    "group_accuracy",
    "label_scores",
    "mixture_of",
    "put_rows",
    "sample",
    "sampling_distribution",
    "score",
    "score_continuations",
    "score_words",
    "stream",
    "take_rows",
    "tempered",
    "with_draft",
    "with_examples",
    "word_surprisals",
]
