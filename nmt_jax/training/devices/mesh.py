"""Devices as replicas of one or more stages, and the work that replicas can share."""

import itertools
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, PyTree

REPLICA, STAGE = AXES = "replica", "stage"
BY_DEVICE, WHOLE = PartitionSpec(AXES), PartitionSpec()


def make_mesh(devices: Sequence[Any], stages: int) -> Mesh:
    """Each host's devices are neighbours, and every host sees the same order."""
    ordered = sorted(devices, key=lambda device: device.process_index)
    return Mesh(np.reshape(ordered, (-1, stages)), AXES)


def our_rows(x: Array) -> np.ndarray:
    """This host's part of an array that is spread by device. It waits for that array alone."""
    shards = sorted(x.addressable_shards, key=lambda shard: shard.index[0].start or 0)
    return np.concatenate([shard.data for shard in shards])


class OneStage:
    """The layout in which each device holds all the weights. `pipeline.Layout` is the other."""

    stages = 1

    def to_stages(self, whole: PyTree, xp: ModuleType = np) -> PyTree:
        return whole

    def from_stages(self, staged: PyTree) -> PyTree:
        return staged

    def for_weights(self, notes: PyTree, stack: Callable[[list[Any]], Any]) -> PyTree:
        return notes

    def layer_norms(self, gradient: PyTree) -> PyTree:
        return gradient

    def specs(self, staged: PyTree) -> PyTree:
        return jax.tree.map(lambda _: WHOLE, staged)


def share_out(mesh: Mesh, function: Callable[[Array], Array], matrices: PyTree) -> PyTree:
    """`jax.tree.map`, in which the devices that hold copies of some matrices each take one."""
    leaves, structure = jax.tree.flatten(matrices)
    for shape in dict.fromkeys(x.shape for x in leaves):
        by_stage = len(shape) == 3 and mesh.shape[STAGE] > 1  # Only replicas have copies of these.
        copies = mesh.shape[REPLICA] if by_stage else mesh.size
        alike = (i for i, x in enumerate(leaves) if x.shape == shape)
        while turn := list(itertools.islice(alike, copies)):
            results = _one_each(mesh, by_stage, function, [leaves[i] for i in turn])
            for i, result in zip(turn, results, strict=True):
                leaves[i] = result
    return jax.tree.unflatten(structure, leaves)


def _one_each(
    mesh: Mesh, by_stage: bool, function: Callable[[Array], Array], matrices: list[Array]
) -> list[Array]:
    if len(matrices) == 1:
        return [function(matrices[0])]
    axes, spec = (REPLICA, PartitionSpec(STAGE)) if by_stage else (AXES, WHOLE)

    @jax.shard_map(mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)
    def run(matrices: list[Array]) -> list[Array]:
        own = jax.lax.axis_index(axes)
        result = function(jax.lax.select_n(own % len(matrices), *matrices))
        return jax.lax.psum([jnp.where(own == i, result, 0) for i in range(len(matrices))], axes)

    return run(matrices)
