"""Our encoder inside a classifier in Flax NNX. The label is a sequence's first token."""

import numpy as np
import optax
from flax import nnx

from nmt_jax.models import Encoder

CLASSES, SIZE, STEPS = 4, 8, 60


class Classifier(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Embed(CLASSES, SIZE, rngs=rngs)
        self.encoder = nnx.bridge.ToNNX(Encoder(SIZE), rngs=rngs)
        self.encoder.lazy_init(np.zeros((1, 1, SIZE)), np.ones((1, 1), bool))
        self.output = nnx.Linear(2 * SIZE, CLASSES, rngs=rngs)

    def __call__(self, tokens):
        _, (h, _) = self.encoder(self.embed(tokens), np.ones(tokens.shape, bool))
        return self.output(h)


@nnx.jit
def step(model, optimizer, tokens):
    def loss(model):
        return optax.softmax_cross_entropy_with_integer_labels(model(tokens), tokens[:, 0]).mean()

    optimizer.update(model, nnx.grad(loss)(model))


def main():
    model, rng = Classifier(nnx.Rngs(0)), np.random.default_rng(0)
    optimizer = nnx.Optimizer(model, optax.adam(0.03), wrt=nnx.Param)
    for _ in range(STEPS):
        step(model, optimizer, rng.integers(CLASSES, size=(100, 6)))
    unseen = rng.integers(CLASSES, size=(100, 6))
    print(f"Accuracy: {np.mean(model(unseen).argmax(axis=1) == unseen[:, 0]):.2f}")


if __name__ == "__main__":
    main()
