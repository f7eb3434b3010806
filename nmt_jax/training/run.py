"""A whole run: the corpus, a start or a resume, the loop, and the final scores."""

import contextlib
import dataclasses
import logging
import time
from collections.abc import Sequence
from typing import Any

import jax

from nmt_jax.bundle import Bundle
from nmt_jax.data import load_splits
from nmt_jax.data.corpus import Corpus, Splits
from nmt_jax.data.mixture import Part, parts_of
from nmt_jax.decoding.config import as_output
from nmt_jax.evaluation.metrics import default_metrics, evaluate, warn_of_unspaced_text
from nmt_jax.files import PathLike, write_lines
from nmt_jax.models.weights import check_network
from nmt_jax.progress import shown
from nmt_jax.training.callbacks import Callback
from nmt_jax.training.config import RunConfig
from nmt_jax.training.devices import hosts
from nmt_jax.training.devices.pipeline.strategy import check_stages
from nmt_jax.training.failures import explained
from nmt_jax.training.loop import Loop
from nmt_jax.training.start import prepare_loop
from nmt_jax.training.storage.workdir import Workdir
from nmt_jax.training.validation import for_set
from nmt_jax.translator import Translator

logger = logging.getLogger(__name__)


def train(
    config: RunConfig, workdir: PathLike, *, callbacks: Sequence[Callback] = ()
) -> dict[str, Any]:
    """Trains in `workdir`, or resumes there, and returns what it writes to `results.json`.

    Each callback gets a `Moment` for each line of `metrics.jsonl`. Under `jax.distributed`, every
    process calls this with the same arguments, and the first calls back.
    """
    started, folder = time.monotonic(), Workdir(workdir)
    config = config.with_absolute_paths()
    config.check()
    check_stages(config.train.model_parallel, jax.local_device_count())
    hosts.on_leader(folder.check_is_ours)
    check_network(config.model)
    devices, count = jax.devices(), jax.process_count()
    kind = f"{devices[0].device_kind} ({devices[0].platform})"
    logger.info("Devices: %d x %s%s.", len(devices), kind, f" on {count} hosts" * (count > 1))

    with explained(), contextlib.ExitStack() as stack:
        with hosts.together():
            splits = load_splits(config.data)
        for part in parts_of(splits.dev):
            flag = (
                f"[dev.{part.label}] bleu_tokenizer"
                if part.label
                else "--evaluation.bleu_tokenizer"
            )
            tokenizer = part.entry.bleu_tokenizer or config.evaluation.bleu_tokenizer
            warn_of_unspaced_text([pair.target for pair in part.pairs], tokenizer, flag)
        hosts.on_leader(lambda: stack.enter_context(folder.locked()))
        with hosts.together():
            loop = prepare_loop(config, splits, folder, started)
        loop.callbacks = tuple(callbacks)
        _check_hosts_agree(loop)
        if results := hosts.on_leader(lambda: _open(loop, splits)):
            logger.info("This run has already finished.")
            return results
        try:
            with explained():
                loop.run()
                return hosts.on_leader(lambda: _finish(loop, splits))
        except Exception as error:
            if hosts.is_leader() and not folder.failure.exists():  # Another host's is the cause.
                folder.note_failure(error)
            raise


def _check_hosts_agree(loop: Loop) -> None:
    settings = loop.config.flatten().items()  # Files may have other paths on each host.
    hosts.check_same(
        {
            "number of devices": jax.local_device_count(),
            "settings": [(name, x) for name, x in settings if not name.startswith("data.")],
            "corpus": (loop.record.corpus, loop.config.data.max_length),
            "tokenizers": loop.record.tokenizers.to_files(),
            "number of callbacks": len(loop.callbacks),
            "checkpoints": loop.progress,
        }
    )


def _open(loop: Loop, splits: Splits[Corpus]) -> dict[str, Any] | None:
    """Readies the workdir. Returns its results if nothing is left to do."""
    folder = loop.workdir
    folder.write_inputs(loop.config, splits)
    loop.checkpoints.tidy(loop.progress.step)
    if loop.reason_to_stop() and (results := folder.read_results()):
        return results
    folder.results.unlink(missing_ok=True)
    folder.failure.unlink(missing_ok=True)
    return None


def _finish(loop: Loop, splits: Splits[Corpus]) -> dict[str, Any]:
    loop.workdir.publish_logs()
    results = _final_scores(loop.config, splits, loop.workdir)
    results |= {"steps": loop.progress.step, "best_step": loop.progress.best_step}
    results["seconds"] = time.monotonic() - loop.started
    loop.workdir.write_results(results)
    return results


def _final_scores(config: RunConfig, splits: Splits[Corpus], folder: Workdir) -> dict[str, Any]:
    """Scores the best model with the run's search, which a resume may have changed."""
    bundle = Bundle.load(folder.model)
    bundle = dataclasses.replace(bundle, config=config.for_bundle(bundle.config.usual_length))
    bundle.save_settings(folder.model)
    results: dict[str, Any] = {}
    for split in ("dev", "test") if config.train.score_test else ("dev",):
        for part in parts_of(getattr(splits, split)):
            hypotheses, scores = _translated(for_set(bundle, part), part, split)
            if split not in results:
                results[split] = scores
                write_lines(folder.text(split, "hypothesis"), hypotheses)
            if part.label:
                results.setdefault(f"{split}_sets", {})[part.label] = scores
                write_lines(folder.text(f"{split}.{part.label}", "hypothesis"), hypotheses)
    return results


def _translated(bundle: Bundle, part: Part, split: str) -> tuple[list[str], dict[str, Any]]:
    sources, references = zip(*part.pairs, strict=True)
    with shown(f"Translating {split} {part.label}".strip(), len(sources), "sentences"):
        hypotheses = Translator(bundle).translate(sources)
    return hypotheses, evaluate(
        hypotheses,
        as_output(references, bundle.config.decode),
        metrics=default_metrics(bundle.tokenizers.kind),
        bleu_tokenizer=bundle.config.evaluation.bleu_tokenizer,
    )
