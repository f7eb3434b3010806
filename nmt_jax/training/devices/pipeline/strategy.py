"""The training strategy that spreads each replica of a deep stack over several devices."""

import math
from typing import Any, cast

from nmt_jax.errors import UserError
from nmt_jax.models import Model
from nmt_jax.training.devices.data_parallel import DataParallel
from nmt_jax.training.devices.pipeline.layout import Layout
from nmt_jax.training.devices.pipeline.model import StagedModel
from nmt_jax.training.objectives.likelihood import MaximumLikelihood
from nmt_jax.training.objectives.protocol import ObjectiveConfig
from nmt_jax.training.updates.optimizers import Optimizer


def check_stages(stages: int, devices: int) -> None:
    """A replica's stages share a host, so that each host can read the whole state."""
    if devices % stages:
        choices = ", ".join(str(n) for n in range(1, devices + 1) if devices % n == 0)
        raise UserError(
            f"--train.model_parallel={stages} does not divide the number of devices on a host, "
            f"which is {devices}. It can be: {choices}."
        )


class Pipelined(DataParallel):
    """Replicas of `stages` devices each. Its updates are those of one device.

    A replica's rows pass up the stages in `pieces` parts. Each of its devices also has rows of its
    own, for the layers that all of them hold.
    """

    def __init__(
        self,
        model: Model,
        objective: ObjectiveConfig,
        optimizer: Optimizer,
        *,
        stages: int,
        pieces: int | None = None,
        **options: Any,
    ) -> None:
        staged = StagedModel(Layout(model, stages), pieces or 2 * stages)
        likelihood = MaximumLikelihood(cast(Model, staged), config=objective)
        super().__init__(likelihood, optimizer, layout=staged.layout, **options)
        self._whole_pieces = math.lcm(stages, staged.pieces) // stages

    def _multiple_for(self, rows: int) -> int:
        return math.lcm(self._whole_pieces, super()._multiple_for(rows))
