"""Grids of runs over several seeds, and their report."""

from nmt_jax.ablation.study import Study, ablate

__all__ = ["Study", "ablate"]
