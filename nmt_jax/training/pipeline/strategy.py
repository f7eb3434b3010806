"""The training strategy that spreads each replica of GNMT over several devices."""

import math
from collections.abc import Sequence
from typing import Any, cast

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, PyTree

from nmt_jax.errors import UserError
from nmt_jax.models import Seq2Seq
from nmt_jax.models.seq2seq import Variables
from nmt_jax.training import gradients
from nmt_jax.training.objectives import MaximumLikelihood, ObjectiveConfig, Totals
from nmt_jax.training.optimizers import Optimizer, TrainState
from nmt_jax.training.pipeline.layout import REPLICA, STAGE, Layout
from nmt_jax.training.pipeline.model import StagedModel

_BY_DEVICE = PartitionSpec((REPLICA, STAGE))


def check_stages(stages: int, devices: int) -> None:
    """A replica's stages share a host, so that each host can read the whole state."""
    if devices % stages:
        choices = ", ".join(str(n) for n in range(1, devices + 1) if devices % n == 0)
        raise UserError(
            f"--train.model_parallel={stages} does not divide the number of devices on a host, "
            f"which is {devices}. It can be: {choices}."
        )


class Pipelined:
    """Replicas of `stages` devices each. Its updates are those of `DataParallel`.

    A replica's rows pass up the stages in `pieces` parts. Each of its devices also has rows of its
    own, for the layers that all of them hold.
    """

    def __init__(
        self,
        model: Seq2Seq,
        objective: ObjectiveConfig,
        optimizer: Optimizer,
        *,
        stages: int,
        seed: int,
        pieces: int | None = None,
        micro_batches: int = 1,
        devices: Sequence[Any] | None = None,
    ) -> None:
        devices = sorted(devices or jax.devices(), key=lambda device: device.process_index)
        self._mesh = Mesh(np.reshape(devices, (-1, stages)), (REPLICA, STAGE))
        self._layout, self._optimizer, self._seed = Layout(model, stages), optimizer, seed
        staged = StagedModel(self._layout, pieces or 2 * stages)
        self._objective = MaximumLikelihood(cast(Seq2Seq, staged), config=objective)
        rows_multiple = math.lcm(stages, staged.pieces) // stages
        self._parts = len(self._mesh.local_devices), micro_batches, rows_multiple
        self._gradient = jax.jit(self._mean_gradient)
        self._update = jax.jit(self._updated, donate_argnums=0)

    def start(self, variables: Variables) -> TrainState:
        """The optimiser's state is made in place, so no device ever holds all of it."""
        return jax.jit(lambda x: self._laid_out(self._optimizer.init(x)))(self.place(variables))

    def place(self, state: PyTree) -> PyTree:
        def put(x: np.ndarray, sharding: NamedSharding) -> Array:
            return jax.make_array_from_callback(x.shape, sharding, lambda part: np.array(x[part]))

        staged = self._layout.to_stages(jax.device_get(state))
        return jax.tree.map(put, staged, self._shardings(staged))

    def fetch(self, placed: PyTree) -> PyTree:
        return self._layout.from_stages(jax.device_get(placed))

    def step(
        self, state: TrainState, batch: PyTree, step: int, rate: float, sgd: bool
    ) -> tuple[TrainState, dict[str, Array]]:
        seeds = gradients.step_seeds(self._seed, step)
        gradient, totals = self._gradient(state.variables, *self._spread(batch), seeds)
        state, norm = self._update(state, gradient, np.float32(rate), np.bool_(sgd))
        return state, totals.flatten() | {"gradient_norm": norm}

    def _spread(self, batch: PyTree) -> PyTree:
        """The batch and its rows' numbers, by device, micro-batch and row."""

        def put(x: np.ndarray) -> Array:
            x = x.reshape(*x.shape[:2], -1, *x.shape[4:])
            return jax.make_array_from_process_local_data(NamedSharding(self._mesh, _BY_DEVICE), x)

        return jax.tree.map(put, gradients.divide(batch, *self._parts))

    def _mean_gradient(
        self, variables: Variables, batch: PyTree, rows: Array, seeds: Array
    ) -> tuple[PyTree, Totals]:
        specs, whole = self._layout.specs(variables), PartitionSpec()

        def add_copies(x: Array, spec: PartitionSpec) -> Array:
            return jax.lax.psum(x, REPLICA if STAGE in spec else (REPLICA, STAGE))

        # With its checks on, `shard_map` would add up the copies' gradients inside the loops.
        @jax.shard_map(
            mesh=self._mesh,
            in_specs=(specs, _BY_DEVICE, whole),
            out_specs=(specs["params"], whole),
            check_vma=False,
        )
        def sums(variables: Variables, part: PyTree, seeds: Array) -> tuple[PyTree, Totals]:
            batch, rows = jax.tree.map(lambda x: x[0], part)
            own, totals = gradients.summed_gradient(self._objective, variables, batch, rows, seeds)
            gradient = jax.tree.map(add_copies, own, specs["params"])
            return gradient, jax.lax.psum(totals, (REPLICA, STAGE))

        gradient, totals = sums(variables, (batch, rows), seeds)
        gradient = gradients.per_count(gradient, totals)
        norms = gradients.layer_norms(self._layout.layer_norms(gradient))
        return self._laid_out(gradient), totals.with_metrics(norms)

    def _updated(self, state: TrainState, *arguments: PyTree) -> tuple[TrainState, Array]:
        state, norm = self._optimizer.update(state, *arguments)
        return self._laid_out(state), norm

    def _laid_out(self, staged: PyTree) -> PyTree:
        return jax.lax.with_sharding_constraint(staged, self._shardings(staged))

    def _shardings(self, staged: PyTree) -> PyTree:
        return jax.tree.map(lambda x: NamedSharding(self._mesh, x), self._layout.specs(staged))
