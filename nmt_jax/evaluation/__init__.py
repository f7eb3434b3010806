"""Scores of translations, and plots."""

from nmt_jax.evaluation.metrics import evaluate

__all__ = ["evaluate"]
