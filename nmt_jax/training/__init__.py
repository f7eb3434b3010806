"""Training, from a configuration to a scored model."""

from nmt_jax.training.config import RunConfig
from nmt_jax.training.objectives.likelihood import MaximumLikelihood, ObjectiveConfig, Totals
from nmt_jax.training.objectives.reinforcement import MixedObjective
from nmt_jax.training.objectives.rewards import register_reward
from nmt_jax.training.run import train
from nmt_jax.training.updates.averaging import average_checkpoints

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
