"""A model that is a table: the next token and the attention depend on the time and last token."""

import itertools

import jax.numpy as jnp
import numpy as np

EOS, BOS = 0, 1
IDS = {"bos_id": BOS, "eos_id": EOS}


def random_tables(seed, vocab=3, length=4, source=3):
    rng = np.random.default_rng(seed)
    return (
        np.log(rng.dirichlet(np.full(vocab, 0.7), (length, vocab))),
        rng.dirichlet(np.full(source, 0.4), (length, vocab)),
    )


def step_of(log_probs, attention=None):
    """The state is the time."""

    def step(time, token):
        attended = None if attention is None else jnp.asarray(attention)[time, token]
        return jnp.asarray(log_probs)[time, token], attended, time + 1

    return step


def exhaustive(log_probs, attention, alpha=0.0, beta=0.0):
    """Every finished output as (score, tokens), the best first."""
    length, vocab, _ = log_probs.shape
    scored = []
    for n in range(length):
        for words in itertools.product(range(1, vocab), repeat=n):
            times, before, tokens = np.arange(n + 1), [BOS, *words], [*words, EOS]
            log_prob = log_probs[times, before, tokens].sum()
            coverage = np.log(np.minimum(attention[times, before].sum(axis=0), 1)).sum()
            scored.append((log_prob / ((5 + n + 1) / 6) ** alpha + beta * coverage, tokens))
    return sorted(scored, reverse=True)


def outputs(found):
    """The tokens of the slots in use."""
    rows = zip(found.tokens.tolist(), found.lengths.tolist(), found.scores, strict=True)
    return [tokens[:length] for tokens, length, score in rows if score > -np.inf]
