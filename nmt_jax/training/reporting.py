"""From each step's sums to the progress bar and the lines of the history."""

import logging
import math
import statistics
import time
from collections import defaultdict, deque
from typing import Any

import jax
from tqdm import tqdm

from nmt_jax.errors import UserError
from nmt_jax.training.history import History
from nmt_jax.training.validation import perplexity

logger = logging.getLogger(__name__)

_MOST_SKIPS_IN_A_ROW = 20
_SECONDS_BETWEEN_LINES = 30  # Of progress, where there is no terminal to hold a bar.


class Reporter:
    """Takes each step's sums, and reads them one step late so that the device never waits."""

    def __init__(
        self, history: History | None, step: int, last_step: int | None, every: int
    ) -> None:
        """With no `history`, as on every host but the leader, it only watches the gradient."""
        self._history, self._last_step, self._every = history, last_step, every
        self._bar = tqdm(
            initial=step,
            total=last_step,
            disable=None if history else True,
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
        """Adds dev scores to the line of the latest step."""
        self._write((self._read() if self._unread else {"step": step}) | scores)

    def wait(self) -> None:
        """Waits for the latest step, so that what follows is not timed as training."""
        if self._unread:
            jax.block_until_ready(self._unread[1])
            self._sums["seconds"] += time.monotonic() - self._written

    def close(self) -> None:
        self._bar.close()
        if self._history:
            self._history.close()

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
                "tokens_per_second": sums["tokens"] / seconds,
            }
            record |= {x: sums[x] / sums["updates"] for x in sums if x.startswith("gradient_norm")}
            if "reward" in sums:
                record["reward"] = sums["reward"] / sums["sentences"]
            self._show(record, now)
        if sums["skipped"]:
            record["skipped_steps"] = int(sums["skipped"])
            logger.warning("Skipped %d updates whose gradient was not finite.", sums["skipped"])
        if self._history:
            self._history.add(record)
        self._sums, self._written = defaultdict(float), time.monotonic()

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
