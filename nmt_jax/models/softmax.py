"""The output layer and its loss, which never holds a large batch's logits at once."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jaxtyping import Array, Bool, Float, Int, PyTree

from nmt_jax.models.linear import Linear
from nmt_jax.models.quantization import clip

MOST_LOGITS = 2**25  # At once in the loss: 128 MiB, or 1,024 tokens at a vocabulary of 32,000.
_TILE = 128  # A chunk is a whole number of an accelerator's tiles.
_CPU_CHUNK = 512  # Enough tokens for a fast product, and few enough to skip most padding.

Losses = tuple[Float[Array, "*rows"], Float[Array, "*rows"]]


class Summary(NamedTuple):
    """All that the loss needs of the logits at each position."""

    normalizer: Float[Array, "*rows"]  # The logarithm of the sum of their exponentials.
    target: Float[Array, "*rows"]
    total: Float[Array, "*rows"]

    def merge(self) -> "Summary":
        """From parts of the vocabulary, along the first axis, to the whole."""
        return Summary(jax.nn.logsumexp(self.normalizer, 0), self.target.sum(0), self.total.sum(0))

    def losses(self, vocab_size: int, smoothing: float) -> Losses:
        """Each target's cross-entropy with label smoothing, and its negative log-likelihood."""
        nll, uniform = self.normalizer - self.target, self.normalizer - self.total / vocab_size
        return (1 - smoothing) * nll + smoothing * uniform, nll


@struct.dataclass
class Softmax:
    """Products that end in one logit for each token, within an optional bound."""

    layers: tuple[Linear, ...]
    bound: float | None = struct.field(pytree_node=False, default=None)

    @property
    def vocab_size(self) -> int:
        return self.layers[-1].kernel.shape[1]

    def logits(self, features: Float[Array, "*rows hidden"]) -> Float[Array, "*rows vocab"]:
        for layer in self.layers:
            features = layer(features)
        return clip(features, self.bound)

    def summarize(
        self,
        features: Float[Array, "*rows hidden"],
        targets: Int[Array, "*rows"],
        is_token: Bool[Array, " vocab"] | None = None,
    ) -> Summary:
        """For part of a vocabulary, targets may lie outside it, and `is_token` hides padding."""
        rows, size = targets.size, _chunk_size(targets.size, self.vocab_size)
        if size == rows:
            return _summarize(self.logits(features), targets, is_token)

        # The loop reads a float32 copy, so that it adds up the chunks' gradients in float32.
        wide = jax.tree.map(_widen, self)

        @functools.partial(jax.checkpoint, prevent_cse=False)  # The gradient recomputes the logits.
        def one_chunk(chunk: tuple[Array, Array]) -> Summary:
            softmax = jax.tree.map(lambda copy, own: copy.astype(own.dtype), wide, self)
            return _summarize(softmax.logits(chunk[0]), chunk[1], is_token)

        chunks = _in_chunks((features.reshape(rows, -1), targets.ravel()), size)
        summary = jax.lax.map(one_chunk, chunks)
        return jax.tree.map(lambda x: x.ravel()[:rows].reshape(targets.shape), summary)

    def summed_losses(
        self,
        features: Float[Array, "*rows hidden"],
        targets: Int[Array, "*rows"],
        real: Bool[Array, "*rows"],
        smoothing: float,
    ) -> Losses:
        """The sums of `Summary.losses` over the `real` positions.

        The gradient of a sum can be taken with each chunk's loss, so no logit is computed twice.
        """
        rows = features.reshape(targets.size, -1), targets.ravel(), real.ravel()
        return _sums(smoothing, self, *rows)


def _plain_sums(
    smoothing: float, softmax: Softmax, features: Array, targets: Array, real: Array
) -> Any:
    losses = softmax.summarize(features, targets).losses(softmax.vocab_size, smoothing)
    return tuple(jnp.sum(x, where=real) for x in losses)


def _sums_forward(smoothing: float, *arguments: Any) -> Any:
    arguments = custom_vjp_primal_tree_values(arguments)
    sums, gradient = _sums_and_gradient(smoothing, *arguments)
    return sums, (gradient, arguments)


def _sums_backward(smoothing: float, residuals: Any, cotangents: Any) -> Any:
    (gradient, arguments), (d_loss, d_nll) = residuals, cotangents
    d_loss = 0.0 if isinstance(d_loss, SymbolicZero) else d_loss
    gradient = jax.tree.map(lambda x: d_loss * x, gradient)
    if not isinstance(d_nll, SymbolicZero):  # It is the loss without smoothing.
        more = _sums_and_gradient(0.0, *arguments)[1]
        gradient = jax.tree.map(lambda x, y: x + d_nll * y, gradient, more)
    return *jax.tree.map(lambda x, like: x.astype(like.dtype), gradient, arguments[:2]), None, None


_sums = jax.custom_vjp(_plain_sums, nondiff_argnums=(0,))
_sums.defvjp(_sums_forward, _sums_backward, symbolic_zeros=True)


def _sums_and_gradient(
    smoothing: float, softmax: Softmax, features: Array, targets: Array, real: Array
) -> Any:
    """The two sums, and the first one's float32 gradient for the softmax and the features."""
    rows = len(targets)
    size = _chunk_size(rows, softmax.vocab_size)

    def one_chunk(*chunk: Array) -> Any:
        sums, (d_softmax, d_features) = jax.value_and_grad(_plain_sums, (1, 2), has_aux=True)(
            smoothing, softmax, *chunk
        )
        return (sums, d_softmax), d_features

    def unless_padding(*chunk: Array) -> Any:
        nothing = jax.tree.map(jnp.zeros_like, ((jnp.float32(0),) * 2, softmax))
        return jax.lax.cond(
            chunk[2][0], one_chunk, lambda x, *_: (nothing, jnp.zeros_like(x)), *chunk
        )

    def run(function: Any, size: int, *arrays: Array) -> Any:
        def add(totals: PyTree, chunk: PyTree) -> Any:
            more, d_features = function(*chunk)
            return jax.tree.map(jnp.add, totals, more), d_features

        zeros = jax.tree.map(lambda x: jnp.zeros(jnp.shape(x), jnp.float32), ((0, 0), softmax))
        (sums, d_softmax), d_features = jax.lax.scan(add, zeros, _in_chunks(arrays, size))
        return sums, (d_softmax, d_features.reshape(-1, features.shape[1])[:rows])

    def real_rows_first() -> Any:
        order = jnp.argsort(~real)
        arrays = (jnp.asarray(x)[order] for x in (features, targets, real))
        sums, (d_softmax, d_features) = run(unless_padding, min(size, _CPU_CHUNK), *arrays)
        return sums, (d_softmax, d_features[jnp.argsort(order)])

    # To skip a chunk, an accelerator would have to wait for its host.
    return jax.lax.platform_dependent(
        cpu=real_rows_first, default=lambda: run(one_chunk, size, features, targets, real)
    )


def _chunk_size(rows: int, vocab_size: int) -> int:
    """The rows in each of as few even chunks as `MOST_LOGITS` allows."""
    most = max(1, MOST_LOGITS // vocab_size)
    if rows <= most:
        return rows
    tile = _TILE if most >= _TILE else 1
    chunks = -(-rows // (most - most % tile))
    return -(-rows // (chunks * tile)) * tile


def _in_chunks(arrays: PyTree, size: int) -> PyTree:
    def divide(x: Array) -> Array:
        padding = jnp.zeros((-len(x) % size, *x.shape[1:]), x.dtype)
        return jnp.concatenate([x, padding]).reshape(-1, size, *x.shape[1:])

    return jax.tree.map(divide, arrays)


def _widen(x: Array) -> Array:
    return x.astype(jnp.float32) if x.dtype == jnp.bfloat16 else x


def _summarize(
    logits: Float[Array, "*rows vocab"], targets: Int[Array, "*rows"], is_token: Array | None
) -> Summary:
    target = _at_targets(logits, targets)
    if is_token is None:
        return Summary(jax.nn.logsumexp(logits, axis=-1), target, jnp.sum(logits, axis=-1))
    is_token = jnp.broadcast_to(is_token, logits.shape)
    floored = jnp.where(is_token, logits, jnp.finfo(logits.dtype).min)
    return Summary(jax.nn.logsumexp(floored, axis=-1), target, jnp.sum(logits, -1, where=is_token))


@jax.custom_jvp
def _at_targets(logits: Float[Array, "*rows vocab"], targets: Int[Array, "*rows"]) -> Array:
    found = jnp.take_along_axis(logits, targets[..., None], axis=-1, mode="clip")[..., 0]
    return jnp.where((targets >= 0) & (targets < logits.shape[-1]), found, 0)


@_at_targets.defjvp
def _at_targets_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    # A comparison fuses with the rest of the gradient, where a gather would need a scatter.
    is_target = jax.nn.one_hot(primals[1], primals[0].shape[-1], dtype=bool)
    return _at_targets(*primals), jnp.sum(jnp.where(is_target, tangents[0], 0), axis=-1)
