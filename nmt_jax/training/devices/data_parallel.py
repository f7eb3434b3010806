"""How an update is spread over devices. Nothing but a strategy knows how many there are."""

import copy
import dataclasses
import functools
import math
import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import DTypeLike
from jaxtyping import Array, PyTree

from nmt_jax import progress
from nmt_jax.models.layers.linear import float32_products
from nmt_jax.models.protocol import Variables
from nmt_jax.training.devices import gradients
from nmt_jax.training.devices.gradients import divide, row_count, step_key, step_seeds, undivided
from nmt_jax.training.devices.mesh import (
    AXES,
    BY_DEVICE,
    REPLICA,
    STAGE,
    WHOLE,
    OneStage,
    make_mesh,
    our_rows,
    share_out,
)
from nmt_jax.training.devices.pipeline.layout import Layout
from nmt_jax.training.objectives.protocol import Objective, Totals
from nmt_jax.training.updates.optimizers import Optimizer, TrainState

_MOST_COMPILERS = 4  # Each takes hundreds of megabytes.
_CPU_OPTIONS = {
    "xla_backend_optimization_level": 1,  # The products are a library's, so more gains nothing.
    "xla_cpu_parallel_codegen_split_count": 1,  # Shapes compile side by side instead.
}


class DataParallel:
    """Synchronous replicas: each has all the weights and a part of the batch.

    Gradients and counts are summed over micro-batches and devices, and divided once. The gradient
    and the optimiser are two programs, so the second is not compiled again for each batch shape.
    On the devices, a state has the replica's `layout`. On the host it is always whole.
    """

    def __init__(
        self,
        objective: Objective,
        optimizer: Optimizer,
        *,
        seed: int,
        micro_batches: int = 1,
        row_multiple: int = 1,
        dtype: DTypeLike = jnp.float32,
        layout: Layout | None = None,
        devices: Sequence[Any] | None = None,
    ) -> None:
        """A device's rows are padded to `row_multiple`. `dtype` is that of the model's products."""
        self._objective, self._seed = objective, seed
        self._dtype, self._layout = dtype, layout or OneStage()
        self._optimizer = dataclasses.replace(
            optimizer,
            roles=self._layout.for_weights(optimizer.roles, lambda roles: roles[0]),
            frozen=self._layout.for_weights(optimizer.frozen, np.array),
        )
        self._mesh = make_mesh(devices or jax.devices(), self._layout.stages)
        self._parts = len(self._mesh.local_devices), micro_batches
        self._row_multiple = row_multiple
        self._by_device = NamedSharding(self._mesh, BY_DEVICE)
        self._on_cpu = self._mesh.local_devices[0].platform == "cpu"
        flags = os.environ.get("XLA_FLAGS", "")  # The user's own come first.
        options = {
            name: x for name, x in _CPU_OPTIONS.items() if self._on_cpu and name not in flags
        }
        self._gradient = jax.jit(self._summed_gradient, compiler_options=options)
        self._update = jax.jit(self._updated, donate_argnums=0, static_argnames="sgd")

    def with_seed(self, seed: int) -> Self:
        """A strategy that shares this one's programs, of which the seed is an argument."""
        other = copy.copy(self)
        other._seed = seed
        return other

    def start(self, variables: Variables) -> TrainState:
        """A new run's state. It is made in place, so no stage ever holds all of it."""
        return jax.jit(lambda x: self._laid_out(self._optimizer.init(x)))(self.place(variables))

    def place(self, state: PyTree) -> PyTree:
        """Copies a whole state, or a part of one, to the devices."""

        def put(x: np.ndarray, sharding: NamedSharding) -> Array:
            return jax.make_array_from_callback(x.shape, sharding, lambda part: np.array(x[part]))

        staged = self._layout.to_stages(jax.device_get(state))
        return jax.tree.map(put, staged, self._shardings(staged))

    def outline(self, variables: Variables) -> TrainState:
        """The shapes and shardings that `start` would give. It takes no memory."""
        staged = jax.eval_shape(
            lambda x: self._optimizer.init(self._layout.to_stages(x, jnp)), variables
        )
        return jax.tree.map(_outline, staged, self._shardings(staged))

    def fetch(self, placed: PyTree) -> PyTree:
        """A placed state or its variables, whole and in NumPy."""
        return self._layout.from_stages(jax.device_get(placed))

    def step(
        self, state: TrainState, batch: PyTree, step: int, rate: float, sgd: bool
    ) -> tuple[TrainState, dict[str, Array]]:
        """One update, which consumes `state`. Returns the next, and sums of the batch's metrics."""
        sums = self._sums(state.variables, batch, step_seeds(self._seed, step))
        return self._update(state, *sums, np.float32(rate), sgd=sgd)

    def trace(self, state: TrainState, batch: PyTree, sgd: bool = False) -> tuple[Any, Any]:
        """The two programs of `step`, for a placed state or its outline."""

        def spread(x: np.ndarray) -> jax.ShapeDtypeStruct:
            shape = self._mesh.size, *x.shape[1:]
            return jax.ShapeDtypeStruct(shape, x.dtype, sharding=self._by_device)

        parts = jax.tree.map(spread, self._first_input(batch))
        gradient = self._gradient.trace(state.variables, parts, step_seeds(0, 0))
        sums = jax.tree.map(_outline, gradient.out_info, self._shardings(gradient.out_info))
        return gradient, self._update.trace(state, *sums, np.float32(0), sgd=sgd)

    def compile(self, state: TrainState, batches: Iterable[PyTree], sgd: bool = False) -> None:
        """Readies `step` for the batches' shapes. One is traced while others compile."""
        # Accelerators time kernels as they compile, and their hosts must do so in one order.
        pool = ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_COMPILERS) if self._on_cpu else 1)
        try:
            jobs, advance = list[Any](), progress.counter()
            for batch in batches:
                gradient, update = self.trace(state, batch, sgd)
                if not jobs:
                    jobs.append(pool.submit(update.lower().compile))
                jobs.append(pool.submit(gradient.lower().compile))
                jobs[-1].add_done_callback(lambda _: advance(1))
            for job in jobs:
                job.result()
        finally:
            pool.shutdown(cancel_futures=True)

    def map(self, function: Callable[..., PyTree]) -> Callable[[Variables, PyTree, int], PyTree]:
        """Spreads a function with an objective's arguments, and one result a row, over devices.

        Returns a function of the variables, a batch and the step, whose results are on the host.
        """
        mapped = self._mapped(function)

        def run(variables: Variables, batch: PyTree, step: int) -> PyTree:
            parts = self._spread(self._divide(batch))
            results = mapped(variables, parts, step_seeds(self._seed, step))
            return jax.tree.map(lambda x: our_rows(x)[: row_count(batch)], results)

        return run

    def _mapped(self, function: Callable[..., PyTree]) -> Callable[..., PyTree]:
        @jax.jit
        @self._on_each_device((WHOLE, BY_DEVICE, WHOLE), BY_DEVICE)
        def mapped(variables: Variables, part: PyTree, seeds: Array) -> PyTree:
            batch, rows = undivided(part)
            with float32_products(self._dtype):
                return function(variables, batch, step_key(seeds), rows=rows)

        return mapped

    def _sums(self, variables: Variables, batch: PyTree, seeds: np.ndarray) -> PyTree:
        return self._gradient(variables, self._spread(self._divide(batch)), seeds)

    def _first_input(self, batch: PyTree) -> PyTree:
        """What `_sums` first gives to the gradient's program."""
        return self._divide(batch)

    def _divide(self, batch: PyTree) -> PyTree:
        """This host's batch and its rows' numbers, by device, micro-batch and row."""
        rows = math.ceil(row_count(batch) / math.prod(self._parts))
        return divide(batch, *self._parts, multiple=self._multiple_for(rows))

    def _multiple_for(self, rows: int) -> int:
        """Parts of fewer rows stay so, since they were made that small to save memory."""
        return self._row_multiple if rows > self._row_multiple else 1

    def _spread(self, parts: PyTree) -> PyTree:
        put = functools.partial(jax.make_array_from_process_local_data, self._by_device)
        return jax.tree.map(put, parts)

    def _on_each_device(self, inputs: PyTree, outputs: PyTree) -> Any:
        # With its checks on, `shard_map` would add up the copies' gradients inside the loops.
        return jax.shard_map(mesh=self._mesh, in_specs=inputs, out_specs=outputs, check_vma=False)

    def _summed_gradient(
        self, variables: Variables, parts: PyTree, seeds: Array
    ) -> tuple[PyTree, Totals]:
        specs = self._layout.specs(variables)

        def add_copies(x: Array, spec: PartitionSpec) -> Array:
            return jax.lax.psum(x, REPLICA if STAGE in spec else AXES)

        @self._on_each_device((specs, BY_DEVICE, WHOLE), (specs["params"], WHOLE))
        def sums(variables: Variables, part: PyTree, seeds: Array) -> tuple[PyTree, Totals]:
            batch, rows = jax.tree.map(lambda x: x[0], part)
            own, totals = gradients.summed_gradient(self._objective, variables, batch, rows, seeds)
            return jax.tree.map(add_copies, own, specs["params"]), jax.lax.psum(totals, AXES)

        with float32_products(self._dtype):
            gradient, totals = sums(variables, parts, seeds)
        return self._laid_out((self._optimizer.trained_part(gradient), totals))

    def _updated(
        self, state: TrainState, gradient: PyTree, totals: Totals, rate: Array, sgd: bool
    ) -> tuple[TrainState, dict[str, Array]]:
        gradient = gradients.per_count(gradient, totals)
        shared = functools.partial(share_out, self._mesh)
        state, norm = self._optimizer.update(state, gradient, rate, sgd, shared)
        norms = gradients.layer_norms(self._layout.layer_norms(gradient))
        return self._laid_out(state), gradients.step_sums(totals) | norms | {"gradient_norm": norm}

    def _laid_out(self, staged: PyTree) -> PyTree:
        return jax.lax.with_sharding_constraint(staged, self._shardings(staged))

    def _shardings(self, staged: PyTree) -> PyTree:
        return jax.tree.map(lambda x: NamedSharding(self._mesh, x), self._layout.specs(staged))


def _outline(x: Any, sharding: NamedSharding) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)
