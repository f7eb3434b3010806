"""A run's tokens beyond the learnt ones: a mixture's marks, and new text for an old model."""

import dataclasses
import logging

import jax
import numpy as np

from nmt_jax.bundle import Bundle, model_for
from nmt_jax.data import Tokenizers
from nmt_jax.data.corpus import Corpus, Splits
from nmt_jax.data.guidance import learn_dictionary, linked_pairs
from nmt_jax.data.mixture import parts_of, within
from nmt_jax.models import initialize
from nmt_jax.training.config import RunConfig

logger = logging.getLogger(__name__)

_SPREAD = 0.25  # Of new rows about the old ones' mean, against that of a new model's.


def with_marks(tokenizers: Tokenizers, splits: Splits[Corpus]) -> Tokenizers:
    """With a reserved token for each target language and tag of the training corpora."""
    entries = [part.entry for part in parts_of(splits.train)]
    return tokenizers.with_reserved([x.target_language for x in entries], [x.tag for x in entries])


def with_dictionary(sides: Tokenizers, config: RunConfig, splits: Splits[Corpus]) -> Tokenizers:
    """With the words of the run's alignments, if it has any, and a use for them."""
    if not (config.data.train_alignments and sides.target.copies_unknowns):
        return sides
    learnt = learn_dictionary(linked_pairs(config.data, splits.train), sides)
    return dataclasses.replace(sides, dictionary={**sides.dictionary, **learnt})


def check_marks(config: RunConfig, splits: Splits[Corpus], tokenizers: Tokenizers) -> None:
    """Refuses, before the first step, pairs whose language or tag the model would not know."""
    for part in parts_of(splits.train):
        with within("the training pairs, which --data.mixture can mark"):
            tokenizers.prefix(part.entry.target_language, part.entry.tag)
    for split in ("dev", "test"):
        for part in parts_of(getattr(splits, split)):
            with within(f"the {split} set {part.label}".strip()):
                own = config.update(part.scoring)
                own.check()
                tokenizers.prefix(own.decode.target_language, own.decode.tag)


def grown(origin: Bundle, config: RunConfig, splits: Splits[Corpus] | None) -> Bundle:
    """The model with the tokens that this run adds. Old ids keep their meaning and weights."""
    if splits is None:
        return origin
    tokenizers = origin.tokenizers.with_learnt(splits.train, config.tokenizer.new_tokens)
    tokenizers = with_marks(tokenizers, splits)
    if tokenizers.to_files() == origin.tokenizers.to_files():
        return origin
    logger.info("The starting model gains tokens. %s", tokenizers.describe(0))
    model = model_for(origin.config.model, tokenizers)
    fresh = jax.device_get(initialize(model, jax.random.key(config.train.seed)))
    variables = jax.tree.map(_grow, origin.variables, fresh)
    return dataclasses.replace(origin, variables=variables, tokenizers=tokenizers)


def _grow(old: np.ndarray, fresh: np.ndarray) -> np.ndarray:
    """New tokens start near the mean, so that none takes much probability from the old ones."""
    axes = tuple(np.flatnonzero(np.not_equal(old.shape, fresh.shape)))
    new = np.array(old.mean(axes, keepdims=True) + _SPREAD * fresh, old.dtype)
    new[tuple(map(slice, old.shape))] = old
    return new
