"""From the data settings to training, dev and test pairs."""

import dataclasses
import logging
import re
from typing import Any, Self

from nmt_jax.config import Settings, setting
from nmt_jax.data.corpus import Pair, Splits, hold_out, read_pairs, read_tsv
from nmt_jax.data.named import DATA_SETS
from nmt_jax.data.tokenizers.base import MAX_TOKENS
from nmt_jax.errors import UserError
from nmt_jax.files import local_path

logger = logging.getLogger(__name__)

_FILE_KINDS = ("source", "target", "tsv")
_MOST_HELD_OUT = 2000


def _file(help: str, *replaces: str) -> Any:
    # Files may move between resumes: a run compares the pairs, not their paths.
    return setting(None, help, resumable=True, replaces=replaces)


@dataclasses.dataclass(frozen=True, kw_only=True)
class DataConfig(Settings):
    """The corpus. Any file may be gzipped; missing dev and test sets are held out of training."""

    name: str | None = setting(
        None,
        "A ready-made data set. Files that you give replace it.",
        choices=tuple(DATA_SETS),
        resumable=True,
        replaces=("train_source", "train_target", "train_tsv"),
    )
    train_source: str | None = _file("Training sentences, one a line.", "name", "train_tsv")
    train_target: str | None = _file("Their translations, line by line.", "name", "train_tsv")
    train_tsv: str | None = _file(
        "Or both in one tab-separated file.", "name", "train_source", "train_target"
    )
    dev_source: str | None = _file("Sentences that choose the best model.", "dev_tsv")
    dev_target: str | None = _file("Their translations.", "dev_tsv")
    dev_tsv: str | None = _file("Or both in one file.", "dev_source", "dev_target")
    test_source: str | None = _file("Sentences that are scored once, at the end.", "test_tsv")
    test_target: str | None = _file("Their translations.", "test_tsv")
    test_tsv: str | None = _file("Or both in one file.", "test_source", "test_target")
    columns: str = setting("1,2", "The source and target columns of TSV files.", resumable=True)
    header: bool = setting(False, "Skip the first row of TSV files.", resumable=True)
    encoding: str = setting("utf-8", "The encoding of the files.", resumable=True)
    max_length: int = setting(
        100, "Drop training pairs with more tokens on a side.", at_least=1, at_most=MAX_TOKENS
    )

    def with_absolute_paths(self) -> Self:
        """The same files, named so that they are found from any folder."""
        names = [f"{split}_{kind}" for split in Splits._fields for kind in _FILE_KINDS]
        paths: dict[str, Any] = {name: getattr(self, name) for name in names}
        paths = {name: str(local_path(path).absolute()) for name, path in paths.items() if path}
        return dataclasses.replace(self, **paths)


def load_splits(config: DataConfig) -> Splits:
    """Reads the corpus, and holds out the sets that it lacks."""
    found = {split: pairs for split in Splits._fields if (pairs := _read(config, split))}
    if config.name and "train" not in found:
        found = DATA_SETS[config.name]()._asdict() | found
    if "train" not in found:
        raise UserError(
            "There is no training data. Give --data.train_source and --data.train_target, "
            "or --data.train_tsv, or --data.name."
        )
    if missing := [split for split in ("test", "dev") if split not in found]:
        pairs = [pair for pair in found["train"] if pair.source.strip() and pair.target.strip()]
        size = max(1, min(_MOST_HELD_OUT, len(pairs) // 20))
        total = len(found["train"])
        found["train"], held = hold_out(found["train"], size * len(missing))
        if len(held) < size * len(missing) or not found["train"]:
            raise UserError(
                f"The {len(pairs)} training pairs have too few distinct sentences to hold out "
                f"{' and '.join(missing)} pairs. Give more, or give those sets."
            )
        found |= {split: held[i * size : (i + 1) * size] for i, split in enumerate(missing)}
        logger.info(
            "Held out %d pairs for %s, and dropped %d that share a side with them.",
            size,
            " and as many for ".join(missing),
            total - len(held) - len(found["train"]),
        )
    return Splits(**found)


def _read(config: DataConfig, split: str) -> list[Pair] | None:
    source, target, tsv = (getattr(config, f"{split}_{kind}") for kind in _FILE_KINDS)
    if not (source or target or tsv):
        return None
    if source and target and not tsv:
        pairs = read_pairs(source, target, config.encoding)
    elif tsv and not (source or target):
        pairs = read_tsv(tsv, _columns(config.columns), config.header, config.encoding)
    else:
        raise UserError(
            f"Give --data.{split}_source and --data.{split}_target, or only --data.{split}_tsv."
        )
    if not pairs:
        raise UserError(f"{tsv or source} has no sentences.")
    return pairs


def _columns(text: str) -> tuple[int, int]:
    match = re.fullmatch(r" *([1-9][0-9]{0,5}) *, *([1-9][0-9]{0,5}) *", text)
    if not match or match[1] == match[2]:
        raise UserError(f"data.columns must be two different numbers such as 2,1, not {text!r}.")
    return int(match[1]), int(match[2])
