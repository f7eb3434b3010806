"""The hardware, and the speed of large matrix products on it, which no trainer can pass."""

import re
import sys
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from experiments.benchmarks.contenders import workload as common
from nmt_jax.models.linear import matmul


def measure(work: common.Workload) -> dict[str, Any]:
    device = jax.local_devices()[0]
    size = 2048 if device.platform == "cpu" else 8192
    x = jax.random.normal(jax.random.key(0), (size, size))
    kernel, product = x.astype(jnp.dtype(work.precision)), jax.jit(matmul)
    times = [common.seconds(lambda x: product(x, kernel).block_until_ready(), x) for _ in range(12)]
    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        "device": device.platform,
        "kind": device.device_kind,
        "processor": f"{len(names)} x {names[0]}" if names else "unknown",
        "precision": work.precision,
        "peak_flops": 2 * size**3 / min(times),
        "jax": jax.__version__,
    }


if __name__ == "__main__":
    common.answer(measure, sys.argv[1:])
