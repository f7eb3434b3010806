"""Our encoder inside someone else's classifier, in Flax Linen.

The task needs order and the mask: the label is the last real token of a padded sequence.
"""

import jax
import numpy as np
import optax
from flax import linen as nn

from nmt_jax.models import Encoder

CLASSES, SIZE, STEPS = 4, 8, 60


def make_data(seed, count):
    rng = np.random.default_rng(seed)
    tokens, lengths = rng.integers(CLASSES, size=(count, 6)), rng.integers(1, 7, count)
    return tokens, np.arange(6)[None] < lengths[:, None], tokens[np.arange(count), lengths - 1]


def cross_entropy(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


class Classifier(nn.Module):
    @nn.compact
    def __call__(self, tokens, mask):
        _, (h, _) = Encoder(SIZE, layers=2)(nn.Embed(CLASSES, SIZE)(tokens), mask)
        return nn.Dense(CLASSES)(h)


def train(tokens, mask, labels):
    model, optimizer = Classifier(), optax.adam(0.03)

    @jax.jit
    def step(params, state):
        gradient = jax.grad(lambda p: cross_entropy(model.apply(p, tokens, mask), labels))(params)
        updates, state = optimizer.update(gradient, state)
        return optax.apply_updates(params, updates), state

    params = jax.jit(model.init)(jax.random.key(0), tokens, mask)
    state = optimizer.init(params)
    for _ in range(STEPS):
        params, state = step(params, state)
    return model.bind(params)


def main():
    classify = train(*make_data(seed=0, count=150))
    tokens, mask, labels = make_data(seed=1, count=100)
    print(f"Accuracy: {np.mean(classify(tokens, mask).argmax(axis=1) == labels):.2f}")


if __name__ == "__main__":
    main()
