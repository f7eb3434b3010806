"""Orbax checkpoints: the weights, the optimiser's state, and one record of all the rest."""

import base64
import dataclasses
import functools
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np
import orbax.checkpoint as ocp

from nmt_jax.data import Tokenizers
from nmt_jax.errors import UserError
from nmt_jax.training.config import RunConfig
from nmt_jax.training.optimizers import TrainState
from nmt_jax.training.schedules import Plateau

FORMAT = 1


@dataclasses.dataclass
class Progress:
    """How far a run has come.

    Attributes:
        horizon: The steps that the schedule counts against, fixed at the first start.
        first_delta: The clipping bound that the run started from, if the model has one.
        scored_step: The last step at which dev was scored.
        best_merit: What made `best_step` the best; see `DevScores.merit`.
    """

    horizon: int | None
    first_delta: float | None = None
    step: int = 0
    seconds: float = 0.0
    scored_step: int = 0
    best_step: int = 0
    best_merit: list[float] = dataclasses.field(default_factory=list)
    plateau: Plateau = dataclasses.field(default_factory=Plateau)


@dataclasses.dataclass(frozen=True)
class Record:
    """All that a resume needs besides arrays. `corpus` has a digest of the train and dev pairs."""

    config: RunConfig
    corpus: dict[str, str]
    tokenizers: Tokenizers
    progress: Progress

    def to_json(self) -> dict[str, Any]:
        files = self.tokenizers.to_files()
        return {
            "format": FORMAT,
            "settings": self.config.flatten(),
            "corpus": self.corpus,
            "tokenizer": self.tokenizers.kind,
            "tokenizer_files": {name: base64.b64encode(x).decode() for name, x in files.items()},
            "progress": dataclasses.asdict(self.progress),
        }

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Self:
        if saved["format"] != FORMAT:
            raise UserError(
                f"The checkpoints have format {saved['format']}, and this release reads {FORMAT}. "
                "Upgrade nmt_jax."
            )
        files = {name: base64.b64decode(x) for name, x in saved["tokenizer_files"].items()}
        progress = saved["progress"] | {"plateau": Plateau(**saved["progress"]["plateau"])}
        return cls(
            RunConfig().update(saved["settings"]),
            saved["corpus"],
            Tokenizers.from_files(saved["tokenizer"], files),
            Progress(**progress),
        )


class Checkpoints:
    """A folder with a numbered checkpoint for each kept step. Saves are whole or absent."""

    def __init__(self, folder: Path, *, read_only: bool = False) -> None:
        """A reader that is not the trainer is `read_only`, and leaves a save in progress alone."""
        self._folder, self._read_only = folder.absolute(), read_only

    @functools.cached_property
    def _manager(self) -> ocp.CheckpointManager:
        """Made on first use, because it creates the folder."""
        options = ocp.CheckpointManagerOptions(
            enable_async_checkpointing=False, cleanup_tmp_directories=not self._read_only
        )
        return ocp.CheckpointManager(self._folder, options=options)

    def steps(self) -> list[int]:
        return sorted(self._manager.all_steps()) if self._folder.exists() else []

    def save(self, state: TrainState, record: Record) -> None:
        """Adds a checkpoint, then deletes all but the latest few and the best."""
        progress = record.progress
        items = ocp.args.Composite(
            state=ocp.args.StandardSave(jax.device_get(state)),
            record=ocp.args.JsonSave(record.to_json()),
        )
        self._manager.save(progress.step, args=items, force=True)
        for step in self.steps()[: -record.config.train.keep_checkpoints]:
            if step not in (progress.best_step, progress.plateau.best_step):
                self._manager.delete(step)

    def read_record(self, step: int) -> Record:
        return Record.from_json(self._restore(step, "record", ocp.args.JsonRestore()))

    def read_state(self, step: int, like: TrainState) -> TrainState:
        """A state of NumPy arrays, with the structure of `like`."""
        target = jax.tree.map(lambda x: np.empty(x.shape, x.dtype), like)
        return self._restore(step, "state", ocp.args.StandardRestore(target))

    def _restore(self, step: int, item: str, how: Any) -> Any:
        try:
            return self._manager.restore(step, args=ocp.args.Composite(**{item: how}))[item]
        except Exception as error:  # Orbax and TensorStore raise many kinds, Exception included.
            raise UserError(
                f"The checkpoint {self._folder / str(step)} is damaged ({type(error).__name__}). "
                "Move it away to resume from the one before."
            ) from error
