"""What all architectures share: settings, embeddings, the output layer and initial weights."""

import abc
import dataclasses
import functools
import zlib
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import Array, Bool, Float, Int, PyTree

from nmt_jax.config import Settings, setting
from nmt_jax.errors import UserError
from nmt_jax.models.layers.attention import ATTENTIONS, Memory
from nmt_jax.models.layers.cells import CELLS
from nmt_jax.models.layers.dropout import NO_DROPOUT, Dropout
from nmt_jax.models.layers.encoders import Encoder
from nmt_jax.models.layers.linear import Child, Layer, Linear
from nmt_jax.models.layers.quantization import FIRST_DELTA, GAMMA, from_int8
from nmt_jax.models.layers.softmax import Softmax
from nmt_jax.registry import Registry

Tokens = Int[Array, "batch time"]
Mask = Bool[Array, "batch time"]
Decoded = tuple[Float[Array, "batch time hidden"], Float[Array, "batch time source"], PyTree]
Variables = dict[str, Any]

_INPUT_DEVIATION = 0.25  # Of embedded tokens at the start. At 1, learning is clearly slower.
_SIZE = {"at_least": 1, "at_most": 16384}
_DEPTH = {"at_least": 1, "at_most": 64}


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelConfig(Settings):
    """The network."""

    architecture: str = setting("cs224n", "The wiring: cs224n, gnmt or gnmt_v2.")
    embed_size: int = setting(256, "Width of the embeddings.", **_SIZE)
    hidden_size: int = setting(256, "Units in each recurrent layer and direction.", **_SIZE)
    encoder_size: int | None = setting(
        None, "Units in each layer and direction of the encoder. Unset: hidden_size.", **_SIZE
    )
    layers: int | None = setting(
        None, "Depth of the encoder. Unset: 1 for cs224n, 3 for gnmt and gnmt_v2.", **_DEPTH
    )
    decoder_layers: int | None = setting(
        None, "Depth of the decoder. Unset: the encoder's.", **_DEPTH
    )
    residual: bool = setting(True, "Add each layer's input to its output, from layer 3 up.")
    cell: str = setting("lstm", "The recurrent cell: lstm, or one that you register.")
    attention: str | None = setting(
        None, "multiplicative, additive or normalized. Unset: the architecture's own."
    )
    attention_size: int | None = setting(
        None, "Hidden units of additive and normalized attention. Unset: hidden_size.", **_SIZE
    )
    share_embeddings: bool = setting(
        True, "One embedding for source and target, if they have one vocabulary."
    )
    tie_embeddings: bool = setting(True, "Use the target embedding as the output layer too.")
    dropout: float = setting(0.2, "Share of units dropped in training.", at_least=0, below=1)
    clipping: bool = setting(
        False, "GNMT's bounds on states and logits, which prepare a model for 8 bits."
    )
    init_range: float | None = setting(
        None,
        "Draw every weight from U(-x, x), as the papers do. Unset: scale each by its fan-in.",
        above=0,
    )


class Seq2Seq(Layer, abc.ABC):
    """Base of architectures. A subclass adds a decoder in `setup`, then `encode` and `decode`.

    With clipping, delta is the variable `["clipping"]["delta"]`, and is saved with the weights.
    """

    config: ModelConfig
    source_vocab_size: int
    target_vocab_size: int

    default_layers: ClassVar[int]
    default_attention: ClassVar[str]

    def setup(self) -> None:
        config, size = self.config, self.config.embed_size
        # Tied embeddings start small enough to be an output layer, and are scaled up as inputs.
        self.input_scale = _INPUT_DEVIATION * size**0.5 if config.tie_embeddings else 1.0
        initializer = nn.initializers.normal(_INPUT_DEVIATION / self.input_scale)

        def table(side: str, tokens: int) -> tuple[Array, Array | None]:
            return self.matrix(f"{side}_embedding", initializer, (tokens, size), tokens)

        self.target_table = table("target", self.target_vocab_size)
        self.source_table = (
            self.target_table
            if config.share_embeddings
            else table("source", self.source_vocab_size)
        )
        self.saved_delta = (
            self.variable("clipping", "delta", jnp.float32, FIRST_DELTA).value
            if config.clipping
            else None
        )
        self.softmax = Softmax(self._make_output_layers(), GAMMA if config.clipping else None)
        self.cell_class = CELLS[config.cell]
        self.attention_class = ATTENTIONS[config.attention or self.default_attention]
        units, layers = config.encoder_size or config.hidden_size, self.depths(config)[0]
        self.encoder = self.sublayer(
            Encoder, "encoder", units, layers=layers, residual=config.residual, cell=self.cell_class
        )

    def sublayer(self, cls: type[Child], name: str, *args: Any, **kwargs: Any) -> Child:
        return super().sublayer(cls, name, *args, delta=self.saved_delta, **kwargs)

    def _make_output_layers(self) -> tuple[Linear, ...]:
        hidden_size, embed_size = self.config.hidden_size, self.config.embed_size
        if not self.config.tie_embeddings:
            return (self.linear("softmax", hidden_size, self.target_vocab_size),)
        table, scales = self.target_table
        softmax = self.as_linear(table.T, scales)
        if hidden_size == embed_size:
            return (softmax,)
        return self.linear("bottleneck", hidden_size, embed_size), softmax

    @classmethod
    def depths(cls, config: ModelConfig) -> tuple[int, int]:
        """The numbers of encoder and decoder layers."""
        layers = config.layers or cls.default_layers
        return layers, config.decoder_layers or layers

    @abc.abstractmethod
    def encode(
        self, source: Tokens, mask: Mask, *, dropout: Dropout = NO_DROPOUT
    ) -> tuple[Memory, PyTree]:
        """The memory that attention reads, and the decoder's first state."""

    @abc.abstractmethod
    def decode(
        self, memory: Memory, state: PyTree, tokens: Tokens, *, dropout: Dropout = NO_DROPOUT
    ) -> Decoded:
        """Reads any number of target tokens. Returns features, attention and the next state."""

    def embed_source(self, tokens: Tokens) -> Float[Array, "batch time embed"]:
        return _look_up(tokens, *self.source_table) * self.input_scale

    def embed_target(self, tokens: Tokens) -> Float[Array, "batch time embed"]:
        return _look_up(tokens, *self.target_table) * self.input_scale

    def log_probs(self, features: Float[Array, "*rows hidden"]) -> Float[Array, "*rows vocab"]:
        """The distribution of the next token."""
        return jax.nn.log_softmax(self.softmax.logits(features))

    def token_losses(
        self,
        features: Float[Array, "batch time hidden"],
        targets: Tokens,
        *,
        smoothing: float = 0.0,
    ) -> tuple[Float[Array, "batch time"], Float[Array, "batch time"]]:
        """Each target's cross-entropy with label smoothing, and its negative log-likelihood."""
        return self.softmax.summarize(features, targets).losses(self.target_vocab_size, smoothing)

    def __call__(
        self, source: Tokens, mask: Mask, tokens: Tokens, *, dropout: Dropout = NO_DROPOUT
    ) -> Float[Array, "batch time hidden"]:
        """Teacher forcing: the features that predict the successor of each of `tokens`."""
        memory, state = self.encode(source, mask, dropout=dropout.within("encoder"))
        return self.decode(memory, state, tokens, dropout=dropout.within("decoder"))[0]


def _look_up(tokens: Tokens, table: Array, scales: Array | None) -> Array:
    vectors = jnp.asarray(table)[tokens]
    return vectors if scales is None else from_int8(vectors, jnp.asarray(scales)[tokens], axis=-1)


ARCHITECTURES: Registry[type[Seq2Seq]] = Registry("architecture")
register_architecture = ARCHITECTURES.register


def build_model(config: ModelConfig, source_vocab_size: int, target_vocab_size: int) -> Seq2Seq:
    """The Flax module that `config` describes."""
    if config.share_embeddings and source_vocab_size != target_vocab_size:
        raise UserError("share_embeddings needs one vocabulary for both sides.")
    return ARCHITECTURES[config.architecture](config, source_vocab_size, target_vocab_size)


@functools.partial(jax.jit, static_argnums=0)
def initialize(model: Seq2Seq, key: Array) -> Variables:
    """Initial weights. Each depends on the key and on its own path alone."""
    tokens = jnp.zeros((1, 1), jnp.int32)
    variables = dict(model.init(key, tokens, tokens == 0, tokens))
    if model.config.init_range is not None:
        bound = float(model.config.init_range)  # JAX would refuse a large whole number.

        def uniform(path: Any, weight: Array) -> Array:
            own_key = jax.random.fold_in(key, zlib.crc32(jax.tree_util.keystr(path).encode()))
            drawn = jax.random.uniform(own_key, weight.shape, minval=-bound, maxval=bound)
            return drawn.astype(weight.dtype)

        variables["params"] = jax.tree.map_with_path(uniform, variables["params"])
    return variables
