"""Checks this machine's GPU or TPU, or else its CPU, and prints a report to paste.

  make accelerator-check

It needs no download. Each part has a process of its own, since a TPU has one owner at a time.
"""

import importlib.util
import json
import logging
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from experiments import process
from experiments.arguments import Arguments
from experiments.benchmarks.parity import TOLERANCES
from nmt_jax.training.storage.history import read_metrics

logger = logging.getLogger("nmt_jax")

_STOP, _LEAST_BLEU = 200, 80  # The quickstart has 400 steps.
_MOST_DRIFT = 0.1  # Of the loss. An accelerator adds in any order, so no two runs are the same.
_SHRUNK = "--size=128 --layers=2 --vocab_size=4000 --batch_tokens=2048 --buckets=1 --steps=10"

Line = tuple[str, str, bool]  # What was checked, what was found, and whether it passed.


def main(argv: Sequence[str]) -> None:
    Arguments(__doc__).parse(argv)
    started, lines, heading, table = time.monotonic(), list[Line](), "The device is unknown.", ""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        try:
            parity = json.loads(_run(folder, "benchmarks.parity"))
            heading = "{count} x {kind} ({platform}), with JAX {jax}.".format(**parity)
            lines += parity_lines(parity)
            lines += _training_lines(folder, 0 if parity["platform"] == "cpu" else _MOST_DRIFT)
            table = _benchmark(folder, parity["platform"])
        except subprocess.CalledProcessError as error:
            lines.append((error.cmd[2], f"Exit status {error.returncode}", False))
    print(f"## Accelerator check\n\n{heading} It took {time.monotonic() - started:.0f} s.\n")
    print("| Check | Found | Result |\n|---|---|---|")
    for check, found, passed in lines:
        print(f"| {check} | {found} | {'passed' if passed else 'FAILED'} |")
    print(f"\n{table}")
    if not all(passed for _, _, passed in lines):
        sys.exit(1)


def parity_lines(parity: dict[str, Any]) -> Iterator[Line]:
    for wiring, precisions in parity["errors"].items():
        for precision, errors in precisions.items():
            found = ", ".join(f"{name} {error:.0e}" for name, error in errors.items())
            passed = all(error <= TOLERANCES[precision] for error in errors.values())
            yield f"`{wiring}` in {precision}, against the CPU's float32", found, passed


def _training_lines(folder: Path, most_drift: float) -> Iterator[Line]:
    def train(name: str, *flags: str) -> tuple[dict[int, float], float]:
        recipe = "--recipe=quickstart", "--schedule.steps=400", "--train.score_test=false"
        _run(folder, "train", *recipe, f"--workdir={folder / name}", *flags)
        losses = {x["step"]: x["loss"] for x in read_metrics(folder / name / "metrics.jsonl")}
        return losses, json.loads((folder / name / "results.json").read_bytes())["dev"]["bleu"]

    expected, bleu = train("whole")
    yield "The quickstart learns", f"Dev BLEU {bleu:.1f}", bleu >= _LEAST_BLEU
    train("resumed", f"--train.max_steps={_STOP}")
    losses, bleu = train("resumed")
    error = max(abs(losses[step] / loss - 1) for step, loss in expected.items())
    found = f"Dev BLEU {bleu:.1f}, and losses differ by at most {error:.1%}"
    yield f"Resumed at step {_STOP}", found, bleu >= _LEAST_BLEU and error <= most_drift


def _benchmark(folder: Path, platform: str) -> str:
    flags, notes = ["--preset=gpu", "--rounds=1"], []
    if platform == "cpu":
        flags += [*_SHRUNK.split(), "--sentences=64", "--precision=float32"]
        notes.append(f"On a CPU the benchmark is shrunk: `{_SHRUNK}`.")
    if platform == "tpu" or not importlib.util.find_spec("torch"):
        flags.append("--contenders=gnmt_v2")
        notes.append("There is no baseline. It needs PyTorch, and a GPU or a CPU.")
    *table, last = _run(folder, "benchmark", *flags).splitlines()
    ours, *baselines = json.loads(last)["contenders"].values()
    for theirs in baselines:
        training, search = (
            ours[x] / theirs[x] for x in ("tokens_per_second", "sentences_per_second")
        )
        notes.append(
            f"Our speed is {training:.2f} times PyTorch's in training, and {search:.2f} in search."
        )
    return "\n".join(table + notes)


def _run(folder: Path, command: str, *flags: str) -> str:
    logger.info("Running %s %s", command, " ".join(flags))
    line = [sys.executable, "-m", f"experiments.{command}", *flags]
    environment = os.environ | {"XDG_CACHE_HOME": str(folder / "cache")}
    return subprocess.run(
        line, env=environment, stdout=subprocess.PIPE, text=True, check=True
    ).stdout


if __name__ == "__main__":
    process.run(main)
