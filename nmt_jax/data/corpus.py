"""Sentence pairs, and the files that hold them."""

import dataclasses
import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Generic, NamedTuple, Protocol, Self, TypeVar

from tqdm import tqdm

from nmt_jax.data.text import stream_lines
from nmt_jax.errors import UserError
from nmt_jax.files import PathLike

Train = TypeVar("Train")

FILES_CHANGED = "The training files changed while they were being read. Start again."


class Pair(NamedTuple):
    source: str
    target: str


class Pairs(Protocol):
    """A list of pairs, or a `Corpus`."""

    def __len__(self) -> int: ...

    def __iter__(self) -> Iterator[Pair]: ...


class Splits(NamedTuple, Generic[Train]):
    train: Train
    dev: list[Pair]
    test: list[Pair]


Reader = Callable[[], Iterable[Pair]]


@dataclasses.dataclass(frozen=True)
class Corpus:
    """Pairs that are read again for each pass, so that they need not fit in memory."""

    read: Reader
    size: int
    digest: str

    @classmethod
    def of(cls, read: Reader) -> Self:
        """Counts and hashes the pairs, in one pass."""
        total = hashlib.sha256()
        size = sum(1 for _ in _hashed(with_progress(read(), "Reading"), total.update))
        return cls(read, size, total.hexdigest())

    def __len__(self) -> int:
        return self.size

    def __iter__(self) -> Iterator[Pair]:
        total = hashlib.sha256()
        yield from _hashed(self.read(), total.update)
        if total.hexdigest() != self.digest:
            raise UserError(FILES_CHANGED)


def _hashed(pairs: Iterable[Pair], update: Callable[[bytes], None]) -> Iterator[Pair]:
    for pair in pairs:
        update(f"{pair.source}\n{pair.target}\n".encode())
        yield pair


def with_progress(pairs: Iterable[Pair], label: str) -> Iterable[Pair]:
    """Shows a bar at a terminal, if the pass takes more than a moment."""
    return tqdm(pairs, label, unit=" pairs", unit_scale=True, disable=None, leave=False, delay=1)


def check_aligned(name: object, lines: Sized, other_name: object, other: Sized) -> None:
    """Refuses two texts that should match line by line and cannot."""
    if len(lines) != len(other):
        raise UserError(
            f"{name} has {len(lines)} lines but {other_name} has {len(other)}. "
            "They must match line by line."
        )


def stream_pairs(source: PathLike, target: PathLike, encoding: str = "utf-8") -> Iterator[Pair]:
    """The pairs of two files that match line by line."""
    rows = itertools.zip_longest(stream_lines(source, encoding), stream_lines(target, encoding))
    for matched, row in enumerate(rows):
        if None in row:
            longer = matched + 1 + sum(1 for _ in rows)
            sources, targets = (range(matched if line is None else longer) for line in row)
            check_aligned(source, sources, target, targets)
        yield Pair(*row)


def read_pairs(source: PathLike, target: PathLike, encoding: str = "utf-8") -> list[Pair]:
    """All that `stream_pairs` gives."""
    return list(stream_pairs(source, target, encoding))
