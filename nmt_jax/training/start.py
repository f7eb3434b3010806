"""Where a run starts: from its latest checkpoint, from another model, or from nothing."""

import dataclasses
import logging

import jax
import jax.numpy as jnp
import optax

from nmt_jax.bundle import Bundle, expected_weights, find_bundle, model_for
from nmt_jax.data import Tokenizers
from nmt_jax.data.batching import Batches, encode_pairs
from nmt_jax.data.corpus import Splits, digest
from nmt_jax.errors import UserError
from nmt_jax.models import ModelConfig, initialize
from nmt_jax.training.checkpoints import Checkpoints, Progress, Record
from nmt_jax.training.config import RunConfig
from nmt_jax.training.loop import Loop, last_step
from nmt_jax.training.objectives import MaximumLikelihood
from nmt_jax.training.optimizers import Optimizer
from nmt_jax.training.strategies import DataParallel
from nmt_jax.training.workdir import Workdir

logger = logging.getLogger(__name__)


def prepare_loop(config: RunConfig, splits: Splits, workdir: Workdir, started: float) -> Loop:
    """The loop, ready for its next step. Nothing is written, so a refusal changes nothing."""
    corpus = {"training": digest(splits.train), "dev": digest(splits.dev)}
    checkpoints = Checkpoints(workdir.checkpoints)
    earlier = checkpoints.read_record(steps[-1]) if (steps := checkpoints.steps()) else None
    origin = None
    if earlier:
        config, tokenizers = _check_resume(config, corpus, earlier), earlier.tokenizers
    elif workdir.results.exists():
        raise UserError(f"{workdir.path} has results but no checkpoint. Give a new folder.")
    elif config.train.init_from:
        origin = _load_origin(config.train.init_from, workdir)
        config = _with_network(config, origin.config.model, origin.tokenizers.kind)
        tokenizers = origin.tokenizers
    else:
        tokenizers = Tokenizers.train(splits.train, config.tokenizer)

    settings = config.train
    batches = Batches(
        *encode_pairs(splits.train, tokenizers, config.data.max_length),
        tokens=settings.batch_tokens,
        sentences=settings.batch_sentences,
        shapes=settings.buckets,
        group_by_length=settings.group_by_length,
        seed=settings.seed,
    )
    model = model_for(config.model, tokenizers)
    model = model.clone(dtype=jnp.dtype(settings.precision), remat=settings.remat)
    objective, optimizer = MaximumLikelihood(model, config.objective), Optimizer(config.optimizer)
    strategy = DataParallel(
        objective, optimizer, seed=settings.seed, micro_batches=settings.micro_batches
    )

    if earlier:
        progress = earlier.progress
        like = jax.eval_shape(optimizer.init, expected_weights(model))
        state = checkpoints.read_state(progress.step, like)
        logger.info("Resuming after step %d.", progress.step)
    else:
        progress = Progress(horizon=config.schedule.steps or last_step(settings, len(batches)))
        variables = origin.variables if origin else initialize(model, jax.random.key(settings.seed))
        state = jax.jit(optimizer.init)(variables)
    size = f"{optax.tree.size(state.variables['params']):,}"
    logger.info("The model has %s parameters. An epoch is %d steps.", size, len(batches))

    record = Record(config, corpus, tokenizers, progress)
    state, started = strategy.place(state), started - progress.seconds
    return Loop(record, state, batches, splits.dev, strategy, checkpoints, workdir, started)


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
    logger.info("The network and tokenizers are those of %s; only dropout is this run's.", path)
    return Bundle.load(path)


def _with_network(config: RunConfig, model: ModelConfig, tokenizer_kind: str) -> RunConfig:
    model = dataclasses.replace(model, dropout=config.model.dropout)
    return dataclasses.replace(config, model=model).update({"tokenizer.kind": tokenizer_kind})
