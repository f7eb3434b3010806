"""A whole run: the corpus, a start or a resume, the loop, and the final scores."""

import dataclasses
import json
import logging
import time
from typing import Any

import jax

from nmt_jax.bundle import Bundle, expected_weights
from nmt_jax.data import load_splits
from nmt_jax.data.corpus import Splits
from nmt_jax.evaluation.metrics import default_metrics, evaluate, warn_of_unspaced_text
from nmt_jax.files import PathLike, write_lines
from nmt_jax.models import build_model
from nmt_jax.training.config import RunConfig
from nmt_jax.training.start import prepare_loop
from nmt_jax.training.workdir import Workdir
from nmt_jax.translator import Translator

logger = logging.getLogger(__name__)


def train(config: RunConfig, workdir: PathLike) -> dict[str, Any]:
    """Trains in `workdir`, or resumes there, and returns what it writes to `results.json`."""
    started, folder = time.monotonic(), Workdir(workdir)
    config = config.with_absolute_paths()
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
        loop = prepare_loop(config, splits, folder, started)
        config = loop.config
        folder.write_inputs(config, splits)
        if loop.reason_to_stop() and folder.results.exists():
            logger.info("This run has already finished.")
            return json.loads(folder.results.read_bytes())
        loop.run()

        results = _final_scores(config, splits, folder)
        results |= {"steps": loop.progress.step, "best_step": loop.progress.best_step}
        results["seconds"] = time.monotonic() - loop.started
        folder.write_results(results)
    return results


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
