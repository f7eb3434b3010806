"""From the varied settings to cells, each of which is checked before anything trains."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from nmt_jax.ablation.effects import effective_settings, idle_settings
from nmt_jax.bundle import expected_weights
from nmt_jax.config import as_text
from nmt_jax.data import DataConfig, load_splits
from nmt_jax.data.corpus import Corpus, Splits
from nmt_jax.decoding import DecodeConfig
from nmt_jax.errors import UserError
from nmt_jax.models import build_model
from nmt_jax.training import RunConfig
from nmt_jax.training.start import corpus_digests

MOST_RUNS = 1000
_NOT_VARIED = {
    "train.seed": "give a number of seeds instead",
    "evaluation.bleu_tokenizer": "scores under two of them cannot be compared",
}


@dataclasses.dataclass(frozen=True)
class Cell:
    """One combination of the varied values.

    Attributes:
        values: The varied settings, as flags spell them.
        config: What is trained, but for its seed. Its search is the study's own, never varied.
        training: All that decides the trained model, but for its seed.
        search: All that decides its translations, of the settings in `decode`.
    """

    values: dict[str, str]
    config: RunConfig
    decode: DecodeConfig
    splits: Splits[Corpus]
    training: dict[str, Any]
    search: dict[str, Any]

    @property
    def label(self) -> str:
        return label_of(self.values)


def label_of(values: Mapping[str, str]) -> str:
    return ", ".join(f"{name}={value}" for name, value in values.items())


def make_cells(base: RunConfig, vary: Mapping[str, Sequence[Any]], seeds: int) -> list[Cell]:
    """Every combination, with the last setting changing fastest. The first is the baseline."""
    _check_grid(base, vary, seeds)
    splits_of, cells = functools.cache(load_splits), []
    for combination in itertools.product(*vary.values()):
        values = dict(zip(vary, map(as_text, combination), strict=True))
        try:
            cells.append(_make_cell(base, values, splits_of))
        except UserError as error:
            raise UserError(f"In the cell {label_of(values)}: {error}") from None
    return cells


def idle_flags(cells: Sequence[Cell]) -> list[str]:
    """A sentence for each cell that is an earlier one under another name."""
    notes = []
    for cell in cells:
        twin = next(x for x in cells if (x.training, x.search) == (cell.training, cell.search))
        if twin is not cell:
            idle = idle_settings(dataclasses.replace(cell.config, decode=cell.decode))
            reasons = [
                f"--{name} changes nothing, because {idle.get(name, 'its values mean the same')}"
                for name in cell.values
                if cell.values[name] != twin.values[name]
            ]
            notes.append(f"{cell.label} is run once with {twin.label}: {'; '.join(reasons)}.")
    return notes


def _check_grid(base: RunConfig, vary: Mapping[str, Sequence[Any]], seeds: int) -> None:
    if not vary:
        raise UserError("Nothing is varied. Give a setting and its values, as in --vary=FLAG=a,b.")
    for name, values in vary.items():
        if name in _NOT_VARIED:
            raise UserError(f"{name} cannot be varied: {_NOT_VARIED[name]}.")
        if isinstance(values, str) or not len(values):
            raise UserError(f"Give {name} a list of values.")
        if len(set(map(as_text, values))) < len(values):
            raise UserError(f"The values of {name} repeat.")
    if not 1 <= (runs := seeds * math.prod(map(len, vary.values()))) <= MOST_RUNS:
        raise UserError(f"Cells times seeds must be from 1 to {MOST_RUNS}, not {runs}.")
    base.update({"train.seed": base.train.seed + seeds - 1})


def _make_cell(base: RunConfig, values: dict[str, str], splits_of: Any) -> Cell:
    config = base.update(values).update({"train.score_test": False}).with_absolute_paths()
    config.check()
    expected_weights(build_model(config.model, 8, 8))
    splits = splits_of(dataclasses.replace(config.data, max_length=DataConfig.max_length))
    settings = effective_settings(config)
    search = {name: settings.pop(name) for name in list(settings) if name.startswith("decode.")}
    del settings["train.seed"]
    trained = dataclasses.replace(config, decode=base.decode)
    return Cell(values, trained, config.decode, splits, settings | corpus_digests(splits), search)
