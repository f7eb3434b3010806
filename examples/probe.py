"""Looks inside a trained model: each layer's states, each token's probability, and saliency."""

import numpy as np

from nmt_jax import Translator


def main():
    translator = Translator.load("builtin:es-en")
    [probe] = translator.probe(["Mi hermana no come pescado."], ["My sister doesn't eat meat."])

    for name, states in probe.states.items():
        print(f"{name}: {states.shape[0]} tokens by {states.shape[1]} units")

    print("The probability of each target token:")
    for piece, log_prob in zip(probe.pieces, probe.log_probs, strict=True):
        print(f"  {piece:12}{np.exp(log_prob):.3f}")

    print("The gradient of their log-probability at each source embedding, as a share:")
    norms = np.linalg.norm(probe.source_gradient, axis=1)
    for piece, share in zip(probe.source_pieces, norms / norms.sum(), strict=True):
        print(f"  {piece:12}{share:.3f}")


if __name__ == "__main__":
    main()
