"""Encoders: batch-major vectors and a mask in, vectors and final states out."""

import dataclasses

import jax.numpy as jnp
from flax import linen as nn
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float

from nmt_jax.models.cells import LSTM, Cell, State
from nmt_jax.models.dropout import NO_DROPOUT, Dropout
from nmt_jax.models.linear import Layer
from nmt_jax.models.quantization import clip

FIRST_RESIDUAL_LAYER = 3


def layer_output(
    depth: int, residual: bool, below: Array, output: Array, delta: ArrayLike | None
) -> Array:
    """x^l = m^l + x^{l-1} from layer 3 of a residual stack (GNMT section 3.1), else just m^l."""
    return clip(output + below if residual and depth >= FIRST_RESIDUAL_LAYER else output, delta)


class BidirectionalLayer(Layer):
    """A forward and a backward cell of `size` units each, with outputs and states concatenated."""

    size: int
    cell: type[Cell] = LSTM

    @nn.compact
    def __call__(
        self, inputs: Float[Array, "batch time input"], mask: Bool[Array, "batch time"]
    ) -> tuple[Float[Array, "batch time 2*size"], State]:
        sizes = inputs.shape[-1], self.size
        forward, last = self.sublayer(self.cell, "forward", *sizes)(inputs, mask=mask)
        reader = self.sublayer(self.cell, "backward", *sizes)
        backward, first = reader(inputs, mask=mask, reverse=True)
        state = tuple(jnp.concatenate(pair, axis=-1) for pair in zip(last, first, strict=True))
        return jnp.concatenate([forward, backward], axis=-1), state


class Encoder(Layer):
    """A bi-directional layer, with `layers - 1` left-to-right layers above it (GNMT section 3.2).

    One layer is the course's encoder, and gives vectors of `2 * size`; more give vectors of
    `size`. Outputs at padding are zero. The state returned is the top layer's final one.
    """

    size: int
    _: dataclasses.KW_ONLY
    layers: int = 1
    residual: bool = True
    cell: type[Cell] = LSTM

    @property
    def output_size(self) -> int:
        return 2 * self.size if self.layers == 1 else self.size

    def setup(self) -> None:
        self.first = self.sublayer(BidirectionalLayer, "layer_1", self.size, self.cell)
        input_sizes = [2 * self.size] + [self.size] * self.layers
        self.upper = [
            self.sublayer(self.cell, f"layer_{depth}", input_sizes[depth - 2], self.size)
            for depth in range(2, self.layers + 1)
        ]

    def __call__(
        self,
        inputs: Float[Array, "batch time input"],
        mask: Bool[Array, "batch time"],
        *,
        dropout: Dropout = NO_DROPOUT,
    ) -> tuple[Float[Array, "batch time output"], State]:
        x, state = self.first(inputs, mask)
        for depth in range(2, self.layers + 1):
            x, state = self.layer(depth, x, mask, dropout)
        return x, state

    def layer(
        self, depth: int, x: Float[Array, "batch time _"], mask: Array, dropout: Dropout
    ) -> tuple[Float[Array, "batch time size"], State]:
        """One of the layers above the first."""
        m, state = self.upper[depth - 2](dropout(x, f"layer_{depth}"), mask=mask)
        return layer_output(depth, self.residual, x, m, self.delta), state
