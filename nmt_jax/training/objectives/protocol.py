"""The settings of the loss, and all that training asks of an objective."""

import dataclasses
from collections.abc import Callable
from typing import Any, Protocol

from flax import struct
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from nmt_jax.config import Settings, setting
from nmt_jax.models.protocol import Variables
from nmt_jax.registry import Registry

OBJECTIVES: Registry[Callable[..., Any]] = Registry("objective", yielding=("risk",))
"""Each is called as `make(model, config=config)`. One that samples gets the tokenizer too."""
register_objective = OBJECTIVES.register


@dataclasses.dataclass(frozen=True, kw_only=True)
class ObjectiveConfig(Settings):
    """The loss."""

    kind: str = setting(
        "ml",
        "ml is maximum likelihood. mixed adds GNMT's expected reward, and risk minimum risk's.",
        chooses=OBJECTIVES,
        only_registered=True,
    )
    label_smoothing: float = setting(
        0.1, "Share of each target's probability spread over the vocabulary.", at_least=0, below=1
    )
    per: str = setting(
        "token", "What the summed loss is divided by.", choices=("token", "sentence")
    )
    guidance: float = setting(
        0.3, "The weight of attention's loss against --data.train_alignments.", at_least=0
    )
    alpha: float = setting(0.017, "The weight of the likelihood in those two.", at_least=0)
    reward: str = setting("gleu", "Their reward: gleu, or one that you register.")
    samples: int = setting(15, "Translations drawn of each sentence.", at_least=2, at_most=256)
    sample_length_ratio: float = setting(
        1.5, "Samples are cut 2 tokens past this many per reference token.", at_least=1, at_most=10
    )

    @property
    def draws_samples(self) -> bool:
        """Whether it reads what its own `sample` and `reward` make of a batch."""
        return all(hasattr(OBJECTIVES[self.kind], name) for name in ("sample", "reward"))


@struct.dataclass
class Totals:
    """Sums over part of a batch. The loss to minimise is the whole batch's `loss / count`.

    A metric is logged over `count` too. "nll" over "tokens" gives the training perplexity.
    """

    loss: Float[Array, ""]
    count: Float[Array, ""]
    metrics: dict[str, Float[Array, ""]]

    def flatten(self) -> dict[str, Float[Array, ""]]:
        return self.metrics | {"loss": self.loss, "count": self.count}


class Objective(Protocol):
    def __call__(
        self, variables: Variables, batch: PyTree, key: PRNGKeyArray, *, rows: Int[Array, " batch"]
    ) -> Totals: ...
