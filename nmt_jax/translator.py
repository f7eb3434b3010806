"""Strings in, strings out."""

import dataclasses
import itertools
import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self

import jax
import numpy as np

from nmt_jax.buckets import BucketPath
from nmt_jax.bundle import Bundle
from nmt_jax.data.corpus import check_aligned, chunks
from nmt_jax.data.text import MAX_CHARACTERS, clean_line
from nmt_jax.data.tokenizers.base import EOS, MAX_TOKENS, SPECIAL_PIECES, UNK
from nmt_jax.decoding import DecodeConfig, Hypotheses
from nmt_jax.decoding.config import MAX_BEAM_SIZE, as_output
from nmt_jax.errors import UserError
from nmt_jax.files import PathLike
from nmt_jax.inference import Inference
from nmt_jax.probing import Probe, probe_arrays

logger = logging.getLogger(__name__)

_WINDOW = 4096  # The lines that are sorted by length together.
SCORING_SETTINGS = "target_language", "tag", "precision", "batch_size"  # The others are a search's.


@dataclasses.dataclass(frozen=True)
class Translation:
    """One output of the search.

    Attributes:
        score: What ranks it: `log_prob` with the length and coverage penalties.
        finished: False if the length cap cut it off.
        pieces: Its tokens, with the final `</s>`.
        attention: A row for each of `pieces` and a column for each of `source_pieces`, on request.
    """

    text: str
    score: float
    log_prob: float
    finished: bool
    pieces: list[str]
    source_pieces: list[str]
    attention: np.ndarray | None = dataclasses.field(default=None, compare=False, repr=False)


@dataclasses.dataclass(frozen=True)
class PairScore:
    """How likely a model finds one translation. An over-long pair gets -inf and no token values.

    Attributes:
        log_prob: log P(target | source), in nats: the sum of `token_log_probs`.
        pieces: The target's tokens, with the final `</s>`.
    """

    log_prob: float
    pieces: list[str]
    token_log_probs: list[float]


class Translator:
    """A trained model, or an ensemble of several, that translates and scores text.

    Methods that search take the fields of `DecodeConfig` as keywords, such as `beam_size`. Those
    that are not given keep the (first) model's values.

    Attributes:
        bundles: Each member's settings, weights and tokenizers.
        model: The first member's Flax module. `variables` and `tokenizers` are its too.
    """

    def __init__(self, bundle: Bundle, *others: Bundle) -> None:
        self.bundles = (bundle, *others)
        self.model, self.variables = bundle.model, bundle.variables
        self.tokenizers = ours = bundle.tokenizers
        for number, other in enumerate(others, start=2):
            if (other.tokenizers.kind, other.tokenizers.to_files()) != (ours.kind, ours.to_files()):
                raise UserError(
                    f"Model {number} of the ensemble has another tokenizer than model 1. Members "
                    "must be trained on the same corpus with the same --tokenizer settings."
                )
        self._inference = Inference(
            [member.model for member in self.bundles],
            [member.variables for member in self.bundles],
            (*ours.target.never_output, *ours.target._reserved.values()),
        )

    @classmethod
    def load(cls, model_dir: PathLike | Sequence[PathLike], *others: PathLike) -> Self:
        """Loads a saved model, a workdir's best or `builtin:es-en`. Several make an ensemble."""
        folders = (
            [model_dir] if isinstance(model_dir, str | os.PathLike | BucketPath) else model_dir
        )
        return cls(*map(Bundle.load, [*folders, *others]))

    @property
    def target_languages(self) -> list[str]:
        """What `target_language` may be. It is empty for a model that was trained without any."""
        return self.tokenizers.target_languages

    def translate(self, sources: Iterable[str], **search: Any) -> list[str]:
        """The best translation of each source. A blank line gives a blank line."""
        return [found[0].text for found in self.stream(sources, **search)]

    def translate_nbest(
        self, sources: Iterable[str], nbest: int, *, attention: bool = False, **search: Any
    ) -> list[list[Translation]]:
        """Up to `nbest` different translations of each source, the best first.

        With a `temperature`, they are `nbest` independent samples, which may repeat.
        """
        return list(self.stream(sources, nbest=nbest, attention=attention, **search))

    def stream(
        self,
        sources: Iterable[str],
        *,
        nbest: int = 1,
        attention: bool = False,
        window: int = _WINDOW,
        **search: Any,
    ) -> Iterator[list[Translation]]:
        """`translate_nbest` for input of any size, which is read `window` lines at a time."""
        config = self.bundles[0].config.decode.update(search)
        most = config.beam_size if config.temperature is None else MAX_BEAM_SIZE
        if not 1 <= nbest <= most:
            limit = f"the beam size, {most}" if config.temperature is None else most
            raise UserError(f"nbest must be between 1 and {limit}, not {nbest}.")
        cuts = any(getattr(config, name) for name in search.keys() & {"top_k", "top_p"})
        if cuts and not (config.temperature or "temperature" in search):
            raise UserError("top_k and top_p cut what is sampled. Give a temperature, such as 1.")
        self._prefix(config)  # A missing language is refused before any line is read.
        numbered = enumerate(_clean(sources), start=1)
        windows = iter(lambda: dict(itertools.islice(numbered, window)), {})
        return (x for lines in windows for x in self._search(lines, config, nbest, attention))

    def score(
        self,
        sources: Iterable[str],
        targets: Iterable[str],
        *,
        precision: str | None = None,
        target_language: str | None = None,
        tag: str | None = None,
    ) -> list[float]:
        """log P(target | source) of each pair, in nats, with the end of the sentence.

        `precision` is "float32" or "bfloat16", in place of the model's own setting.
        """
        config = self._config(precision=precision, target_language=target_language, tag=tag)
        return self._inference.score(*self._encode_pairs(sources, targets, config), config).tolist()

    def stream_scores(
        self, pairs: Iterable[tuple[str, str]], *, window: int = _WINDOW, **settings: Any
    ) -> Iterator[PairScore]:
        """`score` for any number of pairs, with each token's value. It takes `batch_size` too."""
        for name in settings.keys() - {*SCORING_SETTINGS}:
            raise UserError(f"Scoring takes {', '.join(SCORING_SETTINGS)}, and no {name}.")
        config = self._config(**settings)
        self._prefix(config)
        return (x for some in chunks(pairs, window) for x in self._score_pairs(some, config))

    def probe(
        self,
        sources: Iterable[str],
        targets: Iterable[str] | None = None,
        *,
        target_language: str | None = None,
        tag: str | None = None,
    ) -> list[Probe]:
        """What one model computes for each pair. Without `targets`, for its own translations."""
        if len(self.bundles) > 1:
            raise UserError("An ensemble has no states of its own. Probe each member.")
        sources = list(_clean(sources))
        config = self._config(target_language=target_language, tag=tag)
        if targets is None:
            targets = self.translate(sources, **config.flatten())
        targets = list(_clean(targets))
        bundle, probes = self.bundles[0], []
        bundle = (
            bundle.dequantized() if bundle.config.int8 else bundle
        )  # Integers have no gradient.
        variables = jax.device_put(bundle.variables)
        for source, target, *ids in zip(
            sources, targets, *self._encode_pairs(sources, targets, config), strict=True
        ):
            pieces = self._source_pieces(source, config), self._target_pieces(target)
            probes.append(Probe(*pieces, **probe_arrays(bundle.model, variables, *ids)))
        return probes

    def _config(self, **given: Any) -> DecodeConfig:
        return self.bundles[0].config.decode.update(
            {x: given[x] for x in given if given[x] is not None}
        )

    def _prefix(self, config: DecodeConfig) -> list[int]:
        return self.tokenizers.prefix(config.target_language, config.tag)

    def _source_pieces(self, line: str, config: DecodeConfig) -> list[str]:
        tokenizer = self.tokenizers.source
        return [*tokenizer.pieces(self._prefix(config)), *tokenizer.split(line)]

    def _target_pieces(self, line: str) -> list[str]:
        return [*self.tokenizers.target.split(line), SPECIAL_PIECES[EOS]]

    def _score_pairs(
        self, pairs: list[tuple[str, str]], config: DecodeConfig
    ) -> Iterator[PairScore]:
        if any(isinstance(pair, str) or len(pair) != 2 for pair in pairs):
            raise UserError("Give pairs of a source and a target, such as zip(sources, targets).")
        lines = [list(_clean(side)) for side in zip(*pairs, strict=True)]
        prefix = self._prefix(config)
        sources = [prefix + ids for ids in self.tokenizers.source.encode_many(lines[0])]
        targets = self.tokenizers.target.encode_many(lines[1])
        fits = [max(map(len, pair)) <= MAX_TOKENS for pair in zip(sources, targets, strict=True)]
        kept = (list(itertools.compress(side, fits)) for side in (sources, targets))
        found = iter(self._inference.score_tokens(next(kept), next(kept), config))
        for target, is_scored in zip(lines[1], fits, strict=True):
            values = next(found).tolist() if is_scored else []
            yield PairScore(sum(values) if values else -np.inf, self._target_pieces(target), values)

    def _encode_pairs(
        self, sources: Iterable[str], targets: Iterable[str], config: DecodeConfig
    ) -> tuple[Any, Any]:
        prefix = self._prefix(config)
        source_ids = [prefix + self.tokenizers.source.encode(line) for line in _clean(sources)]
        target_ids = [self.tokenizers.target.encode(line) for line in _clean(targets)]
        check_aligned("sources", source_ids, "targets", target_ids)
        for side, sentences in (("Source", source_ids), ("Target", target_ids)):
            for number, ids in enumerate(sentences, start=1):
                if len(ids) > MAX_TOKENS:
                    raise UserError(
                        f"{side} line {number} has {len(ids)} tokens; the limit is {MAX_TOKENS}."
                    )
        return source_ids, target_ids

    def _search(
        self, lines: dict[int, str], config: DecodeConfig, nbest: int, attention: bool
    ) -> list[list[Translation]]:
        results = {number: [Translation("", 0.0, 0.0, True, [], [])] for number in lines}
        numbers = [number for number, line in lines.items() if line.strip()]
        prefix = self._prefix(config)
        sources = [self._encode(number, lines[number], prefix) for number in numbers]
        sampling = config.temperature is not None
        # Different tokens can spell the same text, so an n-best list is drawn from the whole beam.
        wanted = nbest if sampling or nbest == 1 else config.beam_size
        for i, hypotheses in self._inference.search(sources, numbers, config, wanted, attention):
            pieces = self._source_pieces(lines[numbers[i]], config)[:MAX_TOKENS]
            slots = np.flatnonzero(np.isfinite(hypotheses.scores)).tolist()
            found = [self._translation(hypotheses, slot, pieces, config) for slot in slots]
            if not found:
                raise UserError(
                    f"The model gives no finite score for line {numbers[i]}. If its training "
                    "diverged, train it again with a lower --schedule.learning_rate."
                )
            results[numbers[i]] = found if sampling else _distinct(found)[:nbest]
        return list(results.values())

    def _encode(self, number: int, line: str, prefix: list[int]) -> list[int]:
        ids = [*prefix, *self.tokenizers.source.encode(line)]
        if len(ids) > MAX_TOKENS:
            logger.warning(
                "Line %d has %d tokens. Only the first %d are translated.",
                number,
                len(ids),
                MAX_TOKENS,
            )
        return ids[:MAX_TOKENS]

    def _translation(
        self, found: Hypotheses, slot: int, source: list[str], config: DecodeConfig
    ) -> Translation:
        tokenizer, length = self.tokenizers.target, int(found.lengths[slot])
        ids, finished = found.tokens[slot, :length].tolist(), bool(found.finished[slot])
        pieces = tokenizer.pieces(ids)
        if tokenizer.copies_unknowns and found.focus is not None:
            for time in np.flatnonzero(np.equal(ids, UNK)):
                # A reserved token is never copied: the first word stands in for it.
                pieces[time] = source[max(int(found.focus[slot, time]), len(self._prefix(config)))]
        attention = None
        if found.attention is not None:
            attention = np.array(found.attention[slot, :length, : len(source)])
        [text] = as_output([tokenizer.join(pieces[:-1] if finished else pieces)], config)
        score, log_prob = float(found.scores[slot]), float(found.log_probs[slot])
        return Translation(text, score, log_prob, finished, pieces, source, attention)


def _clean(lines: Iterable[str]) -> Iterator[str]:
    if isinstance(lines, str | bytes):
        raise UserError("Give a list of sentences, not a single string.")
    for number, line in enumerate(lines, start=1):
        if not isinstance(line, str):
            raise UserError(f"Line {number} is {type(line).__name__}, not text.")
        if len(line) > MAX_CHARACTERS:
            raise UserError(f"Line {number} has more than {MAX_CHARACTERS:,} characters.")
        yield clean_line(line)


def _distinct(translations: Iterable[Translation]) -> list[Translation]:
    first: dict[str, Translation] = {}
    for translation in translations:
        first.setdefault(translation.text, translation)
    return list(first.values())
