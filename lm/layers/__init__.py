"""Mixers, position encodings, and the blocks that stack them."""

from lm.layers.attention import Attention, CrossAttention
from lm.layers.context import Context, Mixer, State
from lm.layers.convolution import Convolution, Window
from lm.layers.experts import Experts
from lm.layers.linear import GatedDeltaNet, Mamba2
from lm.layers.pointwise import MLP
from lm.layers.positions import Buckets, Learned, Positions, Rotary, Shaw, Sinusoidal, YaRN
from lm.layers.recurrent import LSTM, RNN, AttentiveLSTM, Bidirectional
from lm.layers.sparse import LocalAttention, StridedAttention, TopKBlockAttention
from lm.layers.stack import Block, Downsample, Stack
from lm.layers.weights import parameter
from lm.roles import Role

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
    "Experts",
    "GatedDeltaNet",
    "Learned",
    "LocalAttention",
    "Mamba2",
    "Mixer",
    "Positions",
    "Role",
    "Rotary",
    "Shaw",
    "Sinusoidal",
    "Stack",
    "State",
    "StridedAttention",
    "TopKBlockAttention",
    "Window",
    "YaRN",
    "parameter",
]
