"""Tokenizers that split by a rule and look the pieces up in a list."""

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Self

from nmt_jax.data.tokenizers.base import SPECIAL_PIECES, UNK, Tokenizer


def most_frequent(counts: Counter[str], most: int, min_count: int) -> list[str]:
    """Up to `most` pieces, the commonest first. Ties keep the order of first sight."""
    return [piece for piece, count in counts.most_common(most) if count >= min_count]


class ListTokenizer(Tokenizer):
    """`vocabulary[i]` has the id 4 + i. The special ids are not in it, so `<s>` is just text."""

    def __init__(self, vocabulary: Iterable[str]) -> None:
        self._pieces = [*SPECIAL_PIECES, *vocabulary]
        self._ids = {piece: i for i, piece in enumerate(self._pieces) if i > UNK}

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        vocabulary = json.loads(content)
        if not isinstance(vocabulary, list) or not all(isinstance(x, str) for x in vocabulary):
            raise ValueError("not a list of pieces")
        return cls(vocabulary)

    def to_bytes(self) -> bytes:
        return json.dumps(self._pieces[UNK + 1 :], ensure_ascii=False, indent=0).encode()

    def __len__(self) -> int:
        return len(self._pieces)

    def encode(self, text: str) -> list[int]:
        return [self._ids.get(piece, UNK) for piece in self.split(text)]

    def pieces(self, ids: Sequence[int]) -> list[str]:
        return [self._pieces[i] for i in ids]
