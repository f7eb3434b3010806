"""A study's folder: which run lives where, and training the ones that are missing."""

import contextlib
import dataclasses
import json
import logging
import re
import shlex
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax

from nmt_jax.ablation.effects import effective_settings
from nmt_jax.ablation.grid import Arm, Cell, Use, idle_flags, in_cell, make_cells
from nmt_jax.ablation.outcomes import Outcome, outcome_of, with_search_times
from nmt_jax.ablation.plots import draw_plots
from nmt_jax.ablation.report import add_set, make_report
from nmt_jax.ablation.tables import write_tables
from nmt_jax.buckets import Location
from nmt_jax.bundle import BundleConfig, model_for
from nmt_jax.config import as_text, describe
from nmt_jax.data.text import read_lines
from nmt_jax.errors import UserError
from nmt_jax.files import PathLike, contents, locate, new_folder, write_lines
from nmt_jax.locks import exclusive
from nmt_jax.registry import user_modules
from nmt_jax.training import RunConfig, train
from nmt_jax.training.batches import encode_parts
from nmt_jax.training.config import AVERAGE, TrainConfig
from nmt_jax.training.start import first_start
from nmt_jax.training.step import make_optimizer, shared_steps
from nmt_jax.training.storage.workdir import LOG_SUFFIXES, Workdir
from nmt_jax.training.vocabulary import check_marks

logger = logging.getLogger(__name__)

_IDENTITY, _PLATFORM = "cell.json", "platform.txt"
_DATA_SUFFIXES = (*LOG_SUFFIXES, ".sh", ".txt")  # Such as the saved output of a dry run.


class Study:
    """A grid of runs in `workdir`. Making one checks every cell and prepares the shared data.

    Args:
        vary: Dotted names with their values. The first value of each is the baseline's. Beside
            a run's settings, "ensemble" is a number of runs and "int8" is true or false.
        arms: Names, each with the settings that it changes or with a whole `RunConfig`. The first
            is the baseline. Each is tried with every combination in `vary`, which may be empty.
            With `train.init_from` as "arm:NAME", each seed continues that arm's run.
        seeds: Runs of each cell, with seeds from `config.train.seed` up.
    """

    def __init__(
        self,
        config: RunConfig,
        workdir: PathLike,
        vary: Mapping[str, Sequence[Any]],
        *,
        arms: Mapping[str, Arm] | None = None,
        seeds: int = 3,
    ) -> None:
        self._path = locate(workdir).absolute()
        others = [x for x in contents(self._path) if x.suffix not in _DATA_SUFFIXES]
        if others and not any(self._path.glob(f"runs/*/{_IDENTITY}")):
            raise UserError(f"{self._path} holds {others[0].name} and no study. Give a new folder.")
        # An unset precision keeps the meaning that it had where the study began.
        first = self._path / "runs" / _PLATFORM
        self._platform = "".join(read_lines(first)) if first.exists() else jax.default_backend()
        self._cells = make_cells(config, vary, seeds, arms, self._platform)
        self._seeds = range(first_seed := self._cells[0].config.train.seed, first_seed + seeds)
        precisions = dict.fromkeys(str(cell.config.train.precision) for cell in self._cells)
        logger.info(
            "The runs are in %s (--train.precision), on any device.", " and ".join(precisions)
        )
        self._check_references("dev")
        trainings = {_preparation(cell): cell for cell in reversed(self._cells)}
        prepared = {key: self._prepare(cell) for key, cell in reversed(trainings.items())}
        pairs = [prepared[_preparation(cell)] for cell in self._cells]
        self._pairs = [count for count, _ in pairs]
        self._notes = idle_flags(self._cells) + _different_pairs(self._cells, pairs)
        for note in self._notes:
            logger.warning("%s", note)
        self._folders = self._claim_folders()

    def commands(self) -> list[str]:
        """A shell command for each run that has not finished. They can run in any order.

        One that continues another arm's run is listed once that has finished.
        """
        start = [sys.executable, "-m", "nmt_jax_cli", "train"]
        start += [f"--import={module}" for module in user_modules()]
        defaults, lines = _defaults(), []
        for config, run, origin in self._missing():
            if origin and not origin.read_results():
                logger.info("%s waits for the run that it continues. Ask again then.", run.path)
                continue
            changed = [(n, x) for n, x in config.flatten().items() if x != defaults[n]]
            flags = [f"--{name}={as_text(value)}" for name, value in changed]
            lines.append(shlex.join([*start, f"--workdir={run.path}", *flags]))
        return lines

    @shared_steps()
    def train(self) -> None:
        """Trains or resumes each run that has not finished. One that fails stops no other."""
        missing = list(self._missing())
        for number, (config, run, origin) in enumerate(missing, start=1):
            if origin and not origin.read_results():
                continue
            logger.info("Run %d of %d: %s", number, len(missing), run.path)
            try:
                train(config, run.path)
            except Exception as error:
                logger.warning("This run failed. %s", error)
                run.note_failure(error)
            if any(later.path.parent != run.path.parent for _, later, _ in missing[number:][:1]):
                jax.clear_caches()  # Only seeds of one cell share their programs.

    def report(self, *, split: str = "dev", time_search: bool = False) -> dict[str, Any]:
        """Scores the finished runs, writes tables and plots, and returns `report.json`."""
        self._check_references(split)
        outcomes, report = self._report_on(split, 0, time_search)
        if len(sets := self._cells[0].sets(split)) > 1:
            for index, part in enumerate(sets):
                add_set(report, part.label, self._report_on(split, index)[1] if index else report)
        folder = self._path / "test" if split == "test" else self._path
        folder.mkdir(exist_ok=True)
        write_tables(report, folder)
        draw_plots(report, outcomes, folder)
        return report

    def _report_on(
        self, split: str, index: int, timed: bool = False
    ) -> tuple[list[list[Outcome]], dict[str, Any]]:
        def outcome(cell: Cell, folder: Location, seed: int) -> Outcome:
            runs = [_run(folder, x) for x in self._members(cell, seed)]
            return outcome_of(cell, seed, runs, split, index)

        outcomes = [
            [outcome(cell, folder, seed) for seed in self._seeds]
            for cell, folder in zip(self._cells, self._folders, strict=True)
        ]
        outcomes = with_search_times(self._cells, outcomes, split) if timed else outcomes
        return outcomes, make_report(self._cells, outcomes, self._pairs, split, self._notes, index)

    def _members(self, cell: Cell, seed: int) -> range:
        """The seeds of one ensemble. No two of a cell's share a run."""
        return range(seed, seed + cell.use.ensemble * len(self._seeds), len(self._seeds))

    def _check_references(self, split: str) -> None:
        if split not in ("dev", "test"):
            raise UserError(f"The split must be dev or test, not {split!r}.")
        first, *others = (
            [cell.references(split, i) for i in range(len(cell.sets(split)))]
            for cell in self._cells
        )
        if any(references != first for references in others):
            raise UserError(
                f"The cells have different {split} references, so their scores cannot be compared. "
                f"Give them one set, with --data.{split}_source and --data.{split}_target."
            )

    def _prepare(self, cell: Cell) -> tuple[int, str]:
        """The number of its training pairs, and their digest."""
        first = cell.lineage[0]  # Its network and tokenizers are those of all that continue it.
        with in_cell(cell.label):
            own, tokenizers, _ = first_start(
                first.config, first.splits, Workdir(self._path / "runs")
            )
            config = dataclasses.replace(cell.config, model=own.model, decode=cell.decode)
            # Making the optimiser checks --train.freeze.
            make_optimizer(config, model_for(config.model, tokenizers), None)
            check_marks(config, cell.splits, tokenizers)
            kept = encode_parts(config, cell.splits.train, tokenizers)
        return sum(len(x.sources.lengths) for x in kept), " ".join(x.digest for x in kept)

    def _claim_folders(self) -> list[Location]:
        """Runs are found by what was trained, so a grid can grow or change its order."""
        runs, defaults = self._path / "runs", _defaults() | {AVERAGE: 0}
        runs.mkdir(parents=True, exist_ok=True)
        with exclusive(runs / ".lock"):
            cells = (x for x in contents(runs) if (x / _IDENTITY).is_file())
            known = {folder: _read_identity(folder / _IDENTITY) for folder in cells}

            def folder_of(cell: Cell) -> Location:
                for folder, identity in known.items():
                    # A setting that is newer than the folder had its default's behaviour.
                    if (
                        defaults | self._completed(identity, folder, cell)
                        == defaults | cell.training
                    ):
                        return folder
                folder = _unused_name(runs, cell)
                with new_folder(folder) as place:
                    write_lines(place / _IDENTITY, [json.dumps(cell.training, indent=2)])
                known[folder] = cell.training
                return folder

            folders = [folder_of(cell) for cell in self._cells]
            if not (runs / _PLATFORM).exists():
                write_lines(runs / _PLATFORM, [self._platform])
            return folders

    def _completed(self, identity: dict[str, Any], folder: Location, cell: Cell) -> dict[str, Any]:
        """An older folder may leave out its precision, and settings that were taken for idle."""
        saved: Any = next(folder.glob("seed-*/model/model.json"), None)
        settings = _read_identity(saved).get("settings", {}) if saved else {}
        network = {}
        if settings.get("model.architecture") == cell.config.model.architecture:
            with contextlib.suppress(UserError):  # It may have a part that is not imported now.
                model = BundleConfig().update(settings).model
                trained = effective_settings(dataclasses.replace(cell.config, model=model))
                network = {
                    x: trained[x] for x in trained if x.startswith("model.") and x in cell.training
                }
        precision = TrainConfig().update({"precision": identity.get("train.precision")})
        return network | identity | {"train.precision": precision.precision_on(self._platform)}

    def _missing(self) -> Iterator[tuple[RunConfig, Workdir, Workdir | None]]:
        """Each with the run that it continues, if any, which comes before it."""
        pairs = list(zip(self._cells, self._folders, strict=True))
        folders, seen = {cell.label: folder for cell, folder in pairs}, set()
        for cell, folder in sorted(pairs, key=lambda pair: len(pair[0].lineage)):
            for seed in sorted(x for first in self._seeds for x in self._members(cell, first)):
                if (folder, seed) in seen or (run := _run(folder, seed)).read_results():
                    continue
                seen.add((folder, seed))
                config = cell.config.update({"train.seed": seed})
                start = _run(folders[cell.start.label], seed) if cell.start else None
                if start:
                    config = config.update({"train.init_from": str(start.path)})
                yield config, run, start


def ablate(
    config: RunConfig,
    workdir: PathLike,
    vary: Mapping[str, Sequence[Any]],
    *,
    arms: Mapping[str, Arm] | None = None,
    seeds: int = 3,
    split: str = "dev",
    time_search: bool = False,
) -> dict[str, Any]:
    """Trains what a `Study` lacks, and returns its report on "dev" or "test"."""
    study = Study(config, workdir, vary, arms=arms, seeds=seeds)
    study._check_references(split)
    study.train()
    return study.report(split=split, time_search=time_search)


def _preparation(cell: Cell) -> str:
    """Cells that agree in this are prepared once."""
    config = cell.config
    if config.train.init_from or config.train.freeze or config.model.clipping:
        return json.dumps(cell.training)  # These are checked against the network.
    return repr((cell.splits.train.digest, config.tokenizer.flatten(), config.data.flatten()))


def _defaults() -> dict[str, Any]:
    return {name: field.default for name, field in describe(RunConfig).items()}


def _different_pairs(cells: Sequence[Cell], pairs: Sequence[tuple[int, str]]) -> list[str]:
    groups: dict[tuple[int, str], list[str]] = {}
    for cell, kept in zip(cells, pairs, strict=True):
        groups.setdefault(kept, []).append(cell.label)
    counts = "; ".join(f"{count:,} for {' and '.join(x)}" for (count, _), x in groups.items())
    advice = "--data.max_length counts tokens, so what it drops depends on the tokenizer."
    one_corpus = len({cell.splits.train.digest for cell in cells}) == 1
    note = f"The cells train on different pairs: {counts}. {advice * one_corpus}".strip()
    return [note] if len(groups) > 1 else []


def _run(folder: Location, seed: int) -> Workdir:
    return Workdir(folder / f"seed-{seed}")


def _read_identity(path: Location) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError):
        raise UserError(f"{path} is damaged. Move its folder out of the study.") from None


def _is_trained(name: str) -> bool:
    return not (name.startswith("decode.") or name in describe(Use))


def _unused_name(runs: Location, cell: Cell) -> Location:
    trained = [(n, x) for n, x in cell.values.items() if _is_trained(n)]
    name = ",".join(f"{n.rpartition('.')[2]}={x.rpartition('/')[2]}" for n, x in trained)
    name = re.sub(r"[^\w.,=+-]", "_", name, flags=re.ASCII)[:120] or "base"
    candidates = (runs / (f"{name}-{n}" if n > 1 else name) for n in range(1, sys.maxsize))
    return next(path for path in candidates if not path.exists())
