"""What became of one run, and its translations under one cell's search."""

import contextlib
import dataclasses
import hashlib
import json
import logging
import statistics
from typing import Any

from nmt_jax.ablation.grid import Cell
from nmt_jax.bundle import Bundle
from nmt_jax.data.text import read_lines
from nmt_jax.errors import UserError
from nmt_jax.files import write_lines
from nmt_jax.models.weights import parameter_count
from nmt_jax.training.storage.history import read_metrics
from nmt_jax.training.storage.workdir import Workdir
from nmt_jax.training.validation import for_set, mean_nll, perplexity
from nmt_jax.translator import Translator

logger = logging.getLogger(__name__)

_DIVERGED = 2  # Times the perplexity of a uniform guess.


@dataclasses.dataclass(frozen=True)
class Outcome:
    """`status` is "finished", "diverged", "failed" or "unfinished". The last two have no output."""

    seed: int
    run: Workdir
    status: str
    reason: str = ""
    hypotheses: list[str] | None = None
    figures: dict[str, float] = dataclasses.field(default_factory=dict)
    metrics: list[dict[str, Any]] = dataclasses.field(default_factory=list)


def outcome_of(cell: Cell, seed: int, run: Workdir, split: str, index: int = 0) -> Outcome:
    """`index` chooses among a mixture's sets."""
    if not (results := run.read_results()):
        if run.failure.exists():
            return Outcome(seed, run, "failed", " ".join(read_lines(run.failure)))
        return Outcome(seed, run, "unfinished")
    try:
        bundle = Bundle.load(run.model)
        scored = _score(cell, bundle, run, split, index)
    except UserError as error:
        return Outcome(seed, run, "failed", str(error))

    metrics = read_metrics(run.metrics)
    speeds = [x["tokens_per_second"] for x in metrics if "tokens_per_second" in x]
    figures = {
        "parameters": parameter_count(bundle.model),
        "tokens_per_second": statistics.median(speeds or [0]),  # A median ignores compilations.
        "seconds": results["seconds"],
        "perplexity": scored["perplexity"],
    }
    status, reason = "finished", ""
    last = metrics[-1].get("dev_perplexity", 0) if metrics else 0
    if last > _DIVERGED * len(bundle.tokenizers.target):
        status, reason = "diverged", f"Its last dev perplexity, {last:.3g}, is worse than a guess."
    return Outcome(seed, run, status, reason, scored["hypotheses"], figures, metrics)


def _score(cell: Cell, bundle: Bundle, run: Workdir, split: str, index: int) -> dict[str, Any]:
    """Kept beside the run, not in it, so that a finished workdir never changes."""
    part = cell.sets(split)[index]
    pairs = part.pairs
    key = json.dumps(
        [cell.search | part.scoring, pairs, run.results.read_bytes().decode()]
    ).encode()
    name = f"{run.path.name}.{split}.{hashlib.sha256(key).hexdigest()[:12]}.json"
    path, hypotheses = run.path.with_name(name), []
    with contextlib.suppress(FileNotFoundError, ValueError):  # A damaged one is made again.
        return json.loads(path.read_bytes())
    # Only the first dev set's language and tag are sure to be those that the run had.
    if (split, index) == ("dev", 0) and cell.decode == bundle.config.decode:
        with contextlib.suppress(UserError):
            if read_lines(run.text(split, "source")) == [pair.source for pair in pairs]:
                hypotheses = read_lines(run.text(split, "hypothesis"))
    config = dataclasses.replace(bundle.config, decode=cell.decode)
    bundle = for_set(dataclasses.replace(bundle, config=config), part)
    if len(hypotheses) != len(pairs):
        logger.info("Translating %s for %s, %s.", split, cell.label, run.path.name)
        sources = [pair.source for pair in pairs]
        hypotheses = Translator(bundle).translate(sources)
    scored = {"perplexity": perplexity(mean_nll(bundle, pairs)), "hypotheses": hypotheses}
    write_lines(path, [json.dumps({"search": cell.search} | scored, indent=1)])
    return scored
