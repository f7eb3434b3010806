"""How much of its devices a run uses: operations against their peak, and memory."""

import functools
import math
import sys
import time
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from jaxtyping import PyTree

from nmt_jax.data import Batch
from nmt_jax.data.tokenizers.base import PAD
from nmt_jax.errors import UserError
from nmt_jax.memory import device_memory
from nmt_jax.models import Model, weight_roles
from nmt_jax.models.layers.linear import matmul
from nmt_jax.models.weights import expected_weights


class Work(NamedTuple):
    """Operations in a gradient's weight products: 2 a weight forward, and 4 backward.

    Which tokens a matrix serves follows from our layers' names, so for other models it is rough.
    """

    source_token: int
    target_token: int
    sentence: int

    @classmethod
    def of(cls, model: Model) -> Self:
        weights = traverse_util.flatten_dict(expected_weights(model)["params"], sep="/")
        roles = traverse_util.flatten_dict(weight_roles(model), sep="/")
        has_output = any(role.kind == "output" for role in roles.values())
        # Without an output layer of its own, a model multiplies by the target's embedding.
        tied = [] if has_output else sorted(x for x in roles if roles[x].kind == "embedding")[-1:]
        counts = dict.fromkeys(cls._fields, 0)
        for name, x in weights.items():
            if not (roles[name].is_product or name in tied):
                continue
            if name.startswith("encoder") or name.endswith("key_kernel"):
                counts["source_token"] += 6 * x.size
            else:
                counts["sentence" if name.startswith("bridge") else "target_token"] += 6 * x.size
        return cls(**counts)

    def total(self, source_tokens: float, target_tokens: float, sentences: float) -> float:
        return float(np.dot(np.array(self, float), (source_tokens, target_tokens, sentences)))

    def in_batch(self, batch: Batch) -> float:
        """Padding counts for nothing."""
        parts = batch.source, batch.target, batch.target[:, 0]
        return self.total(*(int(np.sum(x != PAD)) for x in parts))


def product_speed(precision: str, size: int, turns: int, products: int = 1) -> float:
    """Operations a second in square products on one device, in the best of some turns."""
    x = jax.device_put(np.random.default_rng(0).random((size, size), np.float32))
    kernel, product, times = x.astype(jnp.dtype(precision)), jax.jit(matmul), []
    for _ in range(turns):
        started = time.perf_counter()
        for _ in range(products):
            result = product(x, kernel)
        result.block_until_ready()
        times.append(time.perf_counter() - started)
    return 2 * size**3 * products / min(times)


@functools.cache
def host_peak(precision: str) -> float:
    """Of all local devices, measured in about half a second. Simulated ones share one CPU."""
    if jax.default_backend() == "cpu":
        return product_speed(precision, 2048, 4)
    return product_speed(precision, 4096, 4, products=8) * jax.local_device_count()


def peak_memory() -> int:
    """The most bytes that the fullest local device has held. On a CPU, the whole process's."""
    statistics: list[Any] = [device.memory_stats() or {} for device in jax.local_devices()]
    on_device = max(x.get("peak_bytes_in_use", 0) for x in statistics)
    if on_device or sys.platform == "win32":
        return on_device
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def bytes_on_a_device(outline: PyTree) -> int:
    """From shapes with shardings."""
    leaves = jax.tree.leaves(outline)
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves)


def check_state_fits(state: Any) -> None:
    """Refuses the outline of a state that leaves no room for a gradient, whatever the batch."""
    needed = bytes_on_a_device((state, state.variables))
    room = device_memory(jax.local_devices()[0], jax.local_device_count())
    if needed > room:
        raise UserError(
            f"The weights, their gradient and the optimiser's state need {needed:,} bytes "
            f"({needed / 2**30:.1f} GiB) on each device, which has {room / 2**30:.1f} GiB. "
            "No batch size helps. Choose a smaller network or vocabulary, or spread it with "
            "--train.model_parallel; nmt-jax plan finds settings that fit."
        )
