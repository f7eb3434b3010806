"""Dev and test pairs from the training pairs, with no sentence on both sides of the split."""

import hashlib
import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from nmt_jax.data.corpus import Pair, Pairs, Sides, by_side, with_progress
from nmt_jax.data.tokenizers.base import normalize
from nmt_jax.data.workers import CHUNK, in_parallel

_KEYS = np.dtype([("source", "i8"), ("target", "i8"), ("rank", ">u8"), ("whole", "?")])


def hold_out(pairs: Pairs, size: int) -> tuple[list[Pair], np.ndarray]:
    """Up to `size` pairs that share no side with each other, and a mask of those that remain.

    The choice follows a hash of the text, so it needs no seed. Pairs whose sides occur once come
    first. If they are too few, the pairs that share a side with a chosen one do not remain.
    """
    found = bytearray()
    for part in in_parallel(_keys, by_side(with_progress(pairs, "Holding out"), CHUNK)):
        found += part
    keys = np.frombuffer(found, _KEYS)
    repeats = _occurrences(keys["source"]) + _occurrences(keys["target"])
    chosen: dict[int, Pair] = {}
    sources, targets = set(), set()
    for i in np.lexsort((keys["rank"], repeats)):
        if len(chosen) == size:
            break
        source, target, _, whole = keys[i].item()
        if whole and source not in sources and target not in targets:
            chosen[int(i)] = Pair("", "")  # Keeps its place in the order until its text is read.
            sources.add(source)
            targets.add(target)
    chosen |= {i: pair for i, pair in enumerate(pairs) if i in chosen}
    shared = np.isin(keys["source"], list(sources)) | np.isin(keys["target"], list(targets))
    return list(chosen.values()), ~shared


def remaining(pairs: Iterable[Pair], mask: np.ndarray) -> Iterator[Pair]:
    """The pairs under a mask from `hold_out`. Any past its end are kept, for a digest to notice."""
    return itertools.compress(pairs, itertools.chain(mask, itertools.repeat(True)))


def _keys(sides: Sides) -> bytes:
    """Each pair's record of `_KEYS`."""
    records = []
    for pair in zip(*sides, strict=True):
        source, target = map(normalize, pair)
        texts = source, target, "\t".join(pair)
        records += [hashlib.sha256(text.encode()).digest()[:8] for text in texts]
        records.append(b"\1" if source and target else b"\0")
    return b"".join(records)


def _occurrences(values: np.ndarray) -> np.ndarray:
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    return counts.astype(np.int32)[inverse]
