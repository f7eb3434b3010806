"""A GRU, written as a user would write it outside the package."""

import jax
import jax.numpy as jnp

from nmt_jax.models import Cell, register_cell


@register_cell("outside_gru")
class GRU(Cell):
    gates = 3
    states = 1

    def make_weights(self):
        return self.linear("recurrent", self.size, 3 * self.size)

    @staticmethod
    def step(weights, state, projected):
        (h,) = state
        (xr, xz, xn), (hr, hz, hn) = jnp.split(projected, 3, -1), jnp.split(weights(h), 3, -1)
        r, z = jax.nn.sigmoid(xr + hr), jax.nn.sigmoid(xz + hz)
        h = (1 - z) * jnp.tanh(xn + r * hn) + z * h
        return (h,), h
