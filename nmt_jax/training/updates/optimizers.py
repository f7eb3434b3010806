"""From a gradient to new weights. The rate comes from outside, so a schedule can be anything."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, PyTree

from nmt_jax.config import Settings, setting
from nmt_jax.models.layers.linear import matmul
from nmt_jax.models.seq2seq import Variables

MapMatrices = Callable[[Callable[[Array], Array], PyTree], PyTree]
"""`jax.tree.map`, or a strategy's way to share that work among its devices."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class OptimizerConfig(Settings):
    """The optimiser."""

    kind: str = setting(
        "muon",
        "muon orthogonalises the updates of inner matrices, and gives the other weights to Adam.",
        choices=("muon", "adam", "sgd"),
    )
    beta1: float = setting(0.9, "Decay of Adam's mean and Muon's momentum.", at_least=0, below=1)
    beta2: float = setting(0.98, "Decay of Adam's mean square.", at_least=0, below=1)
    clip_norm: float | None = setting(5.0, "Scale down gradients with a larger norm.", above=0)
    weight_decay: float = setting(0.0, "Decoupled, as in AdamW. Not used with SGD.", at_least=0)


class TrainState(NamedTuple):
    variables: Variables
    optimizer: PyTree


class Optimizer:
    """Clipping, then Muon or Adam until the schedule asks for plain SGD."""

    def __init__(self, config: OptimizerConfig, dtype: DTypeLike = jnp.float32) -> None:
        """`dtype` is that of the operands of Muon's products."""
        self._config, self._dtype = config, dtype

    def init(self, variables: Variables) -> TrainState:
        return TrainState(variables, self._transformation(jax.tree.map).init(variables["params"]))

    def update(
        self,
        state: TrainState,
        gradient: PyTree,
        rate: Float[Array, ""],
        sgd: bool | Bool[Array, ""],
        map_matrices: MapMatrices = jax.tree.map,
    ) -> tuple[TrainState, Float[Array, ""]]:
        """The next state, and the gradient's norm. If that is not finite, nothing changes."""
        params, norm = state.variables["params"], optax.tree.norm(gradient)
        if self._config.clip_norm is not None:
            gradient = optax.tree.scale(jnp.minimum(1, self._config.clip_norm / norm), gradient)
        direction, moments = jax.lax.cond(
            sgd,  # Where it is a constant, the compiler drops the other branch.
            lambda: (gradient, state.optimizer),
            lambda: self._transformation(map_matrices).update(gradient, state.optimizer, params),
        )
        params = optax.tree.add_scale(params, -rate, direction)
        updated = TrainState({**state.variables, "params": params}, moments)
        return optax.tree.where(jnp.isfinite(norm), updated, state), norm

    def _transformation(self, map_matrices: MapMatrices) -> optax.GradientTransformation:
        config, orthogonalize = self._config, functools.partial(_orthogonalize, dtype=self._dtype)
        adam = optax.scale_by_adam(config.beta1, config.beta2)
        muon = optax.chain(
            optax.trace(config.beta1, nesterov=True),
            optax.stateless(lambda momenta, _: map_matrices(orthogonalize, momenta)),
        )
        decay = optax.add_decayed_weights(config.weight_decay)
        return {
            "muon": optax.chain(optax.partition({"muon": muon, "adam": adam}, _labels), decay),
            "adam": optax.chain(adam, decay),
            "sgd": optax.identity(),
        }[config.kind]


def _labels(params: PyTree) -> PyTree:
    def label(path: Any, _: Any) -> str:
        name = path[-1].key
        return "muon" if name.endswith("_kernel") and name != "softmax_kernel" else "adam"

    return jax.tree.map_with_path(label, params)


def _orthogonalize(matrix: Float[Array, "i o"], dtype: DTypeLike) -> Float[Array, "i o"]:
    """Muon (Jordan et al. 2024): Newton-Schulz steps bring the singular values near 1.

    Three steps learn as fast here as the usual five. The result is scaled to a little under the
    usual size of an Adam update, so that one rate serves both.
    """
    if matrix.ndim > 2:  # A stack of them, such as one for each stage of a pipeline.
        return jax.vmap(functools.partial(_orthogonalize, dtype=dtype))(matrix)
    tall = matrix.shape[0] > matrix.shape[1]
    x = matrix.T if tall else matrix
    x /= jnp.linalg.norm(x) + 1e-12
    for _ in range(3):
        gram = matmul(x, x.T.astype(dtype))
        polynomial = -4.775 * gram + 2.0315 * matmul(gram, gram.astype(dtype))
        x = 3.4445 * x + matmul(polynomial, x.astype(dtype))
    return (x.T if tall else x) * 0.15 * max(matrix.shape) ** 0.5
