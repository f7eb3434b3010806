"""Products with weight matrices. All of them pass through `matmul`, which owns precision."""

import dataclasses
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax import struct
from jax.typing import DTypeLike
from jaxtyping import Array, Float

Child = TypeVar("Child", bound="Layer")


def matmul(x: Float[Array, "*rows i"], kernel: Float[Array, "i o"]) -> Float[Array, "*rows o"]:
    """`x @ kernel`, with operands in the kernel's precision and a float32 result."""
    rows = x.reshape(-1, x.shape[-1]).astype(jnp.float32)
    return _matmul(rows, kernel).reshape(*x.shape[:-1], kernel.shape[-1])


def kernel_gradient(
    x: Float[Array, "*rows i"], cotangent: Float[Array, "*rows o"], dtype: DTypeLike
) -> Float[Array, "i o"]:
    """The gradient of `matmul` for a kernel of `dtype`, summed over all rows."""
    x = x.reshape(-1, x.shape[-1]).astype(dtype)
    cotangent = cotangent.reshape(-1, cotangent.shape[-1]).astype(dtype)
    return _product(x.T, cotangent).astype(dtype)


def _product(x: Array, kernel: Array) -> Array:
    return jnp.dot(x.astype(kernel.dtype), kernel, preferred_element_type=jnp.float32)


def _matmul_backward(operands: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array]:
    # JAX's own rule would multiply the float32 cotangent, and so run in float32.
    x, kernel = operands
    return _product(cotangent, kernel.T), kernel_gradient(x, cotangent, kernel.dtype)


_matmul = jax.custom_vjp(_product)
_matmul.defvjp(
    lambda x, kernel: (_product(x, kernel), (x.astype(kernel.dtype), kernel)), _matmul_backward
)


@struct.dataclass
class Linear:
    """A weight matrix as a callable pytree, which can enter a scan where a Flax module cannot."""

    kernel: Float[Array, "i o"]

    def __call__(self, x: Float[Array, "*rows i"]) -> Float[Array, "*rows o"]:
        return matmul(x, self.kernel)


class Layer(nn.Module):
    """A Flax module with float32 weights.

    Attributes:
        dtype: The precision of the operands of its weight products.
        remat: Whether its loops recompute each step in the backward pass, to save memory.
    """

    _: dataclasses.KW_ONLY
    dtype: DTypeLike = jnp.float32
    remat: bool = False

    def linear(self, name: str, input_size: int, output_size: int) -> Linear:
        """Declares the weight matrix `name`. Call it from `setup`."""
        initializer = nn.initializers.lecun_uniform()
        kernel = self.param(f"{name}_kernel", initializer, (input_size, output_size))
        return Linear(kernel.astype(self.dtype))

    def sublayer(self, cls: type[Child], name: str, *args: Any, **kwargs: Any) -> Child:
        """Declares a layer inside this one, with the same `dtype` and `remat`."""
        return cls(*args, **kwargs, dtype=self.dtype, remat=self.remat, name=name)
