"""Checks that need four devices. `test_strategies.py` runs this file in a process that has them."""

import sys
from pathlib import Path

import jax
import numpy as np

from nmt_jax.training import train
from tests.tiny import tiny_run
from tests.training.test_reinforcement import mixed_update
from tests.training.test_strategies import (
    UNEVEN,
    assert_same_update,
    epoch_totals,
    plain_update,
    update,
)

if __name__ == "__main__":
    one, four = jax.devices()[:1], jax.devices()
    assert len(four) == 4

    expected = plain_update(UNEVEN)
    assert_same_update(update(UNEVEN, devices=four), expected)  # R2
    assert_same_update(update(UNEVEN, devices=four[:2], micro_batches=2), expected)

    alone, spread = epoch_totals(one), epoch_totals(four)  # R1
    assert spread["sentences"] == 13 and spread["tokens"] == alone["tokens"]
    np.testing.assert_allclose(spread["loss"], alone["loss"], rtol=1e-5)

    (samples, expected), spread = mixed_update(devices=one), mixed_update(micro_batches=2)
    jax.tree.map(np.testing.assert_array_equal, spread[0], samples)
    assert_same_update(spread[1], expected)

    folder = Path(sys.argv[1])
    train(tiny_run(folder, {"train.max_steps": 3, "schedule.steps": 6}), folder / "four")
