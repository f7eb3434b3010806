"""From a run's corpora to its batches."""

import hashlib
import logging
from typing import Any

from nmt_jax.data import Tokenizers
from nmt_jax.data.audit import audit
from nmt_jax.data.batching import Batches
from nmt_jax.data.cache import Cache
from nmt_jax.data.corpus import Corpus, Splits
from nmt_jax.data.encoding import Encoded, encode_corpus
from nmt_jax.data.guidance import Guide, linked_pairs
from nmt_jax.data.mixture import Corpora, Part, Sets, parts_of, within
from nmt_jax.data.sampling import JoinedSentences, Sampler
from nmt_jax.data.segmentations import PieceDropout
from nmt_jax.errors import UserError
from nmt_jax.training.config import RunConfig

logger = logging.getLogger(__name__)


def corpus_digests(config: RunConfig, splits: Splits[Corpus]) -> dict[str, str]:
    """Of the pairs that decide a run's result, and of how a mixture uses them."""
    digests = {"training": splits.train.digest, "dev": Corpus.of(splits.dev.__iter__).digest}
    if config.data.train_alignments:
        if isinstance(splits.train, Corpora):
            raise UserError("--data.train_alignments goes with one corpus, not with a mixture.")
        total = hashlib.sha256()
        for _, links in linked_pairs(config.data, splits.train):
            total.update(repr(links).encode())
        digests["aligned word"] = total.hexdigest()
    if isinstance(splits.train, Corpora) and isinstance(splits.dev, Sets):
        uses = [(x.entry.weight, x.entry.target_language, x.entry.tag) for x in splits.train.parts]
        weights = [(weight and float(weight), *marks) for weight, *marks in uses]
        how = weights, splits.train.temperature, splits.dev.parts[0].scoring
        digests["mixture"] = hashlib.sha256(repr(how).encode()).hexdigest()
    return digests


def encode_parts(config: RunConfig, corpus: Corpus, tokenizers: Tokenizers) -> list[Encoded]:
    def encode(part: Part) -> Encoded:
        with within(part.label):
            return encode_corpus(part.pairs, tokenizers, config.data.max_length, cache)

    cache = Cache(config.data.cache_dir)
    return list(map(encode, parts_of(corpus)))


def make_batches(config: RunConfig, corpus: Corpus, tokenizers: Tokenizers, pad_to: int) -> Batches:
    settings, encoded = config.train, encode_parts(config, corpus, tokenizers)
    rate = config.tokenizer.dropout
    options: dict[str, Any] = {
        "tokens": settings.batch_tokens,
        "sentences": settings.batch_sentences,
        "shapes": settings.buckets,
        "group_by_length": settings.group_by_length,
        "multiple": pad_to,
        "seed": settings.seed,
        "dropout": PieceDropout(tokenizers.target, rate) if rate else None,
    }
    if not isinstance(corpus, Corpora):
        texts, translations, _ = encoded[0]
        if prefix := tokenizers.prefix():  # The starting model's sole language.
            texts = JoinedSentences([texts], [prefix])
        if config.is_guided:
            linked = linked_pairs(config.data, corpus)
            options["guide"] = Guide(linked, tokenizers, config.data.max_length)
        return Batches(texts, translations, **options)

    entries = [part.entry for part in corpus.parts]
    prefixes = [tokenizers.prefix(x.target_language, x.tag) for x in entries]
    sources = JoinedSentences([x.sources for x in encoded], prefixes)
    targets = JoinedSentences([x.targets for x in encoded], [()] * len(encoded))
    sizes = [
        len(s.lengths) if settings.batch_sentences else len(s.ids) + len(t.ids) + len(t.lengths)
        for s, t, _ in encoded
    ]
    weights = [x.weight for x in entries if x.weight]
    sampler = Sampler(sources.starts, sizes, weights, corpus.temperature, settings.seed)
    for part, own, *use in zip(corpus.parts, encoded, sampler.shares, sampler.passes, strict=True):
        line = "%s has %d pairs: %.1f%% of training, and %.3g passes in each epoch."
        logger.info(line, part.label, len(own.sources.lengths), 100 * use[0], use[1])
    passes = dict(zip((x.label for x in corpus.parts), sampler.passes.tolist(), strict=True))
    return Batches(sources, targets, sampler=sampler, passes=passes, **options)


def audit_parts(splits: Splits[Corpus], batches: Batches, tokenizers: Tokenizers) -> None:
    """Each corpus against all dev and test sets."""
    dev, test = ([pair for x in parts_of(split) for pair in x.pairs] for split in splits[1:])
    sides = [x.parts if isinstance(x, JoinedSentences) else [x] for x in batches.sides]
    for part, sources, targets in zip(parts_of(splits.train), *sides, strict=True):
        if part.label:
            logger.info("Checking %s.", part.label)
        audit(Splits(part.pairs, dev, test), (sources, targets), tokenizers)
