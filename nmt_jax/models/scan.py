"""The one loop over time, with a backward pass that forms weight gradients after the loop.

Differentiating `lax.scan` adds a small outer product to every weight gradient at every step.
Here the backward loop only collects the cotangent of each product, and each weight gradient is
then one large product over all steps.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, PyTree

from nmt_jax.models.linear import Linear, kernel_gradient, matmul

Step = Callable[[PyTree, PyTree, PyTree], tuple[PyTree, PyTree]]


def masked_scan(
    step: Step,
    weights: PyTree,
    state: PyTree,
    inputs: PyTree,
    mask: Bool[Array, "batch time"] | None = None,
    *,
    reverse: bool = False,
    remat: bool = False,
) -> tuple[PyTree, PyTree]:
    """Runs `step(weights, state, input) -> state, output` along batch-major sequences.

    Where `mask` is false, the state passes through unchanged and the output is zero. `weights`
    must hold every array that `step` reads besides its state and its input. With `remat`, the
    backward pass recomputes the inside of each step instead of storing it.

    Returns:
        The final state and the batch-major outputs.
    """

    def masked_step(weights: PyTree, state: PyTree, now: PyTree) -> tuple[PyTree, PyTree]:
        x, real = now
        new_state, output = step(weights, state, x)
        if real is None:
            return new_state, output

        def where_real(new: Array, old: Array | float = 0.0) -> Array:
            return jnp.where(real.reshape(-1, *[1] * (new.ndim - 1)), new, old)

        return jax.tree.map(where_real, new_state, state), jax.tree.map(where_real, output)

    sequences = _swap_axes((inputs, mask))
    state, outputs = _scan(masked_step, reverse, remat, weights, state, sequences)
    return state, _swap_axes(outputs)


def _swap_axes(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: jnp.swapaxes(x, 0, 1), tree)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _scan(
    step: Step, reverse: bool, remat: bool, weights: PyTree, state: PyTree, inputs: PyTree
) -> Any:
    return jax.lax.scan(functools.partial(step, weights), state, inputs, reverse=reverse)


class _Tap:
    """Stands in for a `Linear` during one step, and exposes both factors of its gradient.

    It records each input, and adds to each product a probe of zeros, whose gradient is the
    product's cotangent.
    """

    def __init__(self, linear: Linear, probes: list[Array] | None) -> None:
        self._kernel, self._probes = jax.lax.stop_gradient(linear.kernel), probes
        self.inputs: list[Array] = []
        self.products: list[Array] = []

    def __call__(self, x: Array) -> Array:
        product = matmul(x, self._kernel)
        if self._probes is not None:
            product += self._probes[len(self.inputs)]
        self.inputs.append(x.astype(self._kernel.dtype))
        self.products.append(product)
        return product


def _flatten(weights: PyTree) -> tuple[list[Any], Any, list[int]]:
    """Leaves with each `Linear` kept whole, their structure, and the positions of the `Linear`s."""
    leaves, structure = jax.tree.flatten(weights, is_leaf=lambda node: isinstance(node, Linear))
    return leaves, structure, [i for i, leaf in enumerate(leaves) if isinstance(leaf, Linear)]


def _forward(
    step: Step, reverse: bool, remat: bool, weights: PyTree, state: PyTree, inputs: PyTree
) -> Any:
    def run(weights: PyTree, state: PyTree, inputs: PyTree, probes: PyTree) -> Any:
        def tapped_step(state: PyTree, now: PyTree) -> Any:
            x, probes = now
            leaves, structure, linears = _flatten(weights)
            for i in linears:
                leaves[i] = _Tap(leaves[i], probes.get(i))
            state, output = step(structure.unflatten(leaves), state, x)
            factors = {i: leaves[i].inputs for i in linears}
            return state, (output, factors, {i: leaves[i].products for i in linears})

        body = jax.checkpoint(tapped_step, prevent_cse=False) if remat else tapped_step
        state, (outputs, *taps) = jax.lax.scan(body, state, (inputs, probes), reverse=reverse)
        return (state, outputs), taps

    _, (_, products) = jax.eval_shape(run, weights, state, inputs, {})
    probes = jax.tree.map(jnp.zeros_like, products)
    result, pullback, (factors, _) = jax.vjp(run, weights, state, inputs, probes, has_aux=True)
    return result, (pullback, factors)


def _backward(step: Step, reverse: bool, remat: bool, residuals: Any, cotangent: Any) -> Any:
    pullback, factors = residuals
    weights_gradient, state_gradient, inputs_gradient, products_gradient = pullback(cotangent)
    leaves, structure, linears = _flatten(weights_gradient)
    for i in linears:
        for x, product_gradient in zip(factors[i], products_gradient[i], strict=True):
            leaves[i] = Linear(leaves[i].kernel + kernel_gradient(x, product_gradient, x.dtype))
    return structure.unflatten(leaves), state_gradient, inputs_gradient


_scan.defvjp(_forward, _backward)
