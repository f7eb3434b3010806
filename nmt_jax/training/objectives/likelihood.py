"""What training minimises. An objective returns sums, which its caller divides once."""

import dataclasses
from typing import Protocol

import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from nmt_jax.config import Settings, setting
from nmt_jax.data import Batch
from nmt_jax.data.tokenizers.base import PAD
from nmt_jax.models import Dropout, Seq2Seq
from nmt_jax.models.layers.summed_loss import summed_losses
from nmt_jax.models.seq2seq import Variables


@dataclasses.dataclass(frozen=True, kw_only=True)
class ObjectiveConfig(Settings):
    """The loss."""

    kind: str = setting(
        "ml",
        "ml is maximum likelihood. mixed adds GNMT's expected reward, to refine a trained model.",
        choices=("ml", "mixed"),
    )
    label_smoothing: float = setting(
        0.1, "Share of each target's probability spread over the vocabulary.", at_least=0, below=1
    )
    per: str = setting(
        "token", "What the summed loss is divided by.", choices=("token", "sentence")
    )
    alpha: float = setting(0.017, "The weight of the likelihood in mixed.", at_least=0)
    reward: str = setting("gleu", "The reward in mixed: gleu, or one that you register.")
    samples: int = setting(15, "Translations drawn of each sentence.", at_least=2, at_most=256)
    sample_length_ratio: float = setting(
        1.5, "Samples are cut 2 tokens past this many per reference token.", at_least=1, at_most=10
    )


@struct.dataclass
class Totals:
    """Sums over part of a batch. The loss to minimise is the whole batch's `loss / count`."""

    loss: Float[Array, ""]
    count: Float[Array, ""]
    metrics: dict[str, Float[Array, ""]]

    def flatten(self) -> dict[str, Float[Array, ""]]:
        return self.metrics | {"loss": self.loss, "count": self.count}


class Objective(Protocol):
    def __call__(
        self, variables: Variables, batch: PyTree, key: PRNGKeyArray, *, rows: Int[Array, " batch"]
    ) -> Totals: ...


@dataclasses.dataclass(frozen=True)
class MaximumLikelihood:
    """The negative of GNMT's O_ML (equation 7), with optional label smoothing."""

    model: Seq2Seq
    _: dataclasses.KW_ONLY
    config: ObjectiveConfig = dataclasses.field(default_factory=ObjectiveConfig)

    def __call__(
        self,
        variables: Variables,
        batch: Batch,
        key: PRNGKeyArray,
        *,
        rows: Int[Array, " batch"] | None = None,
    ) -> Totals:
        """`rows` number this part's sentences in the whole batch, so each keeps its dropout."""
        model = self.model.bind(variables)
        rows = jnp.arange(len(batch.source)) if rows is None else rows
        dropout = Dropout.for_rows(model.config.dropout, key, rows)
        features = model(batch.source, batch.source != PAD, batch.target_input, dropout=dropout)
        smoothing, real = self.config.label_smoothing, batch.target != PAD
        if type(model).token_losses is Seq2Seq.token_losses:
            loss, nll = summed_losses(model.softmax, features, batch.target, real, smoothing)
        else:
            losses = model.token_losses(features, batch.target, smoothing=smoothing)
            loss, nll = (jnp.sum(x, where=real) for x in losses)

        tokens, sentences = (jnp.sum(x, dtype=jnp.float32) for x in (real, real[:, 0]))
        metrics = {"nll": nll, "tokens": tokens, "sentences": sentences}
        count = tokens if self.config.per == "token" else sentences
        return Totals(loss, count, metrics)
