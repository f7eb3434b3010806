"""A training loop of one's own, with Optax and our objective, on the synthetic toy-es-en."""

import random

import jax
import optax

from nmt_jax import Translator
from nmt_jax.bundle import Bundle, BundleConfig
from nmt_jax.data import DataConfig, TokenizerConfig, Tokenizers, load_splits, make_batch
from nmt_jax.evaluation import evaluate
from nmt_jax.models import ModelConfig, build_model, initialize
from nmt_jax.training import MaximumLikelihood

STEPS, ROWS = 400, 32


def main():
    splits = load_splits(DataConfig(name="toy-es-en"))
    tokenizers = Tokenizers.train(splits.train, TokenizerConfig(vocab_size=600))
    pairs = [(tokenizers.source.encode(s), tokenizers.target.encode(t)) for s, t in splits.train]
    width = 1 + max(len(ids) for pair in pairs for ids in pair)  # One shape compiles once.

    config = ModelConfig(embed_size=32, hidden_size=32, dropout=0.1)
    model = build_model(config, len(tokenizers.source), len(tokenizers.target))
    objective, optimizer = MaximumLikelihood(model), optax.adam(0.02)

    @jax.jit
    def update(variables, state, batch, step):
        def mean_loss(variables):
            totals = objective(variables, batch, jax.random.key(step))
            return totals.loss / totals.count

        changes, state = optimizer.update(jax.grad(mean_loss)(variables), state)
        return optax.apply_updates(variables, changes), state

    variables, rng = initialize(model, jax.random.key(0)), random.Random(0)
    state = optimizer.init(variables)
    for step in range(STEPS):
        sources, targets = zip(*rng.sample(pairs, ROWS), strict=True)
        batch = make_batch(sources, targets, ROWS, (width, width))
        variables, state = update(variables, state, batch, step)

    bundle = Bundle(BundleConfig(model=config), variables, tokenizers)  # `bundle.save` keeps it.
    sources, references = zip(*splits.dev, strict=True)
    print(f"Dev BLEU: {evaluate(Translator(bundle).translate(sources), references)['bleu']:.1f}")


if __name__ == "__main__":
    main()
