"""Search and sampling on arrays, over any model that can take a step."""

from nmt_jax.decoding.beam import beam_search
from nmt_jax.decoding.config import DecodeConfig
from nmt_jax.decoding.ensembles import ensemble
from nmt_jax.decoding.protocol import Hypotheses
from nmt_jax.decoding.sampling import sample

__all__ = ["DecodeConfig", "Hypotheses", "beam_search", "ensemble", "sample"]
