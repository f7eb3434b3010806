"""Trained models on batches of token ids: the compiled search and scoring, and their shapes."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Float, Int, PyTree

from nmt_jax import progress
from nmt_jax.data.batching import Batch, make_batch, pad
from nmt_jax.data.tokenizers.base import BOS, EOS, PAD
from nmt_jax.decoding import DecodeConfig, Hypotheses, beam_search, ensemble, sample
from nmt_jax.decoding.ensembles import log_mean_probability
from nmt_jax.decoding.protocol import Step
from nmt_jax.memory import call_bounded, device_memory
from nmt_jax.models import Model, Seq2Seq
from nmt_jax.models.layers.dropout import NO_DROPOUT
from nmt_jax.models.layers.linear import float32_products
from nmt_jax.models.protocol import Variables

Ids = Sequence[int]

_LEAST_WIDTH = 16
# Past either of these a batch has fewer rows, which bounds its memory.
_FULL_BATCH_WIDTH, _FULL_BATCH_BEAM = 64, 16
_BYTES_A_NUMBER = 4 * 4 * 3  # In float32, about four times over, within a third of the memory.


class Inference:
    """One model, or an ensemble with one vocabulary. Each device takes its own rows of a batch."""

    def __init__(
        self,
        models: Sequence[Model],
        variables: Sequence[Variables],
        never_output: Ids,
        devices: Sequence[Any] | None = None,
    ) -> None:
        self._models, self._never_output = tuple(models), tuple(never_output)
        self._mesh = Mesh(np.array(devices or jax.local_devices()), ("rows",))
        everywhere = NamedSharding(self._mesh, PartitionSpec())
        self._variables = jax.device_put(tuple(variables), everywhere)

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
            traced |= {x: value for x in ("top_k", "top_p") if (value := getattr(config, x))}

        hypotheses = max(_FULL_BATCH_BEAM, static.get("beam_size", nbest))
        batch_size = max(1, config.batch_size * _FULL_BATCH_BEAM // hypotheses)

        def run(members: list[int], rows: int, width: int) -> Hypotheses:
            caps, seeds = np.zeros(rows, np.int32), np.full((rows, 2), config.seed, np.uint32)
            caps[: len(members)] = [config.length_cap(len(sources[i])) for i in members]
            seeds[: len(members), 1] = [numbers[i] for i in members]
            return call_bounded(
                _search,
                self._variables,
                pad((sources[i] for i in members), rows, width),
                caps,
                seeds,
                {name: np.float32(value) for name, value in traced.items()},
                models=self._models_in(config.precision),
                mesh=self._mesh,
                never_output=self._never_output,
                max_length=config.length_cap(width),
                keep_attention=keep_attention,
                **static,
            )

        def most_rows(width: int) -> int:
            outputs = config.length_cap(width) * (width if keep_attention else 2)
            each = (
                self._numbers_a_step(width) + outputs + self._state_size(config.length_cap(width))
            )
            return self._rows_that_fit(static.get("beam_size", nbest) * each)

        lengths = [len(ids) for ids in sources]
        for members, found in self._in_batches(run, lengths, batch_size, most_rows):
            for row, i in enumerate(members):
                yield i, Hypotheses._make(None if x is None else x[row] for x in found)

    def score(
        self, sources: Sequence[Ids], targets: Sequence[Ids], config: DecodeConfig
    ) -> np.ndarray:
        """log P(target | source), EOS included, for each pair."""
        values = self.score_tokens(sources, targets, config)
        return np.array([x.sum(dtype=np.float64) for x in values])

    def score_tokens(
        self, sources: Sequence[Ids], targets: Sequence[Ids], config: DecodeConfig
    ) -> list[np.ndarray]:
        """The log-probability of each token of each target, and of its EOS."""

        def run(members: list[int], rows: int, width: int) -> Array:
            sides = [sources[i] for i in members], [targets[i] for i in members]
            batch = make_batch(*sides, rows, (width, width))
            return call_bounded(
                _score, self._variables, batch, self._models_in(config.precision), self._mesh
            )

        def most_rows(width: int) -> int:
            return self._rows_that_fit(width * self._numbers_a_step(width))

        lengths = [max(len(s), len(t) + 1) for s, t in zip(sources, targets, strict=True)]
        scores: dict[int, np.ndarray] = {}
        for members, found in self._in_batches(run, lengths, config.batch_size, most_rows):
            scores |= {i: found[row, : len(targets[i]) + 1] for row, i in enumerate(members)}
        return [scores[i] for i in range(len(sources))]

    def _numbers_a_step(self, width: int) -> int:
        """For one hypothesis: its logits, and the hidden layer of its attention."""
        sizes = (
            (x.target_vocab_size, x.config.attention_size or x.config.hidden_size)
            for x in self._models
        )
        return sum(vocabulary + width * hidden for vocabulary, hidden in sizes)

    def _state_size(self, max_length: int) -> int:
        """Of a model that may cache two vectors for each layer and token. Tracing would be slow."""
        configs = (x.config for x in self._models if not isinstance(x, Seq2Seq))
        return sum(
            2 * max_length * x.embed_size * (x.decoder_layers or x.layers or 6) for x in configs
        )

    def _rows_that_fit(self, numbers_a_row: int) -> int:
        """A power of two, so that the shapes stay few."""
        rows = device_memory(self._mesh.devices.flat[0], self._mesh.size) // (
            _BYTES_A_NUMBER * numbers_a_row
        )
        return _power_of_two(rows + 1) // 2

    def _models_in(self, precision: str) -> tuple[Model, ...]:
        if precision == "float32":
            return self._models
        return tuple(model.clone(dtype=jnp.dtype(precision)) for model in self._models)

    def _in_batches(
        self,
        run: Callable[[list[int], int, int], PyTree],
        lengths: Sequence[int],
        batch_size: int,
        most_rows: Callable[[int], int],
    ) -> Iterator[tuple[list[int], PyTree]]:
        """The next batch starts before one is read, so the devices work while the host does."""

        def start(members: list[int], rows: int, width: int) -> tuple[list[int], PyTree]:
            progress.check_in()
            return members, run(members, rows, width)

        started = itertools.starmap(
            start, _batches(lengths, batch_size, self._mesh.size, most_rows)
        )
        upcoming, advance = next(started, None), progress.counter()
        while upcoming:
            (members, found), upcoming = upcoming, next(started, None)
            yield members, jax.device_get(found)
            advance(len(members))


def _batches(
    lengths: Sequence[int],
    batch_size: int,
    devices: int = 1,
    fitting: Callable[[int], int] | None = None,
) -> Iterator[tuple[list[int], int, int]]:
    """Indices of similar length with their padded shape. Powers of two keep compilations few."""
    waiting = sorted(range(len(lengths)), key=lambda i: -lengths[i])
    most_rows, start = min(batch_size, _power_of_two(-(-len(lengths) // devices))), 0
    while start < len(waiting):
        width = max(_LEAST_WIDTH, _power_of_two(lengths[waiting[start]]))
        rows = min(most_rows, batch_size * _FULL_BATCH_WIDTH // width)
        rows = devices * max(1, min(rows, fitting(width)) if fitting else rows)
        yield waiting[start : start + rows], rows, width
        start += rows


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


def start_search(
    model: Model, variables: Variables, source: Int[Array, "batch source"], max_length: int
) -> tuple[PyTree, PyTree]:
    """The memory and the first state of each source."""
    bound = model.bind(variables)
    return bound.start_decoder(bound.encode(source, source != PAD, dropout=NO_DROPOUT), max_length)


def model_step(model: Model, variables: Variables, memory: PyTree, never_output: Ids = ()) -> Step:
    """The search's view of a model, given one sentence's memory without a batch axis."""
    # Matrices are rounded before the loop. In it, widening and rounding again cancel.
    variables = _with_matrices(variables, jnp.float32, model.dtype)

    def step(state: PyTree, token: Int[Array, ""]) -> PyTree:
        batch_of_one = jax.tree.map(lambda x: x[None], (memory, state, token[None]))
        weights = _with_matrices(variables, model.dtype, jnp.float32)
        bound = model.bind(weights)
        features, attention, state = bound.decode(*batch_of_one, dropout=NO_DROPOUT)
        log_probs, attention = jax.tree.map(
            lambda x: x[0, 0], (bound.log_probs(features), attention)
        )
        state = jax.tree.map(lambda x: x[0], state)
        banned = np.isin(np.arange(len(log_probs)), never_output)
        return jnp.where(banned, -jnp.inf, log_probs), attention, state

    return step


def _with_matrices(variables: Variables, before: Any, after: Any) -> Variables:
    def convert(x: Array) -> Array:
        return x.astype(after) if x.ndim == 2 and x.dtype == before else x

    return jax.tree.map(convert, variables)


def _by_rows(function: Callable[..., PyTree], mesh: Mesh | None) -> Callable[..., PyTree]:
    """`function(shared, rows)` on each device, so that no search waits for another's last step."""
    if mesh is None or mesh.size == 1:
        return function
    whole, split = PartitionSpec(), PartitionSpec("rows")
    return jax.shard_map(
        function, mesh=mesh, in_specs=(whole, split), out_specs=split, check_vma=False
    )


_STATIC = "max_length", "keep_attention", "beam_size", "nbest", "shrinking", "samples"


@functools.partial(jax.jit, static_argnames=("models", "mesh", "never_output", *_STATIC))
def _search(
    variables: tuple[Variables, ...],
    source: Int[Array, "batch source"],
    caps: Int[Array, " batch"],
    seeds: Int[Array, "batch 2"],
    traced: dict[str, Any],
    *,
    models: tuple[Model, ...],
    never_output: tuple[int, ...],
    mesh: Mesh | None = None,
    **static: Any,
) -> Hypotheses:
    def search_rows(shared: PyTree, rows: PyTree) -> Hypotheses:
        (variables, traced), (source, caps, seeds) = shared, rows

        def one_sentence(encoded: PyTree, mask: Array, cap: Array, seed: Array) -> Hypotheses:
            memories, states = zip(*encoded, strict=True)
            members = zip(models, variables, memories, strict=True)
            step = ensemble([model_step(*member, never_output) for member in members])
            options = {"bos_id": BOS, "eos_id": EOS, "length_cap": cap, **traced, **static}
            if "temperature" in traced:
                key = jax.random.fold_in(jax.random.key(seed[0]), seed[1])
                return sample(step, states, key, **options)
            return beam_search(step, states, source_mask=mask, **options)

        mask, members = source != PAD, zip(models, variables, strict=True)
        encoded = [start_search(*member, source, static["max_length"]) for member in members]
        return jax.vmap(one_sentence)(encoded, mask, caps, seeds)

    with float32_products(models[0].dtype):
        return _by_rows(search_rows, mesh)((variables, traced), (source, caps, seeds))


@functools.partial(jax.jit, static_argnames=("models", "mesh"))
def _score(
    variables: tuple[Variables, ...],
    batch: Batch,
    models: tuple[Model, ...],
    mesh: Mesh | None = None,
) -> Float[Array, "batch time"]:
    def score_rows(variables: tuple[Variables, ...], batch: Batch) -> Array:
        members = []
        for model, weights in zip(models, variables, strict=True):
            bound = model.bind(weights)
            features = bound(batch.source, batch.source != PAD, batch.target_input)
            members.append(-bound.token_losses(features, batch.target)[1])
        return log_mean_probability(members)

    with float32_products(models[0].dtype):
        return _by_rows(score_rows, mesh)(variables, batch)
