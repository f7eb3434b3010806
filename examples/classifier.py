"""Our encoder inside someone else's classifier, from Flax Linen and from NNX.

The task needs order and the mask: the label is the last real token of a padded sequence.
"""

import jax
import numpy as np
import optax
from flax import linen as nn
from flax import nnx

from nmt_jax.models import Encoder

CLASSES, SIZE, STEPS = 4, 8, 60


def make_data(seed, count):
    rng = np.random.default_rng(seed)
    tokens, lengths = rng.integers(CLASSES, size=(count, 6)), rng.integers(1, 7, count)
    return tokens, np.arange(6)[None] < lengths[:, None], tokens[np.arange(count), lengths - 1]


def cross_entropy(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


class LinenClassifier(nn.Module):
    @nn.compact
    def __call__(self, tokens, mask):
        _, (h, _) = Encoder(SIZE, layers=2)(nn.Embed(CLASSES, SIZE)(tokens), mask)
        return nn.Dense(CLASSES)(h)


def train_linen(tokens, mask, labels):
    model, optimizer = LinenClassifier(), optax.adam(0.03)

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


class NNXClassifier(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Embed(CLASSES, SIZE, rngs=rngs)
        self.encoder = nnx.bridge.ToNNX(Encoder(SIZE, layers=2), rngs=rngs)
        self.encoder.lazy_init(np.zeros((1, 1, SIZE)), np.ones((1, 1), bool))
        self.output = nnx.Linear(SIZE, CLASSES, rngs=rngs)

    def __call__(self, tokens, mask):
        _, (h, _) = self.encoder(self.embed(tokens), mask)
        return self.output(h)


def train_nnx(tokens, mask, labels):
    model = NNXClassifier(nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adam(0.03), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda m: cross_entropy(m(tokens, mask), labels))(model))

    for _ in range(STEPS):
        step(model, optimizer)
    return model


def main():
    tokens, mask, labels = make_data(seed=1, count=100)
    for name, train in (("Linen", train_linen), ("NNX", train_nnx)):
        classify = train(*make_data(seed=0, count=150))
        print(f"{name} accuracy: {np.mean(classify(tokens, mask).argmax(axis=1) == labels):.2f}")


if __name__ == "__main__":
    main()
