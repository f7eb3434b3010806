"""From the data settings to training, dev and test pairs."""

import dataclasses
import hashlib
import itertools
import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import numpy as np

from nmt_jax.buckets import Location
from nmt_jax.config import Settings, setting
from nmt_jax.data.cache import Cache
from nmt_jax.data.corpus import FILES_CHANGED, Corpus, Pair, Reader, Splits, stream_pairs
from nmt_jax.data.held_out import divide, remaining
from nmt_jax.data.named import DATA_SETS
from nmt_jax.data.records import stream_json_lines, stream_parquet, stream_tmx
from nmt_jax.data.tables import Table, parse_columns, stream_table
from nmt_jax.data.text import clean_line
from nmt_jax.data.tokenizers.base import MAX_TOKENS
from nmt_jax.errors import UserError
from nmt_jax.files import compression_of, locate

logger = logging.getLogger(__name__)

_FILE_KINDS = ("source", "target", "tsv")
_MOST_HELD_OUT = 2000
_STAMP = "st_size", "st_ino", "st_mtime_ns", "st_ctime_ns", "version"
_FORMATS = {
    "tsv": stream_table,
    "csv": stream_table,
    "jsonl": stream_json_lines,
    "parquet": stream_parquet,
    "tmx": stream_tmx,
}
_SUFFIXES = {"json": "jsonl", "ndjson": "jsonl", "pq": "parquet"}


def _file(help: str, *replaces: str) -> Any:
    # Files may move between resumes: a run compares the pairs, not their paths.
    return setting(None, help, resumable=True, replaces=replaces, names_input=True)


@dataclasses.dataclass(frozen=True, kw_only=True)
class DataConfig(Settings):
    """The corpus. Any file may be compressed. Missing dev and test sets are held out."""

    name: str | None = setting(
        None,
        "A ready-made data set. Files that you give replace it.",
        chooses=DATA_SETS,
        only_registered=True,
        resumable=True,
        replaces=("train_source", "train_target", "train_tsv"),
        names_input=True,
    )
    train_source: str | None = _file("Training sentences, one a line.", "name", "train_tsv")
    train_target: str | None = _file("Their translations, line by line.", "name", "train_tsv")
    train_tsv: str | None = _file(
        "Or both in one file: TSV, CSV, JSON Lines, Parquet or TMX.",
        "name",
        "train_source",
        "train_target",
    )
    dev_source: str | None = _file("Sentences that choose the best model.", "dev_tsv")
    dev_target: str | None = _file("Their translations.", "dev_tsv")
    dev_tsv: str | None = _file("Or both in one file.", "dev_source", "dev_target")
    test_source: str | None = _file("Sentences that are scored once, at the end.", "test_tsv")
    test_target: str | None = _file("Their translations.", "test_tsv")
    test_tsv: str | None = _file("Or both in one file.", "test_source", "test_target")
    format: str | None = setting(
        None,
        "Of a file with both sides. Unset: by its suffix, or tsv.",
        choices=tuple(_FORMATS),
        resumable=True,
    )
    columns: str = setting(
        "1,2", "Its source and target, by number, name or language.", resumable=True
    )
    header: bool = setting(False, "Skip the first row of TSV and CSV files.", resumable=True)
    separator: str | None = setting(
        None,
        "The character between CSV's columns. Unset: whichever of , ; | and tab fits.",
        resumable=True,
    )
    quoted: bool | None = setting(
        None,
        "Whether cells are quoted as in a spreadsheet. Unset: yes, except between tabs.",
        resumable=True,
    )
    check_columns: bool = setting(
        True,
        "Refuse a row that a stray separator may have shifted, and a column of ids.",
        resumable=True,
    )
    encoding: str = setting("utf-8", "The encoding of the files.", resumable=True)
    max_length: int = setting(
        100, "Drop training pairs with more tokens on a side.", at_least=1, at_most=MAX_TOKENS
    )
    cache_dir: str | None = setting(
        None, "Where tokenized corpora are kept. Unset: the user's cache.", resumable=True
    )

    def with_absolute_paths(self) -> Self:
        """The same files, named so that they are found from any folder."""
        names = [f"{split}_{kind}" for split in Splits._fields for kind in _FILE_KINDS]
        paths: dict[str, Any] = {name: getattr(self, name) for name in [*names, "cache_dir"]}
        paths = {name: str(locate(path).absolute()) for name, path in paths.items() if path}
        return dataclasses.replace(self, **paths)


def load_splits(config: DataConfig) -> Splits[Corpus]:
    """Reads dev and test, and holds out those that are missing. Training pairs stay on the disk."""
    named: dict[str, list[str]] = {}
    readers = {split: read for split in Splits._fields if (read := _reader(config, split, named))}
    found = {split: list(read()) for split, read in readers.items() if split != "train"}
    paths = [locate(path) for path in _paths(config, "train") if path]
    stamps = _stamps(paths)
    if stamps:
        read = readers["train"]
        how = _table(config, config.train_tsv) if config.train_tsv else config.encoding
        content: Any = [*map(_file_digest, paths), *map(compression_of, paths), how]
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

    def build(folder: Path) -> None:
        _write_split(read, missing, folder)
        if _stamps(paths) != stamps:  # The entry would be found by a content that it is not of.
            raise UserError(FILES_CHANGED)

    folder = Cache(config.cache_dir).entry("split", [content, missing], build)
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

    def each(pairs: int) -> int:
        return max(1, min(_MOST_HELD_OUT, pairs // 20))

    if missing:
        held, mask, corpus = divide(read, lambda pairs: each(pairs) * len(missing))
        size = each(len(mask))
        if len(held) < size * len(missing) or not mask.any():
            raise UserError(
                f"The {len(mask)} training pairs have too few distinct sentences to hold out "
                f"{' and '.join(missing)} pairs. Give more, or give those sets."
            )
        sets = {split: held[i * size : (i + 1) * size] for i, split in enumerate(missing)}
    else:
        corpus, mask, sets = Corpus.of(read), np.zeros(0, bool), {}
    np.save(folder / "mask.npy", mask)
    split = {"size": corpus.size, "digest": corpus.digest, **sets}
    (folder / "split.json").write_text(json.dumps(split))


def _paths(config: DataConfig, split: str) -> list[Any]:
    return [getattr(config, f"{split}_{kind}") for kind in _FILE_KINDS]


def _reader(config: DataConfig, split: str, named: dict[str, list[str]]) -> Reader | None:
    source, target, tsv = _paths(config, split)
    if not (source or target or tsv):
        return None
    if bool(source) != bool(target) or bool(source) == bool(tsv):
        raise UserError(
            f"Give --data.{split}_source and --data.{split}_target, or only --data.{split}_tsv."
        )

    def note(sides: list[str]) -> None:
        """`named` has the sides of the other files. By number, two may differ in their order."""
        named[tsv] = [name.strip().lower() for name in sides]
        for other in (x for x in named if named[x] == named[tsv][::-1] != named[tsv]):
            raise UserError(
                f"{tsv} has {sides[0]} before {sides[1]}, and {other} has them "
                "the other way round. Name them with --data.columns."
            )

    def read() -> Iterator[Pair]:
        if tsv:
            kind, table = _table(config, tsv)
            pairs = _FORMATS[kind](tsv, table, note)
        else:
            pairs = stream_pairs(source, target, config.encoding)
        if (first := next(pairs, None)) is None:
            raise UserError(f"{tsv or source} has no sentences.")
        return itertools.chain([first], pairs)

    return read


def _file_digest(path: Location) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _stamps(paths: list[Location]) -> list[list[object]] | None:
    """What any edit changes. None unless all are plain files, which can be read again."""
    if not all(path.is_file() for path in paths):
        return None
    return [[getattr(x, name, None) for name in _STAMP] for x in (path.stat() for path in paths)]


def _table(config: DataConfig, path: str) -> tuple[str, Table]:
    """The format of a file with both sides, and how to read it."""
    name = Path(path).with_suffix("") if compression_of(path) else Path(path)
    suffix = name.suffix.lower().removeprefix(".")
    kind = config.format or _SUFFIXES.get(suffix, suffix if suffix in _FORMATS else "tsv")
    separator = "\t" if config.separator in ("tab", r"\t") else config.separator
    if separator and (len(separator) > 1 or separator in '"\r\n'):
        raise UserError(f"data.separator must be one character, or tab, not {separator!r}.")
    separator = separator or (None if kind == "csv" else "\t")
    columns = parse_columns(config.columns)
    return kind, Table(
        columns, config.header, config.encoding, separator, config.quoted, config.check_columns
    )
