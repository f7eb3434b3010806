"""Training, from a configuration to a scored model."""

from nmt_jax.training.config import RunConfig
from nmt_jax.training.objectives import MaximumLikelihood, Totals
from nmt_jax.training.run import train

__all__ = ["MaximumLikelihood", "RunConfig", "Totals", "train"]
