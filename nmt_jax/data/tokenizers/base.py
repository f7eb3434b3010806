"""What every tokenizer provides, and the pair of them that a model has."""

import abc
import array
import dataclasses
import functools
import itertools
import logging
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import ClassVar, Self

import numpy as np

from nmt_jax.config import Settings, setting
from nmt_jax.data.corpus import Pairs, with_progress
from nmt_jax.errors import UserError
from nmt_jax.registry import Registry, ignores

logger = logging.getLogger(__name__)

PAD, BOS, EOS, UNK = range(4)
SPECIAL_PIECES = ("<pad>", "<s>", "</s>", "<unk>")
MAX_TOKENS = 1024  # In one sentence, for training and for translation.
SAMPLE_SIZE = 500_000  # The most pairs that a vocabulary is learnt from.
MOST_PIECES = 10**6  # In a vocabulary.
_TRIED_PAIRS, _MOST_UNKNOWN = 1000, 0.2  # With a user's own vocabulary.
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
    _can_grow: ClassVar[bool] = False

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

    @functools.cached_property
    def _reserved(self) -> dict[str, int]:
        """The ids of target languages and tags, by their pieces."""
        pieces = self.pieces(range(len(self))) if self._can_grow else []
        return {x: i for i, x in enumerate(pieces) if " " in x and RESERVED.fullmatch(x)}

    def _with_reserved(self, pieces: Sequence[str]) -> Self:
        """A copy with ids that no text gives, after the present ones."""
        raise NotImplementedError

    def _with_learnt(self, lines: Sequence[str], most: int) -> Self:
        """A copy with the pieces that `lines` miss most, after the present ones."""
        raise NotImplementedError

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


@dataclasses.dataclass(frozen=True)
class Tokenizers:
    """A model's two tokenizers, which are one object if the vocabulary is shared."""

    source: Tokenizer
    target: Tokenizer

    def __post_init__(self) -> None:
        may_share = getattr(self.source, "_shared_if_equal", False)
        if may_share and self.source.to_bytes() == self.target.to_bytes():
            object.__setattr__(self, "target", self.source)

    @classmethod
    def train(cls, pairs: Pairs, config: TokenizerConfig) -> Self:
        """Learns from all the pairs, or from a seeded sample if there are over half a million."""
        kind = TOKENIZERS[config.kind]
        if config.file:
            source = kind._from_users_file(config.file)
            _warn_of_unknowns(source, config.file, list(itertools.islice(pairs, _TRIED_PAIRS)))
            return cls(source, source if source.shared else source.from_bytes(source.to_bytes()))
        sources, targets = _sample(pairs)
        source = kind.train(sources + targets if kind.shared else sources, config)
        target = source if kind.shared else kind.train(targets, config)
        return cls(source, target)

    @property
    def target_languages(self) -> list[str]:
        """Those that the model was trained to choose among, if any."""
        return self._marks("to")

    def prefix(self, target_language: str | None = None, tag: str | None = None) -> list[int]:
        """The reserved ids that come before a source's own. A sole language needs no naming."""
        languages = self.target_languages
        if target_language is None and len(languages) > 1:
            raise UserError(f"Give a target_language. The model has {', '.join(languages)}.")
        ids, language = [], target_language or "".join(languages)
        for kind, noun, name in (("to", "target language", language), ("tag", "tag", tag)):
            if name and name not in (known := self._marks(kind)):
                choice = f"It has {', '.join(known)}." if known else "It was trained without any."
                raise UserError(f"The model has no {noun} {name[:70]!r}. {choice}")
            ids += [self.source._reserved[f"<{kind} {name}>"]] if name else []
        return ids

    def with_reserved(self, languages: Iterable[str | None], tags: Iterable[str | None]) -> Self:
        """With a token for each of these that has none yet."""
        pieces = [f"<to {x}>" for x in languages if x] + [f"<tag {x}>" for x in tags if x]
        if not (new := [x for x in dict.fromkeys(pieces) if x not in self.source._reserved]):
            return self
        self._check_can_grow()
        source = self.source._with_reserved(new)
        return type(self)(source, source if self.source is self.target else self.target)

    def with_learnt(self, pairs: Pairs, most: int) -> Self:
        """With up to `most` more tokens in each vocabulary."""
        if not most:
            return self
        self._check_can_grow()
        sources, targets = _sample(pairs)
        if self.source is self.target:
            return type(self)(both := self.source._with_learnt(sources + targets, most), both)
        sides = self.source._with_learnt(sources, most), self.target._with_learnt(targets, most)
        return type(self)(*sides)

    def _check_can_grow(self) -> None:
        if not (self.source._can_grow and TOKENIZERS.is_packaged(self.kind)):
            raise UserError(
                f"The tokenizer {self.kind} cannot take new tokens, target languages or tags. "
                "Choose one of the package's."
            )

    def _marks(self, kind: str) -> list[str]:
        marks = (piece[1:-1].split(" ") for piece in self.source._reserved)
        return [name for own, name in marks if own == kind]

    def describe(self, wanted: int) -> str:
        """A sentence on the vocabulary's size, with the reason if it is below `wanted`."""
        source, target = len(self.source), len(self.target)
        sizes = f"{source} shared" if self.source is self.target else f"{source} and {target}"
        note = f", because the corpus cannot fill {wanted}" if min(source, target) < wanted else ""
        return f"The {self.kind} vocabulary has {sizes} tokens{note}."

    @property
    def kind(self) -> str:
        return TOKENIZERS.name_of(type(self.source))

    def to_files(self) -> dict[str, bytes]:
        """File names and contents."""
        tokenizers = self.source, self.target
        names = self.file_names(self.kind)
        return {name: side.to_bytes() for name, side in zip(names, tokenizers, strict=False)}

    @classmethod
    def from_files(cls, kind: str, files: Mapping[str, bytes]) -> Self:
        loaded = [TOKENIZERS[kind].from_bytes(files[name]) for name in cls.file_names(kind)]
        return cls(loaded[0], loaded[-1])

    @staticmethod
    def file_names(kind: str) -> list[str]:
        sides = ["shared"] if TOKENIZERS[kind].shared else ["source", "target"]
        return [f"{side}.tokenizer" for side in sides]


def _sample(pairs: Pairs) -> tuple[list[str], list[str]]:
    chosen = np.random.default_rng(0).permutation(len(pairs)) < SAMPLE_SIZE
    sample = list(itertools.compress(with_progress(pairs, "Sampling"), chosen))
    sources, targets = ([pair[i] for pair in sample if pair[i].strip()] for i in (0, 1))
    if not (sources and targets):
        raise UserError("One side of the training pairs has no text.")
    return sources, targets


def _warn_of_unknowns(tokenizer: Tokenizer, path: str, pairs: Sequence[Sequence[str]]) -> None:
    for side, lines in zip(("source", "target"), zip(*pairs, strict=True), strict=False):
        ids = list(itertools.chain.from_iterable(tokenizer.encode_many(lines)))
        if ids.count(UNK) > _MOST_UNKNOWN * len(ids):
            logger.warning(
                "%s lacks %.0f%% of the %s tokens in the first training pairs. It must serve both "
                "languages, and a word list needs text that is cut as its words are.",
                path,
                100 * ids.count(UNK) / len(ids),
                side,
            )
