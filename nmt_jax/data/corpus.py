"""Sentence pairs: reading them, and holding some out."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Sequence, Sized
from typing import NamedTuple

from nmt_jax.data.text import read_lines, stream_lines
from nmt_jax.data.tokenizers.base import normalize
from nmt_jax.errors import UserError
from nmt_jax.files import PathLike


class Pair(NamedTuple):
    source: str
    target: str


class Splits(NamedTuple):
    train: list[Pair]
    dev: list[Pair]
    test: list[Pair]


def check_aligned(name: object, lines: Sized, other_name: object, other: Sized) -> None:
    """Refuses two texts that should match line by line and cannot."""
    if len(lines) != len(other):
        raise UserError(
            f"{name} has {len(lines)} lines but {other_name} has {len(other)}. "
            "They must match line by line."
        )


def read_pairs(source: PathLike, target: PathLike, encoding: str = "utf-8") -> list[Pair]:
    """The pairs of two files that match line by line."""
    sources, targets = read_lines(source, encoding), read_lines(target, encoding)
    check_aligned(source, sources, target, targets)
    return list(map(Pair, sources, targets))


def read_tsv(
    path: PathLike, columns: tuple[int, int], header: bool = False, encoding: str = "utf-8"
) -> list[Pair]:
    """The pairs in two columns, counted from 1. Quotes are text, and empty rows are skipped."""
    numbered = enumerate(stream_lines(path, encoding), start=1)
    rows = [(number, line.split("\t")) for number, line in numbered if line.strip()]
    if rows and all(len(cells) == 1 for _, cells in rows):
        raise UserError(f"{path} has no tabs. A TSV file separates its columns with them.")
    pairs = []
    for number, cells in rows[header:]:
        if len(cells) < max(columns):
            raise UserError(
                f"Line {number} of {path} has {len(cells)} of the {max(columns)} "
                "tab-separated columns that --data.columns needs."
            )
        pairs.append(Pair(cells[columns[0] - 1], cells[columns[1] - 1]))
    return pairs


def hold_out(pairs: Sequence[Pair], size: int) -> tuple[list[Pair], list[Pair]]:
    """Divides pairs into those that remain and up to `size` that share no side with any other.

    The choice follows a hash of the text, so it needs no seed. Pairs whose sides occur once come
    first. If they are too few, the pairs that share a side with a chosen one are dropped.
    """
    keys = [Pair(normalize(source), normalize(target)) for source, target in pairs]
    sources, targets = Counter(key.source for key in keys), Counter(key.target for key in keys)

    def priority(i: int) -> tuple[int, str]:
        return sources[keys[i].source] + targets[keys[i].target], digest([pairs[i]])

    held: list[Pair] = []
    held_sources, held_targets = set(), set()

    def is_apart(key: Pair) -> bool:
        return key.source not in held_sources and key.target not in held_targets

    for i in sorted(range(len(pairs)), key=priority):
        if len(held) == size:
            break
        if all(keys[i]) and is_apart(keys[i]):
            held.append(pairs[i])
            held_sources.add(keys[i].source)
            held_targets.add(keys[i].target)
    return [pair for pair, key in zip(pairs, keys, strict=True) if is_apart(key)], held


def digest(pairs: Iterable[Pair]) -> str:
    """The SHA-256 of the pairs as rows of a TSV file, without a last line feed."""
    total = hashlib.sha256()
    for i, (source, target) in enumerate(pairs):
        total.update(("\n" * (i > 0) + f"{source}\t{target}").encode())
    return total.hexdigest()
