"""From the data settings to training, dev and test pairs."""

import dataclasses
import hashlib
import itertools
import json
import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import numpy as np

from nmt_jax.config import Settings, setting
from nmt_jax.data.cache import Cache
from nmt_jax.data.corpus import Corpus, Pair, Reader, Splits, stream_pairs, stream_tsv
from nmt_jax.data.held_out import hold_out, remaining
from nmt_jax.data.named import DATA_SETS
from nmt_jax.data.text import clean_line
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
        chooses=DATA_SETS,
        only_registered=True,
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
    cache_dir: str | None = _file("Where tokenized corpora are kept. Unset: the user's cache.")

    def with_absolute_paths(self) -> Self:
        """The same files, named so that they are found from any folder."""
        names = [f"{split}_{kind}" for split in Splits._fields for kind in _FILE_KINDS]
        paths: dict[str, Any] = {name: getattr(self, name) for name in [*names, "cache_dir"]}
        paths = {name: str(local_path(path).absolute()) for name, path in paths.items() if path}
        return dataclasses.replace(self, **paths)


def load_splits(config: DataConfig) -> Splits[Corpus]:
    """Reads dev and test, and holds out those that are missing. Training pairs stay on the disk."""
    readers = {split: read for split in Splits._fields if (read := _reader(config, split))}
    found = {split: list(read()) for split, read in readers.items() if split != "train"}
    paths = [local_path(path) for path in _paths(config, "train") if path]
    if paths and all(path.is_file() for path in paths):
        read = readers["train"]
        content: Any = [*map(_file_digest, paths), config.columns, config.header, config.encoding]
    else:
        if paths:  # A pipe can be read only once, so its pairs stay in memory.
            pairs = list(readers["train"]())
        elif config.name:
            pairs, dev, test = _named(config.name, config)
            found = {"dev": dev, "test": test} | found
        else:
            raise UserError(
                "There is no training data. Give --data.train_source and --data.train_target, "
                "or --data.train_tsv, or --data.name."
            )
        read = pairs.__iter__
        content = Corpus.of(read).digest

    missing = [split for split in ("test", "dev") if split not in found]
    cache = Cache(config.cache_dir)
    folder = cache.entry("split", [content, missing], lambda x: _write_split(read, missing, x))
    split, mask = json.loads((folder / "split.json").read_bytes()), np.load(folder / "mask.npy")
    found |= {name: list(map(Pair._make, split[name])) for name in missing}
    if missing:
        size = len(found[missing[0]])
        logger.info(
            "Held out %d pairs for %s, and dropped %d that share a side with them.",
            size,
            " and as many for ".join(missing),
            len(mask) - split["size"] - size * len(missing),
        )
    return Splits(Corpus(lambda: remaining(read(), mask), split["size"], split["digest"]), **found)


def _named(name: str, config: DataConfig) -> list[list[Pair]]:
    """The three sets, with their lines as a file would give them."""
    sets = [[Pair(*map(clean_line, pair)) for pair in pairs] for pairs in DATA_SETS[name](config)]
    if len(sets) != 3 or not all(sets):
        raise UserError(f"The data set {name} must give training, dev and test pairs, none empty.")
    return sets


def _write_split(read: Reader, missing: list[str], folder: Path) -> None:
    """Saves the held-out pairs, and a mask, a count and a digest of the rest."""
    corpus, mask, sets = Corpus.of(read), np.zeros(0, bool), {}
    if missing:
        size = max(1, min(_MOST_HELD_OUT, len(corpus) // 20))
        held, mask = hold_out(corpus, size * len(missing))
        if len(held) < size * len(missing) or not mask.any():
            raise UserError(
                f"The {len(corpus)} training pairs have too few distinct sentences to hold out "
                f"{' and '.join(missing)} pairs. Give more, or give those sets."
            )
        sets = {split: held[i * size : (i + 1) * size] for i, split in enumerate(missing)}
        corpus = Corpus.of(lambda: remaining(read(), mask))
    np.save(folder / "mask.npy", mask)
    split = {"size": corpus.size, "digest": corpus.digest, **sets}
    (folder / "split.json").write_text(json.dumps(split))


def _paths(config: DataConfig, split: str) -> list[Any]:
    return [getattr(config, f"{split}_{kind}") for kind in _FILE_KINDS]


def _reader(config: DataConfig, split: str) -> Reader | None:
    source, target, tsv = _paths(config, split)
    if not (source or target or tsv):
        return None
    if bool(source) != bool(target) or bool(source) == bool(tsv):
        raise UserError(
            f"Give --data.{split}_source and --data.{split}_target, or only --data.{split}_tsv."
        )

    def read() -> Iterator[Pair]:
        if tsv:
            pairs = stream_tsv(tsv, _columns(config.columns), config.header, config.encoding)
        else:
            pairs = stream_pairs(source, target, config.encoding)
        if (first := next(pairs, None)) is None:
            raise UserError(f"{tsv or source} has no sentences.")
        return itertools.chain([first], pairs)

    return read


def _file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _columns(text: str) -> tuple[int, int]:
    match = re.fullmatch(r" *([1-9][0-9]{0,5}) *, *([1-9][0-9]{0,5}) *", text)
    if not match or match[1] == match[2]:
        raise UserError(f"data.columns must be two different numbers such as 2,1, not {text!r}.")
    return int(match[1]), int(match[2])
