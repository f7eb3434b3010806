"""The gated recurrent unit (Cho et al. 2014), in the form that PyTorch and cuDNN compute.

    r, z = sigmoid(W x + U h + b)
    n    = tanh(W_n x + b_n + r * (U_n h + c))
    h'   = (1 - z) * n + z * h

The paper applies r before U_n, which would take a second product in each step.
"""

import jax
import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import Array, Float, PyTree

from nmt_jax.models.layers.cells import Cell, State, register_cell


@register_cell("gru")
class GRU(Cell):
    """Its gates are in the order r, z, n. Its state stays within 1, so clipping leaves it alone."""

    gates = 3
    states = 1

    def make_weights(self) -> PyTree:
        c = self.param("candidate_recurrent_bias", nn.initializers.zeros, (self.size,))
        return self.linear("recurrent", self.size, 3 * self.size), c

    @staticmethod
    def step(
        weights: PyTree, state: State, projected: Float[Array, "batch gates"]
    ) -> tuple[State, Float[Array, "batch size"]]:
        (recurrent, c), (h,) = weights, state
        (x_r, x_z, x_n), (h_r, h_z, h_n) = (jnp.split(x, 3, -1) for x in (projected, recurrent(h)))
        r, z = jax.nn.sigmoid(x_r + h_r), jax.nn.sigmoid(x_z + h_z)
        h = (1 - z) * jnp.tanh(x_n + r * (h_n + c[None])) + z * h
        return (h,), h
