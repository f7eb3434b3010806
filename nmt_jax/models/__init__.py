"""The networks, as Flax modules on arrays."""

from nmt_jax.models import cs224n, gnmt  # noqa: F401 (importing them registers their names)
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
from nmt_jax.models.seq2seq import (
    ModelConfig,
    Seq2Seq,
    build_model,
    initialize,
    register_architecture,
)

__all__ = [
    "LSTM",
    "AdditiveAttention",
    "Attention",
    "Cell",
    "Dropout",
    "Encoder",
    "InputFeedingCell",
    "Memory",
    "ModelConfig",
    "MultiplicativeAttention",
    "NormalizedAttention",
    "Seq2Seq",
    "build_model",
    "initialize",
    "register_architecture",
    "register_attention",
    "register_cell",
]
