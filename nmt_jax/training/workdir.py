"""The folder of a run."""

import contextlib
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import filelock

from nmt_jax.config import as_text
from nmt_jax.errors import UserError
from nmt_jax.files import PathLike, contents, local_path, write_lines
from nmt_jax.registry import user_modules
from nmt_jax.training.config import RunConfig

_LOG_SUFFIXES = (".log", ".out", ".err")  # A shell or a scheduler may create these before we start.


class Workdir:
    def __init__(self, path: PathLike) -> None:
        self.path = local_path(path).absolute()
        self.flags = self.path / "flags.cfg"
        self.metrics = self.path / "metrics.jsonl"
        self.curve = self.path / "learning_curve.png"
        self.checkpoints = self.path / "checkpoints"
        self.model = self.path / "model"
        self.results = self.path / "results.json"

    def text(self, split: str, side: str) -> Path:
        """The "source", "reference" or "hypothesis" lines of "dev" or "test"."""
        return self.path / f"{split}.{side}.txt"

    def check_is_ours(self) -> None:
        """Refuses a folder that holds anything but a run."""
        found = [path for path in contents(self.path) if path.suffix not in _LOG_SUFFIXES]
        if found and self.flags not in found:
            raise UserError(
                f"{self.path} holds {found[0].name} and is not the workdir of a run. "
                "Give a new or empty folder."
            )

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Creates the folder, and keeps other trainers out. A lock dies with its process."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            with filelock.FileLock(self.path / ".lock", blocking=False):
                yield
        except filelock.Timeout:
            raise UserError(f"Another process is training in {self.path}.") from None

    def has_flags(self, config: RunConfig) -> bool:
        lines = "".join(f"{line}\n" for line in _flag_lines(config))
        return self.flags.exists() and self.flags.read_bytes() == lines.encode()

    def write_flags(self, config: RunConfig) -> None:
        write_lines(self.flags, _flag_lines(config))

    def write_results(self, results: dict[str, Any]) -> None:
        write_lines(self.results, [json.dumps(results, indent=2)])


def _flag_lines(config: RunConfig) -> Iterable[str]:
    yield from (f"--import={module}" for module in user_modules())
    yield from (f"--{name}={as_text(value)}" for name, value in config.flatten().items())
