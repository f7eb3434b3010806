"""The networks, as Flax modules on arrays."""

from nmt_jax.models import cs224n, gnmt, rnmt_plus  # noqa: F401 (importing them registers their names)
from nmt_jax.models.config import ModelConfig, register_architecture
from nmt_jax.models.cs224n import InputFeedingCell
from nmt_jax.models.layers.attention import (
    AdditiveAttention,
    Attention,
    Memory,
    MultiplicativeAttention,
    NormalizedAttention,
    register_attention,
)
from nmt_jax.models.layers.cells import LSTM, Cell, register_cell
from nmt_jax.models.layers.dropout import Dropout
from nmt_jax.models.layers.encoders import Encoder
from nmt_jax.models.layers.gru import GRU
from nmt_jax.models.layers.linear import Layer
from nmt_jax.models.layers.roles import Role
from nmt_jax.models.protocol import Model
from nmt_jax.models.seq2seq import Seq2Seq
from nmt_jax.models.weights import build_model, initialize, weight_roles

__all__ = [
    "GRU",
    "LSTM",
    "AdditiveAttention",
    "Attention",
    "Cell",
    "Dropout",
    "Encoder",
    "InputFeedingCell",
    "Layer",
    "Memory",
    "Model",
    "ModelConfig",
    "MultiplicativeAttention",
    "NormalizedAttention",
    "Role",
    "Seq2Seq",
    "build_model",
    "initialize",
    "register_architecture",
    "register_attention",
    "register_cell",
    "weight_roles",
]
