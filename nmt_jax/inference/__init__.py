"""Trained models on batches of token ids: the compiled search and scoring, and their shapes."""

from nmt_jax.inference.programs import model_step, start_search  # noqa: F401
from nmt_jax.inference.runner import Demand, Inference  # noqa: F401
