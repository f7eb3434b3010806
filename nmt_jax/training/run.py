"""A whole run: the corpus, a start or a resume, the loop, and the final scores."""

import dataclasses
import json
import logging
import time
from typing import Any

import jax
import jax.numpy as jnp
import optax

from nmt_jax.bundle import Bundle, expected_weights, find_bundle, model_for
from nmt_jax.data import Tokenizers, load_splits
from nmt_jax.data.batching import Batches, encode_pairs
from nmt_jax.data.corpus import Splits, digest
from nmt_jax.errors import UserError
from nmt_jax.evaluation.metrics import default_metrics, evaluate, warn_of_unspaced_text
from nmt_jax.files import PathLike, local_path, write_lines
from nmt_jax.models import build_model, initialize
from nmt_jax.training.checkpoints import Checkpoints, Progress, Record
from nmt_jax.training.config import RunConfig
from nmt_jax.training.loop import Loop, last_step
from nmt_jax.training.objectives import MaximumLikelihood
from nmt_jax.training.optimizers import Optimizer
from nmt_jax.training.strategies import DataParallel
from nmt_jax.training.workdir import Workdir
from nmt_jax.translator import Translator

logger = logging.getLogger(__name__)


def train(config: RunConfig, workdir: PathLike) -> dict[str, Any]:
    """Trains in `workdir`, or resumes there, and returns what it writes to `results.json`."""
    started, folder = time.monotonic(), Workdir(workdir)
    config = dataclasses.replace(config, data=config.data.with_absolute_paths())
    config.check()
    folder.check_is_ours()
    expected_weights(build_model(config.model, 8, 8))  # An unknown part is refused before any work.
    devices = jax.local_devices()
    logger.info("Devices: %d x %s (%s).", len(devices), devices[0].device_kind, devices[0].platform)

    splits = load_splits(config.data)
    references = [pair.target for pair in splits.dev]
    warn_of_unspaced_text(
        references, config.evaluation.bleu_tokenizer, "--evaluation.bleu_tokenizer"
    )
    with folder.locked():
        loop = _prepare(config, splits, folder, started)
        config = loop.config
        if loop.reason_to_stop() and folder.results.exists() and folder.has_flags(config):
            logger.info("This run has already finished.")
            return json.loads(folder.results.read_bytes())
        folder.results.unlink(missing_ok=True)
        folder.write_flags(config)
        for name in ("dev", "test"):
            for i, side in enumerate(("source", "reference")):
                write_lines(folder.text(name, side), (pair[i] for pair in getattr(splits, name)))
        loop.run()

        results = _final_scores(config, splits, folder)
        results |= {"steps": loop.progress.step, "best_step": loop.progress.best_step}
        results["seconds"] = time.monotonic() - loop.started
        folder.write_results(results)
    return results


def _prepare(config: RunConfig, splits: Splits, folder: Workdir, started: float) -> Loop:
    """The loop at the latest checkpoint, or at the start. It changes no file of an earlier run."""
    corpus = {"training": digest(splits.train), "dev": digest(splits.dev)}
    steps = Checkpoints(folder.checkpoints).steps() if folder.checkpoints.exists() else []
    earlier = Checkpoints(folder.checkpoints).read_record(steps[-1]) if steps else None
    origin = None
    if earlier:
        config, tokenizers = _check_resume(config, corpus, earlier), earlier.tokenizers
    elif config.train.init_from:
        config, origin = _load_origin(config, config.train.init_from, folder)
        tokenizers = origin.tokenizers
    elif folder.results.exists():
        raise UserError(
            f"{folder.path} holds a finished run without checkpoints. Give a new folder."
        )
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

    if not folder.flags.exists():
        folder.write_flags(config)  # From here on, the folder is known as a workdir.
    checkpoints = Checkpoints(folder.checkpoints)
    if earlier:
        progress = earlier.progress
        like = jax.eval_shape(optimizer.init, expected_weights(model))
        state = checkpoints.read_state(progress.step, like)
        logger.info("Resuming after step %d.", progress.step)
    else:
        progress = Progress(horizon=config.schedule.steps or last_step(settings, len(batches)))
        key = jax.random.key(settings.seed)
        variables = (
            origin.variables if origin else jax.jit(initialize, static_argnums=0)(model, key)
        )
        state = jax.jit(optimizer.init)(variables)
    size = f"{optax.tree.size(state.variables['params']):,}"
    logger.info(
        "%s has %s parameters. An epoch is %d steps.", config.model.architecture, size, len(batches)
    )

    record = Record(config, corpus, tokenizers, progress)
    state, started = strategy.place(state), started - progress.seconds
    return Loop(record, state, batches, splits.dev, strategy, checkpoints, folder, started)


def _check_resume(config: RunConfig, corpus: dict[str, str], earlier: Record) -> RunConfig:
    before = earlier.config
    if config.train.init_from and before.train.init_from:
        config = _with_network(config, before)
        config = config.update({"train.init_from": before.train.init_from})
    elif config.train.init_from:
        raise UserError("This workdir holds a run that had no --train.init_from. Give a new one.")
    config.check_resumes(before)
    for split in corpus:
        if corpus[split] != earlier.corpus[split]:
            raise UserError(
                f"This workdir holds a run with other {split} pairs. "
                "Give the same corpus to resume it, or a new --workdir."
            )
    return config


def _load_origin(config: RunConfig, init_from: str, folder: Workdir) -> tuple[RunConfig, Bundle]:
    path = find_bundle(init_from).resolve()
    if path.is_relative_to(folder.path.resolve()):
        raise UserError("--train.init_from is inside --workdir, and would be overwritten.")
    origin = Bundle.load(path)
    logger.info("The network and tokenizers are those of %s; only dropout is this run's.", path)
    changes = {"train.init_from": str(local_path(init_from).absolute())}
    config = config.update(changes | {"tokenizer.kind": origin.tokenizers.kind})
    return _with_network(config, dataclasses.replace(config, model=origin.config.model)), origin


def _with_network(config: RunConfig, other: RunConfig) -> RunConfig:
    model = dataclasses.replace(other.model, dropout=config.model.dropout)
    return dataclasses.replace(config, model=model, tokenizer=other.tokenizer)


def _final_scores(config: RunConfig, splits: Splits, folder: Workdir) -> dict[str, Any]:
    """Scores the best model with the run's search, which a resume may have changed."""
    bundle = dataclasses.replace(Bundle.load(folder.model), config=config.for_bundle())
    bundle.save_settings(folder.model)
    translator, results = Translator(bundle), {}
    for name in ("dev", "test") if config.train.score_test else ("dev",):
        sources, references = zip(*getattr(splits, name), strict=True)
        hypotheses = translator.translate(sources)
        write_lines(folder.text(name, "hypothesis"), hypotheses)
        results[name] = evaluate(
            hypotheses,
            references,
            metrics=default_metrics(bundle.tokenizers.kind),
            bleu_tokenizer=config.evaluation.bleu_tokenizer,
        )
    return results
