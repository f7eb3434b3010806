"""Ancestral sampling for one sentence. Batch it with `jax.vmap`."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from nmt_jax.decoding.protocol import (
    Hypotheses,
    Step,
    append,
    attended_length,
    empty_hypotheses,
    replicate,
)


def sample(
    step: Step,
    state: PyTree,
    key: PRNGKeyArray,
    *,
    bos_id: int,
    eos_id: int,
    max_length: int,
    samples: int = 1,
    temperature: ArrayLike = 1.0,
    length_cap: ArrayLike | None = None,
    keep_attention: bool = False,
    top_k: ArrayLike | None = None,
    top_p: ArrayLike | None = None,
    draw: Callable[[PRNGKeyArray, Array], Array] = jax.random.categorical,
    while_loop: Callable[..., PyTree] = jax.lax.while_loop,
) -> Hypotheses:
    """Independent draws, each token from P^(1 / temperature), in the order drawn.

    That distribution may be cut to its `top_k` likeliest tokens, and then to the fewest that hold
    `top_p` of what is left (Holtzman et al. 2020). Log-probabilities and scores are the model's
    own, uncut and at temperature 1. `draw` picks a token from each row of logits. The other
    arguments are those of `beam_search`.
    """
    cap = max_length if length_cap is None else jnp.minimum(length_cap, max_length)

    def unfinished(carry: PyTree) -> Array:
        time, drawn, _, _ = carry
        return (time < cap) & ~drawn.finished.all()

    def advance(carry: PyTree) -> PyTree:
        time, drawn, last_tokens, states = carry
        local, attention, states = jax.vmap(step)(states, last_tokens)
        logits = _likeliest(local / temperature, top_k, top_p)
        tokens = draw(jax.random.fold_in(key, time), logits)
        log_probs = drawn.log_probs + local[jnp.arange(samples), tokens]
        longer = append(drawn, time, tokens, attention)._replace(
            log_probs=log_probs, scores=log_probs, finished=tokens == eos_id
        )
        keep_finished = jax.vmap(jnp.where)
        drawn = jax.tree.map(
            lambda old, new: keep_finished(drawn.finished, old, new), drawn, longer
        )
        return time + 1, drawn, tokens, states

    empty = empty_hypotheses(samples, max_length, attended_length(step, state), keep_attention)
    empty = empty._replace(log_probs=jnp.zeros(samples))
    start = jnp.int32(0), empty, jnp.full(samples, bos_id, jnp.int32), replicate(state, samples)
    return while_loop(unfinished, advance, start)[1]


def in_two_draws(key: PRNGKeyArray, logits: Float[Array, "n vocab"]) -> Int[Array, " n"]:
    """A block of tokens, then one in it. That takes 2 sqrt(V) random numbers, not V."""
    (n, size), (first, second) = logits.shape, jax.random.split(key)
    side = math.isqrt(size - 1) + 1
    padded = jnp.pad(logits, ((0, 0), (0, -size % side)), constant_values=-jnp.inf)
    blocks = padded.reshape(n, -1, side)
    block = jax.random.categorical(first, jax.nn.logsumexp(blocks, axis=-1))
    return block * side + jax.random.categorical(second, blocks[jnp.arange(n), block])


def _likeliest(logits: Array, top_k: ArrayLike | None, top_p: ArrayLike | None) -> Array:
    """A token that ties with the last one kept stays too."""
    if top_k is None and top_p is None:
        return logits
    ranked, places = -jnp.sort(-logits), jnp.arange(logits.shape[-1])[None]
    kept = jnp.broadcast_to(True if top_k is None else places < top_k, logits.shape)
    if top_p is not None:
        probabilities = jax.nn.softmax(ranked, where=kept)
        kept &= (places == 0) | (jnp.cumsum(probabilities, axis=-1) - probabilities < top_p)
    least = jnp.min(ranked, axis=-1, keepdims=True, where=kept, initial=jnp.inf)
    return jnp.where(logits >= least, logits, -jnp.inf)
