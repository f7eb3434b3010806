"""What a run shows: the progress bar, `metrics.jsonl`, TensorBoard events and the curve."""

import importlib.util
import json
import logging
import math
import statistics
import time
from collections import defaultdict, deque
from typing import Any

import jax
from tqdm import tqdm

from nmt_jax.errors import UserError
from nmt_jax.evaluation.plots import plot_learning_curve
from nmt_jax.files import write_lines
from nmt_jax.training.validation import perplexity
from nmt_jax.training.workdir import Workdir

logger = logging.getLogger(__name__)

_MOST_SKIPS_IN_A_ROW = 20
_SECONDS_BETWEEN_LINES = 30  # Of progress, where there is no terminal to hold a bar.
_CURVE_POINTS = 2000


class Reporter:
    """Takes each step's sums, and reads them one step late so that the device never waits."""

    def __init__(self, workdir: Workdir, step: int, last_step: int | None, every: int) -> None:
        self._workdir, self._last_step, self._every = workdir, last_step, every
        self._records = _records_until(workdir, step)
        write_lines(workdir.metrics, map(json.dumps, self._records))
        self._events = None
        if _is_installed("tensorboardX", "TensorBoard events"):
            from tensorboardX import SummaryWriter

            self._events = SummaryWriter(str(workdir.path), purge_step=step + 1)
        self._draws = _is_installed("matplotlib", "learning curve")
        self._bar = tqdm(
            initial=step,
            total=last_step,
            disable=None,
            bar_format=("{percentage:3.0f}%|{bar}| " if last_step else "") + "{desc}",
            dynamic_ncols=True,
        )
        self._unread: tuple[dict[str, Any], dict[str, Any]] | None = None
        self._sums: dict[str, float] = defaultdict(float)
        self._skips_in_a_row = 0
        self._step_seconds: deque[float] = deque(maxlen=25)
        self._written = self._shown = time.monotonic()

    def add(self, position: dict[str, Any], sums: dict[str, jax.Array]) -> None:
        """Notes an update. `position` has its "step" and whatever else belongs in its line."""
        if self._unread and (earlier := self._read())["step"] % self._every == 0:
            self._write(earlier)
        self._unread = position, sums

    def flush(self) -> None:
        """Writes the line of the latest step, if it has none yet."""
        if self._unread:
            self._write(self._read())

    def add_scores(self, step: int, scores: dict[str, float]) -> None:
        """Adds dev scores to the line of the latest step, and draws the curve."""
        if self._unread:
            self._write(self._read() | scores)
        elif self._records and self._records[-1]["step"] == step:
            self._records[-1] |= scores
            write_lines(self._workdir.metrics, map(json.dumps, self._records))
        else:
            self._write({"step": step} | scores)
        if self._draws:
            stride = 1 + len(self._records) // _CURVE_POINTS
            drawn = [x for i, x in enumerate(self._records) if i % stride == 0 or "dev_bleu" in x]
            plot_learning_curve(drawn, self._workdir.curve)
        self._written = time.monotonic()

    def wait(self) -> None:
        """Waits for the latest step, so that what follows is not timed as training."""
        if self._unread:
            jax.block_until_ready(self._unread[1])
            self._sums["seconds"] += time.monotonic() - self._written

    def close(self) -> None:
        self._bar.close()
        if self._events:
            self._events.close()

    def _read(self) -> dict[str, Any]:
        assert self._unread is not None
        (position, sums), self._unread = jax.device_get(self._unread), None
        finite = math.isfinite(sums["gradient_norm"])
        for name, value in ({**sums, "updates": 1} if finite else {"skipped": 1}).items():
            self._sums[name] += float(value)
        self._skips_in_a_row = 0 if finite else self._skips_in_a_row + 1
        if self._skips_in_a_row == _MOST_SKIPS_IN_A_ROW:
            raise UserError(
                f"The gradient was not finite in {_MOST_SKIPS_IN_A_ROW} steps in a row, up to step "
                f"{position['step']}. Lower --schedule.learning_rate, in a new workdir."
            )
        self._bar.update()
        return position

    def _write(self, record: dict[str, Any]) -> None:
        sums, now = self._sums, time.monotonic()
        if sums["updates"]:
            seconds = sums["seconds"] or now - self._written
            self._step_seconds.append(seconds / sums["updates"])
            record |= {
                "loss": sums["loss"] / sums["count"],
                "train_perplexity": perplexity(sums["nll"] / sums["tokens"]),
                "gradient_norm": sums["gradient_norm"] / sums["updates"],
                "tokens_per_second": sums["tokens"] / seconds,
            }
            if "reward" in sums:
                record["reward"] = sums["reward"] / sums["sentences"]
            self._show(record, now)
        if sums["skipped"]:
            record["skipped_steps"] = int(sums["skipped"])
            logger.warning("Skipped %d updates whose gradient was not finite.", sums["skipped"])
        self._sums, self._written = defaultdict(float), now
        self._records.append(record)
        with self._workdir.metrics.open("a") as file:
            print(json.dumps(record), file=file)
        if self._events:
            for name in record.keys() - {"step"}:
                self._events.add_scalar(name, record[name], record["step"])

    def _show(self, record: dict[str, Any], now: float) -> None:
        step, last = record["step"], self._last_step
        status = (
            f"step {step}{f'/{last}' if last else ''}, epoch {record['epoch']:.2f}, perplexity "
            f"{record['train_perplexity']:.2f}, {record['tokens_per_second']:,.0f} target tokens/s"
        )
        if "reward" in record:
            status += f", reward {record['reward']:.3f}"
        if last:
            pace = statistics.median_low(self._step_seconds)  # A median ignores compilations.
            status += f", {tqdm.format_interval(pace * (last - step))} left"
        if not self._bar.disable:
            self._bar.set_description_str(status)
        elif now - self._shown > _SECONDS_BETWEEN_LINES:
            logger.info("%s", status)
            self._shown = now


def _records_until(workdir: Workdir, step: int) -> list[dict[str, Any]]:
    """The lines up to the checkpoint. Later ones, the last perhaps torn, will be written again."""
    text = workdir.metrics.read_text() if workdir.metrics.exists() else ""
    records = (json.loads(line) for line in text.splitlines() if line.endswith("}"))
    return [record for record in records if record["step"] <= step]


def _is_installed(package: str, purpose: str) -> bool:
    if importlib.util.find_spec(package) is None:
        logger.warning("%s is not installed, so the run has no %s.", package, purpose)
        return False
    return True
