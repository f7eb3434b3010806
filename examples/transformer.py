"""A Transformer (Vaswani et al. 2017) from stock Flax layers, normalised before each sublayer.

    nmt-jax train --import=examples.transformer --recipe=quickstart --workdir=runs/transformer \\
        --model.architecture=transformer --model.transformer.heads=2 --schedule.kind=inverse_sqrt

Its width is --model.embed_size. Give --import to translate too.
"""

import dataclasses

import jax
import jax.numpy as jnp
from flax import linen as nn

from nmt_jax import Settings, UserError, setting
from nmt_jax.models import Model, register_architecture
from nmt_jax.training import register_schedule


@dataclasses.dataclass(frozen=True)
class TransformerSettings(Settings):
    heads: int = setting(4, "Attention heads. They divide embed_size.", at_least=1)
    expansion: int = setting(4, "The feed-forward layer's width, in embed_sizes.", at_least=1)


def idle(config):
    names = "hidden_size", "encoder_size", "cell", "attention", "attention_size"
    return {f"model.{name}": "a Transformer has no recurrent layers" for name in names}


def drop(module, x):
    """The library provides the stream "dropout" in training only."""
    return nn.Dropout(module.config.dropout)(x, deterministic=not module.has_rng("dropout"))


class Attention(nn.Module):
    size: int
    heads: int
    dtype: jnp.dtype

    def setup(self):
        shape = self.heads, self.size // self.heads
        self.query, self.key, self.value = (nn.DenseGeneral(shape, dtype=self.dtype) for _ in "qkv")
        self.out = nn.DenseGeneral(self.size, axis=(-2, -1), dtype=self.dtype)

    def keys_and_values(self, x):
        return self.key(x).astype(jnp.float32), self.value(x).astype(jnp.float32)

    def __call__(self, x, keys, values, visible):
        weights = nn.dot_product_attention_weights(self.query(x), keys, mask=visible[:, None])
        return self.out(jnp.einsum("bhts,bshd->bthd", weights, values)), weights.mean(axis=1)


class Block(nn.Module):
    config: Settings
    dtype: jnp.dtype

    def setup(self):
        size, own = self.config.embed_size, self.config.part(TransformerSettings)
        self.own, self.cross = (Attention(size, own.heads, self.dtype) for _ in range(2))
        self.norms = [nn.LayerNorm() for _ in range(3)]
        self.up, self.down = (nn.Dense(n, dtype=self.dtype) for n in (own.expansion * size, size))

    @nn.compact
    def __call__(self, x, visible, cache=None, slots=None, memory=None):
        """A decoder's block also writes its `slots` of the cache, and reads the memory."""

        def add(x, update):
            return x * self.config.residual + drop(self, update).astype(jnp.float32)

        y, weights = self.norms[0](x), None
        new = self.own.keys_and_values(y)
        if cache is not None:
            new = tuple(
                a + jnp.einsum("btl,bthd->blhd", slots, b) for a, b in zip(cache, new, strict=True)
            )
        x = add(x, self.own(y, *new, visible)[0])
        if memory is not None:
            context, weights = self.cross(self.norms[1](x), *memory)
            x = add(x, context)
        return add(x, self.down(nn.relu(self.up(self.norms[2](x))))), weights, new


class Stack(nn.Module):
    config: Settings
    layers: int
    dtype: jnp.dtype

    def setup(self):
        # With these names, a run logs each layer's gradient norm.
        self.layer = {str(i + 1): Block(self.config, self.dtype) for i in range(self.layers)}
        self.norm = nn.LayerNorm()

    @nn.compact
    def __call__(self, x, positions, visible, caches=None, slots=None, memories=None):
        half = x.shape[-1] // 2
        angles = positions[..., None] / 10_000 ** (jnp.arange(half)[None, None] / half)
        x, new = drop(self, x + jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=-1)), []
        for i, block in enumerate(self.layer.values()):
            x, weights, cache = block(
                x, visible, caches and caches[i], slots, memories and memories[i]
            )
            self.sow("intermediates", "layer", x)  # For `Translator.probe`.
            new.append(cache)
        return self.norm(x), weights, new


@register_architecture("transformer", settings=TransformerSettings, idle=idle)
class Transformer(Model):
    def setup(self):
        config, size = self.config, self.config.embed_size
        if size % 2 or size % config.part(TransformerSettings).heads:
            raise UserError("--model.embed_size must be even, and a multiple of the heads.")
        self.target = nn.Embed(self.target_vocab_size, size)
        self.source = None if config.share_embeddings else nn.Embed(self.source_vocab_size, size)
        self.output = None if config.tie_embeddings else nn.Dense(self.target_vocab_size)
        self.encoder = Stack(config, config.layers or 3, self.dtype)
        self.decoder = Stack(config, config.decoder_layers or config.layers or 3, self.dtype)

    def embed_source(self, tokens):
        return (self.source or self.target)(tokens) * self.config.embed_size**0.5

    def embed_target(self, tokens):
        return self.target(tokens) * self.config.embed_size**0.5

    def encode(self, source, mask, *, dropout=None):
        positions, visible = jnp.arange(source.shape[1])[None], mask[:, None]
        x, _, _ = self.encoder(self.embed_source(source), positions, visible)
        return [(*block.cross.keys_and_values(x), visible) for block in self.decoder.layer.values()]

    def start_decoder(self, encoded, max_length):
        rows, _, *head_shape = encoded[0][0].shape
        empty = jnp.zeros((rows, max_length, *head_shape))
        return encoded, (jnp.zeros(rows, jnp.int32), [(empty, empty)] * len(encoded))

    def decode(self, memory, state, tokens, *, dropout=None):
        done, caches = state
        positions = done[:, None] + jnp.arange(tokens.shape[1])[None]
        slots = jax.nn.one_hot(positions, caches[0][0].shape[1])
        visible = jnp.arange(slots.shape[2])[None, None] <= positions[..., None]
        y = self.embed_target(tokens)
        features, attention, caches = self.decoder(y, positions, visible, caches, slots, memory)
        return features, attention, (done + tokens.shape[1], caches)

    def log_probs(self, features):
        return nn.log_softmax((self.output or self.target.attend)(features))


@register_schedule("inverse_sqrt")
def inverse_square_root(config, step, horizon):
    """A factor of --schedule.learning_rate. The library adds the linear warm-up."""
    return min(1, max(1, config.warmup_steps) / (step + 1)) ** 0.5
