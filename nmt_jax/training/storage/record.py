"""All that a resume needs besides arrays."""

import base64
import dataclasses
from typing import Any, Self

import jax
from jaxtyping import PyTree

from nmt_jax.bundle import model_for
from nmt_jax.data import Tokenizers
from nmt_jax.models import Role, weight_roles
from nmt_jax.training.config import AVERAGE, RunConfig
from nmt_jax.training.updates.schedules import Plateau


@dataclasses.dataclass
class Progress:
    """How far a run has come.

    Attributes:
        horizon: The steps that the schedule counts against, fixed at the first start.
        first_delta: The clipping bound that the run started from, if the model has one.
        pad_to: The multiple of the batches' lengths, fixed at the first start.
        scored_step: The last step at which dev was scored.
        best_merit: What made `best_step` the best; see `DevScores.merit`.
        declared_roles: False in a run from before weights had roles.
        owes_score: Whether a signal cut short the dev score that was due at this step.
        stop_reason: Why a callback ended the run, if one did.
        revisions_known: How many changes the recipes had had when the run began.
    """

    horizon: int | None
    first_delta: float | None = None
    pad_to: int = 1
    step: int = 0
    seconds: float = 0.0
    scored_step: int = 0
    best_step: int = 0
    best_merit: list[float] = dataclasses.field(default_factory=list)
    plateau: Plateau = dataclasses.field(default_factory=Plateau)
    declared_roles: bool = False
    owes_score: bool = False
    stop_reason: str | None = None
    revisions_known: int = 0


@dataclasses.dataclass(frozen=True)
class Record:
    """A run at one step. `corpus` has a digest of the training pairs, and one of the dev pairs."""

    config: RunConfig
    corpus: dict[str, str]
    tokenizers: Tokenizers
    progress: Progress

    def roles(self) -> PyTree:
        """The roles that the optimiser's state was made for."""
        roles = weight_roles(model_for(self.config.model, self.tokenizers))
        return roles if self.progress.declared_roles else jax.tree.map_with_path(_by_name, roles)

    def to_json(self) -> dict[str, Any]:
        files = self.tokenizers.to_files()
        return {
            "settings": self.config.flatten(),
            "corpus": self.corpus,
            "tokenizer": self.tokenizers.kind,
            "tokenizer_files": {name: base64.b64encode(x).decode() for name, x in files.items()},
            "progress": dataclasses.asdict(self.progress),
        }

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Self:
        files = {name: base64.b64decode(x) for name, x in saved["tokenizer_files"].items()}
        progress = saved["progress"] | {"plateau": Plateau(**saved["progress"]["plateau"])}
        return cls(
            RunConfig().update({AVERAGE: 0.0} | saved["settings"]),  # Older runs lack it.
            saved["corpus"],
            Tokenizers.from_files(saved["tokenizer"], files),
            Progress(**progress),
        )


def _by_name(path: Any, _: Role) -> Role:
    """The rule that older runs started with, and so must keep."""
    is_inner = path[-1].key.endswith("_kernel") and path[-1].key != "softmax_kernel"
    return Role("matrix" if is_inner else "vector")
