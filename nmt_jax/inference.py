"""Trained models on batches of token ids: the compiled search and scoring, and their shapes."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PyTree

from nmt_jax.data.batching import Batch, make_batch, pad
from nmt_jax.data.tokenizers.base import BOS, EOS, PAD
from nmt_jax.decoding import DecodeConfig, Hypotheses, beam_search, ensemble, sample
from nmt_jax.decoding.ensembles import log_mean_probability
from nmt_jax.decoding.protocol import Step
from nmt_jax.models import Memory, Seq2Seq
from nmt_jax.models.seq2seq import Variables

Ids = Sequence[int]

_LEAST_WIDTH = 16
# Past either of these a batch has fewer rows, which bounds its memory.
_FULL_BATCH_WIDTH, _FULL_BATCH_BEAM = 64, 16


class Inference:
    """One model, or an ensemble with one vocabulary, on one device."""

    def __init__(
        self, models: Sequence[Seq2Seq], variables: Sequence[Variables], never_output: Ids
    ) -> None:
        self._models, self._never_output = tuple(models), tuple(never_output)
        self._variables = jax.device_put(tuple(variables), jax.local_devices()[0])

    def search(
        self,
        sources: Sequence[Ids],
        numbers: Sequence[int],
        config: DecodeConfig,
        nbest: int,
        keep_attention: bool,
    ) -> Iterator[tuple[int, Hypotheses]]:
        """Each source's index and hypotheses, in any order. Its number seeds its samples."""
        if config.temperature is None:
            margin = np.inf if config.prune_margin is None else config.prune_margin
            traced = {"length_penalty": config.length_penalty, "prune_margin": margin}
            traced["coverage_penalty"] = config.coverage_penalty
            static: dict[str, Any] = {"beam_size": config.beam_size, "nbest": nbest}
            static["shrinking"] = config.shrinking
        else:
            traced, static = {"temperature": config.temperature}, {"samples": nbest}

        hypotheses = max(_FULL_BATCH_BEAM, static.get("beam_size", nbest))
        batch_size = max(1, config.batch_size * _FULL_BATCH_BEAM // hypotheses)

        def start(members: list[int], rows: int, width: int) -> tuple[list[int], Hypotheses]:
            caps, seeds = np.zeros(rows, np.int32), np.full((rows, 2), config.seed, np.uint32)
            caps[: len(members)] = [config.length_cap(len(sources[i])) for i in members]
            seeds[: len(members), 1] = [numbers[i] for i in members]
            return members, _search(
                self._variables,
                pad((sources[i] for i in members), rows, width),
                caps,
                seeds,
                {name: np.float32(value) for name, value in traced.items()},
                models=self._models,
                never_output=self._never_output,
                max_length=config.length_cap(width),
                keep_attention=keep_attention,
                **static,
            )

        # The next batch starts before this one is read, so the device works while the host does.
        started = itertools.starmap(start, _batches([len(ids) for ids in sources], batch_size))
        upcoming = next(started, None)
        while upcoming:
            (members, found), upcoming = upcoming, next(started, None)
            found = jax.device_get(found)
            for row, i in enumerate(members):
                yield i, Hypotheses._make(None if x is None else x[row] for x in found)

    def score(self, sources: Sequence[Ids], targets: Sequence[Ids], batch_size: int) -> np.ndarray:
        """log P(target | source), EOS included, for each pair."""
        lengths = [max(len(s), len(t) + 1) for s, t in zip(sources, targets, strict=True)]
        scores = np.zeros(len(sources))
        for members, rows, width in _batches(lengths, batch_size):
            sides = [sources[i] for i in members], [targets[i] for i in members]
            batch = make_batch(*sides, rows, (width, width))
            scores[members] = np.asarray(_score(self._variables, batch, self._models))[
                : len(members)
            ]
        return scores


def _batches(lengths: Sequence[int], batch_size: int) -> Iterator[tuple[list[int], int, int]]:
    """Indices of similar length with their padded shape. Powers of two keep compilations few."""
    waiting = sorted(range(len(lengths)), key=lambda i: -lengths[i])
    most_rows, start = min(batch_size, _power_of_two(len(lengths))), 0
    while start < len(waiting):
        width = max(_LEAST_WIDTH, _power_of_two(lengths[waiting[start]]))
        rows = max(1, min(most_rows, batch_size * _FULL_BATCH_WIDTH // width))
        yield waiting[start : start + rows], rows, width
        start += rows


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


def model_step(
    model: Seq2Seq, variables: Variables, memory: Memory, never_output: Ids = ()
) -> Step:
    """The search's view of a model, given one sentence's memory without a batch axis."""

    def step(state: PyTree, token: Int[Array, ""]) -> PyTree:
        batch_of_one = jax.tree.map(lambda x: x[None], (memory, state, token[None]))
        decoded = model.apply(variables, *batch_of_one, method="decode")
        features, attention, state = jax.tree.map(lambda x: x[0], decoded)
        log_probs: Any = model.apply(variables, features[0], method="log_probs")
        banned = np.isin(np.arange(len(log_probs)), never_output)
        return jnp.where(banned, -jnp.inf, log_probs), attention[0], state

    return step


_STATIC = "max_length", "keep_attention", "beam_size", "nbest", "shrinking", "samples"


@functools.partial(jax.jit, static_argnames=("models", "never_output", *_STATIC))
def _search(
    variables: tuple[Variables, ...],
    source: Int[Array, "batch source"],
    caps: Int[Array, " batch"],
    seeds: Int[Array, "batch 2"],
    traced: dict[str, Any],
    *,
    models: tuple[Seq2Seq, ...],
    never_output: tuple[int, ...],
    **static: Any,
) -> Hypotheses:
    def one_sentence(encoded: PyTree, mask: Array, cap: Array, seed: Array) -> Hypotheses:
        memories, states = zip(*encoded, strict=True)
        members = zip(models, variables, memories, strict=True)
        step = ensemble([model_step(*member, never_output) for member in members])
        options = {"bos_id": BOS, "eos_id": EOS, "length_cap": cap, **traced, **static}
        if "temperature" in traced:
            key = jax.random.fold_in(jax.random.key(seed[0]), seed[1])
            return sample(step, states, key, **options)
        return beam_search(step, states, source_mask=mask, **options)

    mask = source != PAD
    members = zip(models, variables, strict=True)
    encoded = [model.apply(weights, source, mask, method="encode") for model, weights in members]
    return jax.vmap(one_sentence)(encoded, mask, caps, seeds)


@functools.partial(jax.jit, static_argnames="models")
def _score(
    variables: tuple[Variables, ...], batch: Batch, models: tuple[Seq2Seq, ...]
) -> Float[Array, " batch"]:
    def log_probs(model: Seq2Seq) -> Array:
        features = model(batch.source, batch.source != PAD, batch.target_input)
        return -model.token_losses(features, batch.target)[1]

    members = [
        log_probs(model.bind(weights)) for model, weights in zip(models, variables, strict=True)
    ]
    return jnp.sum(jnp.where(batch.target != PAD, log_mean_probability(members), 0), axis=-1)
