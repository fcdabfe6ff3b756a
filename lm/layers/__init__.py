"""Mixers, position encodings, and the blocks that stack them."""

from lm.layers.attention import Attention, CrossAttention
from lm.layers.attentive import AttentiveLSTM
from lm.layers.context import Context, Mixer, State
from lm.layers.convolution import Convolution, Window
from lm.layers.pointwise import MLP
from lm.layers.positions import Buckets, Learned, Positions, Rotary, Shaw, Sinusoidal
from lm.layers.recurrent import LSTM, RNN, Bidirectional
from lm.layers.sparse import LocalAttention, StridedAttention, TopKBlockAttention
from lm.layers.stack import Block, Downsample, Stack

__all__ = [
    "LSTM",
    "MLP",
    "RNN",
    "Attention",
    "AttentiveLSTM",
    "Bidirectional",
    "Block",
    "Buckets",
    "Context",
    "Convolution",
    "CrossAttention",
    "Downsample",
    "Learned",
    "LocalAttention",
    "Mixer",
    "Positions",
    "Rotary",
    "Shaw",
    "Sinusoidal",
    "Stack",
    "State",
    "StridedAttention",
    "TopKBlockAttention",
    "Window",
]
