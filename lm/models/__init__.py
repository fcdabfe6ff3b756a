"""Neural networks made from the block stack."""

from lm.models.biaffine import BiaffineHead
from lm.models.encoder_decoder import EncoderDecoder, Rereader
from lm.models.encoders import ELMo, SpellingEncoder
from lm.models.heads import CRFHead, Headed, SentenceHead, SpanHead, TokenHead, VocabularyHead
from lm.models.likelihood import token_logprobs
from lm.models.networks import Decoder, Encoder
from lm.models.neural_lm import NeuralLM

__all__ = [
    "BiaffineHead",
    "CRFHead",
    "Decoder",
    "ELMo",
    "Encoder",
    "EncoderDecoder",
    "Headed",
    "NeuralLM",
    "Rereader",
    "SentenceHead",
    "SpanHead",
    "SpellingEncoder",
    "TokenHead",
    "VocabularyHead",
    "token_logprobs",
]
