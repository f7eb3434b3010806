"""How an update is spread over devices. Nothing but a strategy knows how many there are."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
import numpy as np
from jax.experimental import multihost_utils
from jaxtyping import Array, Int, PyTree

from nmt_jax.models.seq2seq import Variables
from nmt_jax.training import gradients
from nmt_jax.training.gradients import divide, row_count, step_key, step_seeds
from nmt_jax.training.objectives import Objective, Totals
from nmt_jax.training.optimizers import Optimizer, TrainState

_AXIS = "devices"


class Strategy(Protocol):
    """On the devices, a state is laid out as its strategy likes. On the host it is always whole."""

    def start(self, variables: Variables) -> TrainState:
        """A new run's state, on the devices."""

    def place(self, state: TrainState) -> TrainState:
        """Copies a whole state to the devices."""

    def fetch(self, placed: PyTree) -> PyTree:
        """A placed state or its variables, whole and in NumPy."""

    def step(
        self, state: TrainState, batch: PyTree, step: int, rate: float, sgd: bool
    ) -> tuple[TrainState, dict[str, Array]]:
        """One update, which consumes `state`. Returns the next, and sums of the batch's metrics."""


class DataParallel:
    """Synchronous replicas under `pmap`: each device has all the weights and a part of the batch.

    Gradients and counts are summed over micro-batches and devices, and divided once. The gradient
    and the optimiser are two programs, so the second is not compiled again for each batch shape.
    """

    def __init__(
        self,
        objective: Objective,
        optimizer: Optimizer,
        *,
        seed: int,
        micro_batches: int = 1,
        devices: Sequence[Any] | None = None,
    ) -> None:
        self._objective, self._optimizer = objective, optimizer
        self._seed, self._micro_batches = seed, micro_batches
        self._devices = list(devices or jax.devices())
        self._mesh = jax.sharding.Mesh(np.array(self._devices), (_AXIS,))
        self._local = list(self._mesh.local_devices)
        self._replicated = jax.sharding.NamedSharding(self._mesh, jax.sharding.PartitionSpec())
        self._gradient = jax.pmap(
            self._mean_gradient,
            _AXIS,
            in_axes=(None, 0, 0, None),
            out_axes=None,
            devices=self._devices,
        )
        self._update = jax.jit(optimizer.update, donate_argnums=0, out_shardings=self._replicated)

    def start(self, variables: Variables) -> TrainState:
        return self.place(jax.jit(self._optimizer.init)(variables))

    def place(self, state: TrainState) -> TrainState:
        def replicate(x: Array) -> Array:
            copies = [jax.device_put(x, device, may_alias=False) for device in self._local]
            return jax.make_array_from_single_device_arrays(x.shape, self._replicated, copies)

        return jax.tree.map(replicate, state)

    def fetch(self, placed: PyTree) -> PyTree:
        return jax.device_get(placed)

    def map(self, function: Callable[..., PyTree]) -> Callable[[Variables, PyTree, int], PyTree]:
        """Spreads a function with an objective's arguments, and one result a row, over devices.

        Returns a function of the variables, a batch and the step, whose results are on the host.
        """
        mapped = jax.pmap(
            lambda weights, part, rows, seeds: function(weights, part, step_key(seeds), rows=rows),
            in_axes=(None, 0, 0, None),
            devices=self._devices,
        )

        def run(variables: Variables, batch: PyTree, step: int) -> PyTree:
            seeds, rows = step_seeds(self._seed, step), row_count(batch)
            parts = mapped(variables, *divide(batch, len(self._local)), seeds)
            return jax.tree.map(lambda x: np.concatenate(x)[:rows], jax.device_get(parts))

        return run

    def step(
        self, state: TrainState, batch: PyTree, step: int, rate: float, sgd: bool
    ) -> tuple[TrainState, dict[str, Array]]:
        parts = divide(batch, len(self._local), self._micro_batches)
        gradient, totals = self._gradient(state.variables, *parts, step_seeds(self._seed, step))
        if jax.process_count() > 1:
            # One program for all hosts. Compiled apart, their roundings and weights could drift.
            mesh, spec = self._mesh, self._replicated.spec
            gradient = multihost_utils.host_local_array_to_global_array(gradient, mesh, spec)
        state, norm = self._update(state, gradient, np.float32(rate), np.bool_(sgd))
        return state, totals.flatten() | {"gradient_norm": norm}

    def _mean_gradient(
        self, variables: Variables, batch: PyTree, rows: Int[Array, "micro batch"], seeds: Array
    ) -> tuple[PyTree, Totals]:
        own = gradients.summed_gradient(self._objective, variables, batch, rows, seeds)
        gradient, totals = jax.lax.psum(own, _AXIS)
        gradient = gradients.per_count(gradient, totals)
        return gradient, totals.with_metrics(gradients.layer_norms(gradient))
