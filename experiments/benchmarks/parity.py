"""Compares each wiring on the default device with float32 on the CPU, and prints JSON."""

import json
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from experiments import process
from nmt_jax.data import Batch, make_batch
from nmt_jax.decoding import DecodeConfig
from nmt_jax.inference import Inference
from nmt_jax.models import Model, ModelConfig, build_model, initialize, weight_roles
from nmt_jax.models.protocol import Variables
from nmt_jax.training import MaximumLikelihood
from nmt_jax.training.devices.data_parallel import DataParallel
from nmt_jax.training.updates.optimizers import Optimizer, OptimizerConfig

WIRINGS = "cs224n", "gnmt", "gnmt_v2", "rnmt_plus"
# TF32 would give about 1e-3, so the first also shows that float32 is float32.
TOLERANCES = {"float32": 5e-5, "bfloat16": 5e-2}
_VOCAB, _ROWS, _WIDTH = 200, 16, 16  # The width is two trips of an accelerator's loop.


def compare(architecture: str) -> dict[str, dict[str, float]]:
    """For each precision, the relative error of the gradient, of scores and of the search's."""
    sizes = {"embed_size": 64, "hidden_size": 64, "layers": 2}
    model = build_model(
        ModelConfig().update(sizes | {"architecture": architecture}), _VOCAB, _VOCAB
    )
    variables, rng = jax.device_get(initialize(model, jax.random.key(0))), np.random.default_rng(0)
    sides = [
        [rng.integers(4, _VOCAB, n).tolist() for n in rng.integers(1, _WIDTH, _ROWS)]
        for _ in range(2)
    ]
    expected = _results(model, variables, sides, "float32", jax.devices("cpu")[:1])
    errors = {}
    for precision in TOLERANCES:
        found = _results(model, variables, sides, precision, jax.local_devices())
        errors[precision] = {
            name: float(optax.tree.norm(optax.tree.sub(found[name], x)) / optax.tree.norm(x))
            for name, x in expected.items()
        }
    return errors


def _results(
    model: Model, variables: Variables, sides: Any, precision: str, devices: Sequence[Any]
) -> dict[str, Any]:
    dtype, batch = jnp.dtype(precision), make_batch(sides[0], sides[1], _ROWS, (_WIDTH, _WIDTH))
    config = DecodeConfig(precision=precision, max_length=4, length_penalty=0, coverage_penalty=0)
    inference = Inference([model], [variables], (), devices)
    searched = dict(inference.search(sides[0], range(_ROWS), config, 1, False))
    return {
        "gradient": _gradient(model.clone(dtype=dtype), variables, batch, devices),
        "scores": inference.score(sides[0], sides[1], config),
        "search": np.array([searched[i].scores[0] for i in range(_ROWS)]),
    }


def _gradient(model: Model, variables: Variables, batch: Batch, devices: Sequence[Any]) -> Any:
    """As `train` takes it: one step of plain SGD, so large that the weights' rounding is lost."""
    optimizer = Optimizer(OptimizerConfig(kind="sgd", clip_norm=None), weight_roles(model))
    strategy = DataParallel(
        MaximumLikelihood(model), optimizer, seed=0, dtype=model.dtype, devices=devices
    )
    state, _ = strategy.step(strategy.start(variables), batch, 0, 1e4, sgd=True)
    return jax.tree.map(np.subtract, variables, strategy.fetch(state.variables))


def main(argv: Sequence[str]) -> None:
    device = jax.local_devices()[0]
    machine = {"platform": device.platform, "kind": device.device_kind, "jax": jax.__version__}
    errors = {name: compare(name) for name in argv or WIRINGS}
    print(json.dumps(machine | {"count": jax.local_device_count(), "errors": errors}))


if __name__ == "__main__":
    process.run(main)
