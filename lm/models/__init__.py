"""Neural networks made from the block stack."""

from lm.models.encoder_decoder import EncoderDecoder
from lm.models.heads import Headed, SentenceHead, TokenHead, VocabularyHead
from lm.models.networks import Decoder, Encoder
from lm.models.neural_lm import NeuralLM

__all__ = [
    "Decoder",
    "Encoder",
    "EncoderDecoder",
    "Headed",
    "NeuralLM",
    "SentenceHead",
    "TokenHead",
    "VocabularyHead",
]
