"""Whether a run will fit, and how long it will take."""

from nmt_jax.planning.estimate import plan

__all__ = ["plan"]
