"""Kills a run again and again with SIGKILL, and checks that it ends as an undisturbed one does.

  python -m experiments.benchmarks.soak --folder=runs/soak

Kills take turns: at a random moment of training, on sight of a checkpoint being written, on sight
of a bundle being written, and during start-up. A kill counts as inside a write only if it leaves
that write's temporary file. The model must load after every kill.
"""

import itertools
import json
import multiprocessing
import random
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
from absl import flags

from experiments import process
from experiments.arguments import Arguments
from nmt_jax import UserError
from nmt_jax.bundle import Bundle
from nmt_jax.files import contents
from nmt_jax.training import RunConfig, train
from nmt_jax.training.storage.checkpoints import Checkpoints
from nmt_jax.training.storage.history import read_metrics

_WRITES = {"checkpoint": "checkpoints/*-tmp*", "bundle": "model/.*.partial"}
_LONGEST_DELAYS = {"training": 0.3, "checkpoint": 0.02, "bundle": 0.0, "start": 2.0}
_STEPS_PER_KILL = 12


def main(argv: Sequence[str]) -> None:
    arguments = Arguments(__doc__)
    arguments.add(flags.DEFINE_string, "folder", None, "A new folder for two runs.", required=True)
    arguments.add(flags.DEFINE_integer, "kills", 50, "How many.", 1)
    arguments.add(flags.DEFINE_integer, "seed", 0, "Seeds their timing.")
    given = arguments.parse(argv)
    if contents(Path(given.folder)):
        raise UserError(f"{given.folder} is not empty. Give a new folder.")
    jax.config.update("jax_platforms", "cpu")

    # Processes fork from a server that has imported everything, so that each starts quickly.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["nmt_jax.training", "tensorboardX", "matplotlib.figure"])

    def start(workdir: Path) -> Any:
        child = context.Process(target=_train, args=(workdir, _STEPS_PER_KILL * given.kills + 60))
        child.start()
        return child

    killed, whole = Path(given.folder) / "killed", Path(given.folder) / "whole"
    rng, inside = random.Random(given.seed), Counter[str]()
    for aim in itertools.islice(itertools.cycle(_LONGEST_DELAYS), given.kills):
        inside.update(_kill(start(killed), killed, aim, rng.random() * _LONGEST_DELAYS[aim]))
        Bundle.load(killed)
    for workdir in (killed, whole):
        start(workdir).join()
    identical = _outcome(killed) == _outcome(whole)
    print(json.dumps({"kills": given.kills, "inside_writes": inside, "identical": identical}))
    if not identical:
        raise SystemExit(1)


def _train(workdir: Path, steps: int) -> None:
    jax.config.update("jax_platforms", "cpu")  # Only a CPU repeats its sums exactly.
    jax.config.update("jax_compilation_cache_dir", str(workdir.parent / "compiled"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    changes = {"max_steps": steps, "checkpoint_every": 3, "eval_every": 15, "log_every": 1}
    config = RunConfig.from_recipe("quickstart").update({"train.best_by": "perplexity"})
    train(config.update({f"train.{name}": value for name, value in changes.items()}), workdir)


def _kill(child: Any, workdir: Path, aim: str, delay: float) -> list[str]:
    """Kills a run `delay` seconds after it does `aim`. Returns the writes that it was inside."""
    started = time.time()

    def is_new(pattern: str) -> bool:
        try:
            return any(path.stat().st_mtime > started for path in workdir.glob(pattern))
        except FileNotFoundError:  # The write has just ended.
            return False

    sign = _WRITES.get(aim, "checkpoints/*")
    while aim != "start" and not (is_new(sign) and (workdir / "model").exists()):
        if not child.is_alive():
            raise SystemExit(f"The run ended by itself, with status {child.exitcode}.")
        time.sleep(0.0005)
    time.sleep(delay)
    child.kill()
    child.join()
    return [name for name, pattern in _WRITES.items() if is_new(pattern)]


def _outcome(workdir: Path) -> Any:
    """The bytes of the last weights, the optimiser and the best model, and every step's loss."""
    latest = Checkpoints(workdir / "checkpoints").latest()
    assert latest is not None and (workdir / "results.json").exists()
    arrays = jax.tree.leaves((latest.state, Bundle.load(workdir).variables))
    losses = [(x["step"], x["loss"]) for x in read_metrics(workdir / "metrics.jsonl")]
    return [array.tobytes() for array in arrays], losses


if __name__ == "__main__":
    process.run(main)
