"""Scores of translations, and plots."""

from nmt_jax.evaluation.metrics import evaluate
from nmt_jax.evaluation.overlap import gleu

__all__ = ["evaluate", "gleu"]
