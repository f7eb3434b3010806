"""A model without attention or a cell, as a user would write it. It compiles at once."""

import dataclasses

import jax.numpy as jnp
from flax import linen as nn

from nmt_jax import Settings, setting
from nmt_jax.models import Model, register_architecture


@dataclasses.dataclass(frozen=True)
class BagSettings(Settings):
    width: int = setting(8, "Of the hidden layer.", at_least=1)
    note: str | None = setting(None, "Changes nothing.", resumable=True)


@register_architecture("bag", settings=BagSettings)
class BagOfWords(Model):
    """Predicts from the sum of the source's embeddings and of the target's so far."""

    def setup(self):
        size = self.config.embed_size
        self.sources = nn.Embed(self.source_vocab_size, size)
        self.targets = nn.Embed(self.target_vocab_size, size)
        self.hidden = nn.Dense(self.config.part(BagSettings).width)
        self.norm, self.output = nn.LayerNorm(), nn.Dense(self.target_vocab_size)
        self.drop = nn.Dropout(self.config.dropout)

    def embed_source(self, tokens):
        return self.sources(tokens)

    def embed_target(self, tokens):
        return self.targets(tokens)

    def encode(self, source, mask, *, dropout=None):
        memory = jnp.sum(self.embed_source(source), axis=1, where=mask[..., None])
        return memory, jnp.zeros_like(memory)

    def decode(self, memory, state, tokens, *, dropout=None):
        sums = state[:, None] + jnp.cumsum(self.embed_target(tokens), axis=1)
        hidden = jnp.tanh(self.hidden(self.norm(sums + memory[:, None])))
        return self.drop(hidden, deterministic=not self.has_rng("dropout")), None, sums[:, -1]

    def log_probs(self, features):
        return nn.log_softmax(self.output(features))
