"""Training, from a configuration to a scored model."""

from nmt_jax.training.callbacks import Moment
from nmt_jax.training.config import RunConfig
from nmt_jax.training.objectives.likelihood import MaximumLikelihood
from nmt_jax.training.objectives.protocol import ObjectiveConfig, Totals, register_objective
from nmt_jax.training.objectives.reinforcement import MixedObjective
from nmt_jax.training.objectives.rewards import register_reward
from nmt_jax.training.objectives.risk import RiskObjective
from nmt_jax.training.run import train
from nmt_jax.training.updates.averaging import average_checkpoints
from nmt_jax.training.updates.optimizers import register_optimizer
from nmt_jax.training.updates.schedules import register_schedule

__all__ = [
    "MaximumLikelihood",
    "MixedObjective",
    "Moment",
    "ObjectiveConfig",
    "RiskObjective",
    "RunConfig",
    "Totals",
    "average_checkpoints",
    "register_objective",
    "register_optimizer",
    "register_reward",
    "register_schedule",
    "train",
]
