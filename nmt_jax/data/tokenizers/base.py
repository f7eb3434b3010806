"""What every tokenizer provides."""

import abc
import array
import dataclasses
import functools
import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import ClassVar, Self

from nmt_jax.config import Settings, setting
from nmt_jax.errors import UserError
from nmt_jax.registry import Registry, ignores

PAD, BOS, EOS, UNK = range(4)
SPECIAL_PIECES = ("<pad>", "<s>", "</s>", "<unk>")
MAX_TOKENS = 1024  # In one sentence, for training and for translation.
MOST_PIECES = 10**6  # In a vocabulary.
RUN_SETTINGS = "dropout", "new_tokens"  # Of `TokenizerConfig`: no vocabulary is learnt from these.
RESERVED = re.compile(r"<(to|tag) [\w-]+>")  # No piece of text has a space between letters.

TOKENIZERS: "Registry[type[Tokenizer]]" = Registry(
    "tokenizer", yielding=("tokens", "sentencepiece", "unigram")
)
register_tokenizer = TOKENIZERS.register
NOT_OF_WORDS = ignores("tokenizer.min_count", "the vocabulary is not of words")


@dataclasses.dataclass(frozen=True, kw_only=True)
class TokenizerConfig(Settings):
    """The segmentation, which is learnt from the training pairs or read from a file."""

    kind: str = setting(
        "wordpiece",
        "wordpiece, word, char, mixed, tokens for text that is already cut, or cs224n.",
        chooses=TOKENIZERS,
    )
    vocab_size: int = setting(
        8000,
        "The most tokens in a vocabulary, with the 4 special ones.",
        above=4,
        at_most=MOST_PIECES,
    )
    min_count: int = setting(1, "Rarer words stay out of word vocabularies.", at_least=1)
    file: str | None = setting(
        None,
        "Your own SentencePiece model or word list, for both sides. Nothing is learnt then.",
        names_input=True,
    )
    new_tokens: int = setting(
        0,
        "With --train.init_from, add up to this many tokens that are learnt from the new corpus.",
        at_least=0,
        at_most=MOST_PIECES // 2,
    )
    dropout: float = setting(
        0.0,
        "In training, cut each wordpiece in two with this probability, anew in each epoch.",
        at_least=0,
        below=1,
    )


def normalize(text: str) -> str:
    """Composes accents and folds all white space into single spaces. Nothing else changes."""
    text = unicodedata.normalize("NFC", text)
    if text.isprintable() and "  " not in text:  # No white space is printable but the space.
        return text.strip()
    return " ".join(text.split())


def packed(ids: Sequence[int]) -> bytes:
    """As int32. Bytes are joined and made into arrays faster than lists of numbers."""
    return array.array("i", ids).tobytes()


def too_small(config: TokenizerConfig, minimum: int) -> UserError:
    return UserError(
        f"tokenizer.vocab_size={config.vocab_size} cannot hold the alphabet of this corpus. "
        f"The {config.kind} tokenizer needs at least {minimum}."
    )


class Tokenizer(abc.ABC):
    """Base of tokenizers. Ids 0 to 3 are PAD, BOS, EOS and UNK, and text never gives the first 3.

    Attributes:
        shared: Whether one vocabulary serves both languages.
        never_output: Ids that a search may not choose.
        copies_unknowns: Whether an output UNK becomes the most attended source piece.
    """

    shared: ClassVar[bool] = True
    never_output: ClassVar[tuple[int, ...]] = (PAD, BOS, UNK)
    copies_unknowns: ClassVar[bool] = False
    _shared_if_equal: ClassVar[bool] = False

    @classmethod
    @abc.abstractmethod
    def train(cls, lines: Sequence[str], config: TokenizerConfig) -> Self: ...

    @classmethod
    def _from_users_file(cls, path: str) -> "Tokenizer":
        raise UserError(
            "--tokenizer.file takes a SentencePiece model with --tokenizer.kind=wordpiece, or a "
            f"word list with tokens, word or cs224n. The kind is {TOKENIZERS.name_of(cls)}."
        )

    @classmethod
    @abc.abstractmethod
    def from_bytes(cls, content: bytes) -> Self:
        """The inverse of `to_bytes`. Raises ValueError for anything else."""

    @abc.abstractmethod
    def to_bytes(self) -> bytes: ...

    @abc.abstractmethod
    def __len__(self) -> int:
        """The number of ids."""

    @abc.abstractmethod
    def encode(self, text: str) -> list[int]: ...

    def encode_many(self, lines: Sequence[str]) -> list[list[int]]:
        """`encode` of each line. Override it where many at once are faster."""
        return list(map(self.encode, lines))

    def _encode_packed(self, lines: Sequence[str]) -> list[bytes]:
        return list(map(packed, self.encode_many(lines)))

    @property
    def _reserved(self) -> Mapping[str, int]:
        """The ids of target languages and tags, by their pieces."""
        return {}

    def _cuts(self) -> list[list[tuple[int, int]]]:
        """For each id, the pairs of ids that spell the same text."""
        raise UserError(
            "--tokenizer.dropout needs wordpieces or a SentencePiece model. "
            f"The tokenizer is {TOKENIZERS.name_of(type(self))}."
        )

    @abc.abstractmethod
    def split(self, text: str) -> list[str]:
        """The pieces of `text`, one for each id that `encode` gives."""

    @abc.abstractmethod
    def pieces(self, ids: Sequence[int]) -> list[str]: ...

    @abc.abstractmethod
    def join(self, pieces: Sequence[str]) -> str:
        """One line of text: the inverse of `split`."""

    def decode(self, ids: Sequence[int]) -> str:
        """The text of the ids before the first EOS."""
        ids = list(ids)
        return self.join(self.pieces(ids[: ids.index(EOS)] if EOS in ids else ids))


class GrowingTokenizer(Tokenizer):
    """One that can take more tokens, after the present ones."""

    @functools.cached_property
    def _reserved(self) -> Mapping[str, int]:
        pieces = self.pieces(range(len(self)))
        return {x: i for i, x in enumerate(pieces) if " " in x and RESERVED.fullmatch(x)}

    @abc.abstractmethod
    def _with_reserved(self, pieces: Sequence[str]) -> Self:
        """A copy with ids that no text gives."""

    @abc.abstractmethod
    def _with_learnt(self, lines: Sequence[str], most: int) -> Self:
        """A copy with the pieces that `lines` miss most."""
