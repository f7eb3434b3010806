"""How an update is spread over devices. Nothing else in training knows how many there are."""

import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.experimental import multihost_utils
from jaxtyping import Array, Int, PyTree

from nmt_jax.data.tokenizers.base import PAD
from nmt_jax.models.seq2seq import Variables
from nmt_jax.training.objectives import Objective, Totals
from nmt_jax.training.optimizers import Optimizer, TrainState

_AXIS = "devices"
LAYER_NORM = "gradient_norm/"  # Starts the name of each layer's metric.


class DataParallel:
    """Synchronous replicas under `pmap`: each device has all the weights and a part of the batch.

    Gradients and counts are summed over micro-batches and devices, and divided once. The gradient
    and the optimiser are two programs, so the second is not compiled again for each batch shape.

    With several hosts, each passes its own run of the batch's rows, and all runs are equally long.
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
        self._objective, self._seed, self._micro_batches = objective, seed, micro_batches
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

    def place(self, state: TrainState) -> TrainState:
        """Copies a state to every device."""

        def replicate(x: Array) -> Array:
            copies = [jax.device_put(x, device, may_alias=False) for device in self._local]
            return jax.make_array_from_single_device_arrays(x.shape, self._replicated, copies)

        return jax.tree.map(replicate, state)

    def map(self, function: Callable[..., PyTree]) -> Callable[[Variables, PyTree, int], PyTree]:
        """Spreads a function with an objective's arguments, and one result a row, over devices.

        Returns a function of the variables, a batch and the step, whose results are on the host.
        """
        mapped = jax.pmap(
            lambda variables, batch, rows, seeds: function(variables, batch, _key(seeds), rows),
            in_axes=(None, 0, 0, None),
            devices=self._devices,
        )

        def run(variables: Variables, batch: PyTree, step: int) -> PyTree:
            parts = mapped(variables, *_divide(batch, len(self._local)), self._seeds(step))
            return jax.tree.map(lambda x: np.concatenate(x)[: _rows(batch)], jax.device_get(parts))

        return run

    def step(
        self, state: TrainState, batch: PyTree, step: int, rate: float, sgd: bool
    ) -> tuple[TrainState, dict[str, Array]]:
        """One update, which consumes `state`. Returns the next, and sums of the batch's metrics."""
        parts = _divide(batch, len(self._local), self._micro_batches)
        gradient, totals = self._gradient(state.variables, *parts, self._seeds(step))
        if jax.process_count() > 1:
            # One program for all hosts. Compiled apart, their roundings and weights could drift.
            mesh, spec = self._mesh, self._replicated.spec
            gradient = multihost_utils.host_local_array_to_global_array(gradient, mesh, spec)
        state, norm = self._update(state, gradient, np.float32(rate), np.bool_(sgd))
        sums = {"loss": totals.loss, "count": totals.count, "gradient_norm": norm}
        return state, totals.metrics | sums

    def _seeds(self, step: int) -> np.ndarray:
        """An argument, not a constant, so that runs with other seeds share the compilation."""
        return np.array([self._seed, step], np.int32)

    def _mean_gradient(
        self, variables: Variables, batch: PyTree, rows: Int[Array, "micro batch"], seeds: Array
    ) -> tuple[PyTree, Totals]:
        key = _key(seeds)

        def loss(params: PyTree, batch: PyTree, rows: Array) -> tuple[Array, Totals]:
            totals = self._objective({**variables, "params": params}, batch, key, rows)
            return totals.loss, totals

        def sums(part: PyTree) -> tuple[PyTree, Totals]:
            return jax.grad(loss, has_aux=True)(variables["params"], *part)

        first = jax.tree.map(lambda x: x[0], (batch, rows))
        if self._micro_batches == 1:
            total = sums(first)
        else:
            zeros = optax.tree.zeros_like(jax.eval_shape(sums, first))
            total, _ = jax.lax.scan(
                lambda total, part: (optax.tree.add(total, sums(part)), None), zeros, (batch, rows)
            )
        gradient, totals = jax.lax.psum(total, _AXIS)
        gradient = optax.tree.scale(1 / jnp.maximum(totals.count, 1), gradient)
        return gradient, totals.replace(metrics=totals.metrics | _layer_norms(gradient))


def _key(seeds: Int[Array, " 2"]) -> Array:
    return jax.random.fold_in(jax.random.key(seeds[0]), seeds[1])


def _layer_norms(gradient: PyTree) -> dict[str, Array]:
    return {
        f"{LAYER_NORM}{stack}/{name}": optax.tree.norm(layer)
        for stack in ("encoder", "decoder")
        for name, layer in gradient.get(stack, {}).items()
        if re.fullmatch(r"layer_\d+", name)
    }


def _rows(batch: PyTree) -> int:
    return len(jax.tree.leaves(batch)[0])


def _divide(batch: PyTree, *parts: int) -> tuple[PyTree, np.ndarray]:
    """Adds rows of padding until `parts` divide the batch. Returns it with the rows' numbers."""
    extra = -_rows(batch) % math.prod(parts)

    def divide(x: np.ndarray) -> np.ndarray:
        padding = np.full((extra, *x.shape[1:]), PAD, x.dtype)
        return np.concatenate([x, padding]).reshape(*parts, -1, *x.shape[1:])

    numbers = jax.process_index() * _rows(batch) + np.arange(_rows(batch) + extra, dtype=np.int32)
    return jax.tree.map(divide, batch), numbers.reshape(*parts, -1)
