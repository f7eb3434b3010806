"""The flags that join several hosts into one run."""

import logging
import re
from typing import Any

import jax
from absl import flags

from experiments.arguments import Arguments
from nmt_jax import UserError

_SHUTDOWN_SECONDS = 30  # How long a host that has failed waits for the others.


def add_flags(arguments: Arguments) -> None:
    add, text, number = arguments.add, flags.DEFINE_string, flags.DEFINE_integer
    add(text, "coordinator_address", None, "HOST:PORT of process 0, to train on several hosts.")
    add(number, "num_processes", None, "How many processes take part.", 1)
    add(number, "process_id", None, "This one's number, from 0.", 0)
    add(text, "coordinator_bind_address", None, "Where process 0 listens. Unset: its address.")
    detect_help = "Let JAX find those, on a TPU pod or under Slurm, Open MPI or Kubernetes."
    add(flags.DEFINE_bool, "detect_cluster", False, detect_help)


def join(given: Any) -> None:
    """Connects to the other hosts, if the flags name any. Only process 0 then logs progress."""
    address, count, number = given.coordinator_address, given.num_processes, given.process_id
    if not given.detect_cluster:
        if (address, count, number) == (None, None, None):
            return
        if None in (address, count, number) or number >= count:
            raise UserError(
                "Give --coordinator_address, --num_processes and a --process_id below that "
                "number, or give --detect_cluster."
            )
    for text in filter(None, (address, given.coordinator_bind_address)):
        if not re.fullmatch(r"\S+:\d{1,5}", text):
            raise UserError(f"An address reads HOST:PORT, not {text!r}.")
    jax.config.update("jax_enable_preemption_service", False)  # It would take over SIGTERM.
    try:
        jax.distributed.initialize(
            address,
            count,
            number,
            cluster_detection_method=None if given.detect_cluster else "deactivate",
            coordinator_bind_address=given.coordinator_bind_address or address,
            shutdown_timeout_seconds=_SHUTDOWN_SECONDS,
        )
    except (ValueError, RuntimeError) as error:
        raise UserError(f"Cannot join the other hosts: {error}") from None
    if jax.process_index() > 0:
        logging.getLogger("nmt_jax").setLevel(logging.ERROR)
