"""Where a run starts: from its latest checkpoint, from another model, or from nothing."""

import dataclasses
import logging
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from nmt_jax.bundle import Bundle, find_bundle, model_for, parameter_count
from nmt_jax.data import Batch, Tokenizer, Tokenizers
from nmt_jax.data.batching import Batches
from nmt_jax.data.cache import Cache
from nmt_jax.data.corpus import Corpus, Splits
from nmt_jax.data.encoding import encode_corpus, learn_tokenizers
from nmt_jax.errors import UserError
from nmt_jax.models import ModelConfig, Seq2Seq, initialize
from nmt_jax.models.layers.quantization import FIRST_DELTA
from nmt_jax.models.seq2seq import Variables
from nmt_jax.training.config import HORIZON_FLAGS, RunConfig, TrainConfig
from nmt_jax.training.devices.data_parallel import DataParallel
from nmt_jax.training.devices.pipeline.strategy import Pipelined
from nmt_jax.training.loop import Loop, Prepare, last_step
from nmt_jax.training.objectives.likelihood import MaximumLikelihood
from nmt_jax.training.objectives.reinforcement import MixedObjective, RewardedBatch
from nmt_jax.training.storage.checkpoints import Checkpoints
from nmt_jax.training.storage.record import Progress, Record
from nmt_jax.training.storage.workdir import Workdir
from nmt_jax.training.updates.optimizers import Optimizer

logger = logging.getLogger(__name__)


def prepare_loop(
    config: RunConfig, splits: Splits[Corpus], workdir: Workdir, started: float
) -> Loop:
    """The loop, ready for its next step. The workdir is only read, so a refusal keeps it."""
    corpus = corpus_digests(splits)
    checkpoints = Checkpoints(workdir.checkpoints)
    earlier, origin = checkpoints.latest(), None
    if earlier:
        config = _check_resume(config, corpus, earlier.record)
        tokenizers = earlier.record.tokenizers
    elif workdir.results.exists():
        raise UserError(f"{workdir.path} has results but no checkpoint. Give a new folder.")
    else:
        config, tokenizers, origin = first_start(config, splits, workdir)

    settings, platform = config.train, jax.default_backend()
    pad_to = earlier.record.progress.pad_to if earlier else settings.pad_to_on(platform)
    batches = make_batches(config, splits.train, tokenizers, pad_to)
    model = for_training(model_for(config.model, tokenizers), settings, platform)
    prepare, strategy = make_update(config, model, tokenizers.target, jax.devices())

    if earlier:
        progress, state = earlier.record.progress, strategy.place(earlier.state)
        logger.info("Resuming after step %d.", progress.step)
    else:
        horizon = config.schedule.steps or last_step(settings, len(batches))
        progress = Progress(horizon=horizon, pad_to=pad_to)
        variables = origin.variables if origin else initialize(model, jax.random.key(settings.seed))
        if config.model.clipping:  # A model that has a bound goes on from it.
            variables = {"clipping": {"delta": jnp.float32(FIRST_DELTA)}} | variables
            progress.first_delta = float(variables["clipping"]["delta"])
        state = strategy.start(variables)
    size = f"{parameter_count(model):,}"
    logger.info("The model has %s parameters. An epoch is %d steps.", size, len(batches))

    record = Record(config, corpus, tokenizers, progress)
    started -= progress.seconds
    return Loop(
        record, state, batches, splits.dev, prepare, strategy, checkpoints, workdir, started
    )


def corpus_digests(splits: Splits[Corpus]) -> dict[str, str]:
    """Of the pairs that decide a run's result."""
    return {"training": splits.train.digest, "dev": Corpus.of(splits.dev.__iter__).digest}


def first_start(
    config: RunConfig, splits: Splits[Corpus], workdir: Workdir
) -> tuple[RunConfig, Tokenizers, Bundle | None]:
    """A new run's settings and tokenizers, and the model that it starts from, if any."""
    origin = _load_origin(config.train.init_from, workdir) if config.train.init_from else None
    has_bound = origin and origin.config.model.clipping
    if config.model.clipping and not (config.has_horizon or has_bound):
        raise UserError(f"--model.clipping tightens over the run, so it needs {HORIZON_FLAGS}.")
    if origin:
        tokenizers = origin.tokenizers
        return _with_network(config, origin.config.model, tokenizers.kind), tokenizers, origin
    tokenizers = learn_tokenizers(splits.train, config.tokenizer, Cache(config.data.cache_dir))
    logger.info("%s", tokenizers.describe(config.tokenizer.vocab_size))
    return config, tokenizers, None


def make_batches(config: RunConfig, corpus: Corpus, tokenizers: Tokenizers, pad_to: int) -> Batches:
    settings, cache = config.train, Cache(config.data.cache_dir)
    return Batches(
        *encode_corpus(corpus, tokenizers, config.data.max_length, cache),
        tokens=settings.batch_tokens,
        sentences=settings.batch_sentences,
        shapes=settings.buckets,
        group_by_length=settings.group_by_length,
        multiple=pad_to,
        seed=settings.seed,
    )


def for_training(model: Seq2Seq, settings: TrainConfig, platform: str) -> Seq2Seq:
    return model.clone(dtype=jnp.dtype(settings.precision_on(platform)), remat=settings.remat)


def make_update(
    config: RunConfig, model: Seq2Seq, tokenizer: Tokenizer, devices: Sequence[Any]
) -> tuple[Prepare, DataParallel]:
    optimizer = Optimizer(config.optimizer, model.dtype)
    options: dict[str, Any] = {
        "seed": config.train.seed,
        "micro_batches": config.train.micro_batches,
        "row_multiple": config.train.pad_to_on(devices[0].platform),
        "dtype": model.dtype,
        "devices": devices,
    }
    if (stages := config.train.model_parallel) > 1:
        options |= {"stages": stages, "pieces": config.train.pipeline_pieces}
        return _unchanged, Pipelined(model, config.objective, optimizer, **options)
    if config.objective.kind == "ml":
        likelihood = MaximumLikelihood(model, config=config.objective)
        return _unchanged, DataParallel(likelihood, optimizer, **options)

    objective = MixedObjective(model, tokenizer, config=config.objective)
    strategy = DataParallel(objective, optimizer, **options)
    sample = strategy.map(objective.sample)

    def sample_and_reward(variables: Variables, batch: Batch, step: int) -> RewardedBatch:
        return objective.reward(batch, sample(variables, batch, step))

    return sample_and_reward, strategy


def _unchanged(variables: Variables, batch: Batch, step: int) -> Batch:
    return batch


def _check_resume(config: RunConfig, corpus: dict[str, str], earlier: Record) -> RunConfig:
    if earlier.config.train.init_from:
        config = _with_network(config, earlier.config.model, earlier.tokenizers.kind)
    config.check_resumes(earlier.config)
    for split in corpus:
        if corpus[split] != earlier.corpus[split]:
            raise UserError(
                f"This workdir holds a run with other {split} pairs. "
                "Give the same corpus to resume it, or a new --workdir."
            )
    return config


def _load_origin(init_from: str, workdir: Workdir) -> Bundle:
    path = find_bundle(init_from).resolve()
    if path.is_relative_to(workdir.path.resolve()):
        raise UserError("--train.init_from is inside --workdir, and would be overwritten.")
    logger.info("The network and tokenizers are those of %s.", init_from)
    return Bundle.load(path).dequantized()


def _with_network(config: RunConfig, model: ModelConfig, tokenizer_kind: str) -> RunConfig:
    """The run with another model's network. Dropout stays its own, and it may add clipping."""
    clipping = model.clipping or config.model.clipping
    model = dataclasses.replace(model, dropout=config.model.dropout, clipping=clipping)
    config = dataclasses.replace(config, model=model).update({"tokenizer.kind": tokenizer_kind})
    config.check_pipelines()
    return config
