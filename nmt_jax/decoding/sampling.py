"""Ancestral sampling for one sentence. Batch it with `jax.vmap`."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, PRNGKeyArray, PyTree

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
) -> Hypotheses:
    """Independent draws, each token from P^(1 / temperature), in the order drawn.

    Their log-probabilities and scores are the model's own, at temperature 1. The other arguments
    are those of `beam_search`.
    """
    cap = max_length if length_cap is None else jnp.minimum(length_cap, max_length)

    def unfinished(carry: PyTree) -> Array:
        time, drawn, _, _ = carry
        return (time < cap) & ~drawn.finished.all()

    def advance(carry: PyTree) -> PyTree:
        time, drawn, last_tokens, states = carry
        local, attention, states = jax.vmap(step)(states, last_tokens)
        tokens = jax.random.categorical(jax.random.fold_in(key, time), local / temperature)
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
    return jax.lax.while_loop(unfinished, advance, start)[1]
