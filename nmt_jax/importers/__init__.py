"""Other tools' checkpoints, as bundles."""

from nmt_jax.importers.cs224n import import_cs224n

__all__ = ["import_cs224n"]
