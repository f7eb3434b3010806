"""The quantisable model and its 8-bit arithmetic (Wu et al. 2016, section 6)."""

from typing import Any

import jax.numpy as jnp
from flax import traverse_util
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int8

FIRST_DELTA, LAST_DELTA = 8.0, 1.0  # The bound on cell states and residual sums, over training.
GAMMA = 25.0  # The bound on logits.
SCALES = "_scales"  # Ends the name of the weight that holds an 8-bit matrix's scales.


def clip(x: Array, bound: ArrayLike | None) -> Array:
    """Equations 10 and 13. Without a bound, it is the identity."""
    return x if bound is None else jnp.clip(x, jnp.negative(bound), bound)


def to_int8(x: Float[Array, "a b"], axis: int) -> tuple[Int8[Array, "a b"], Float[Array, " n"]]:
    """Equation 12: s = max |x| along `axis`, and round(127 x / s). A vector of zeros stays so."""
    scales = jnp.max(jnp.abs(x), axis=axis, keepdims=True)
    values = jnp.round(127 * (x / jnp.where(scales > 0, scales, 1)))
    return values.astype(jnp.int8), scales.squeeze(axis)


def from_int8(values: Int8[Array, "*shape"], scales: Float[Array, "*n"], axis: int) -> Array:
    """The inverse of `to_int8`, but for its rounding."""
    return values * jnp.expand_dims(scales / 127, axis)


def int8_product(
    x: Float[Array, "rows i"], kernel: Int8[Array, "i o"], scales: Float[Array, " o"]
) -> Float[Array, "rows o"]:
    """`x @ kernel` in 8 bits, summed in 32. Each row has its own scale, so none affects another."""
    values, row_scales = to_int8(x, axis=1)
    sums = jnp.dot(values, kernel, precision="default", preferred_element_type=jnp.int32)
    return sums * (row_scales[:, None] / 127**2) * scales[None]


def quantize(params: dict[str, Any], like: dict[str, Any]) -> dict[str, Any]:
    """Float weights in the form of `like`, the weights of the same model with `int8` set."""
    flat = traverse_util.flatten_dict(params, sep="/")
    for name, axis in _int8_matrices(like).items():
        flat[name], flat[name + SCALES] = to_int8(flat[name], axis)
    return traverse_util.unflatten_dict(flat, sep="/")


def dequantize(params: dict[str, Any]) -> dict[str, Any]:
    """The float weights that 8-bit ones stand for."""
    flat = traverse_util.flatten_dict(params, sep="/")
    for name, axis in _int8_matrices(params).items():
        flat[name] = from_int8(flat[name], flat.pop(name + SCALES), axis)
    return traverse_util.unflatten_dict(flat, sep="/")


def _int8_matrices(params: dict[str, Any]) -> dict[str, int]:
    """Their paths, with the axis that a scale covers: a unit's inputs, or a token's vector."""
    flat = traverse_util.flatten_dict(params, sep="/")
    return {x: int(x.endswith("_embedding")) for x in flat if flat[x].dtype == jnp.int8}
