"""Training, from a configuration to a scored model."""

from nmt_jax.training.averaging import average_checkpoints
from nmt_jax.training.config import RunConfig
from nmt_jax.training.objectives import MaximumLikelihood, ObjectiveConfig, Totals
from nmt_jax.training.reinforcement import MixedObjective
from nmt_jax.training.rewards import register_reward
from nmt_jax.training.run import train

__all__ = [
    "MaximumLikelihood",
    "MixedObjective",
    "ObjectiveConfig",
    "RunConfig",
    "Totals",
    "average_checkpoints",
    "register_reward",
    "train",
]
