"""What every command does to its process: logs, exit codes, and settings that help speed."""

import ctypes
import logging
import os
import platform
import signal
import sys
from collections.abc import Callable, Sequence

import jax
from tqdm import tqdm

from nmt_jax.data.cache import cache_folder
from nmt_jax.errors import UserError, is_out_of_memory

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8  # From glibc's malloc.h.


class _AboveProgressBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        tqdm.write(prefix + record.getMessage(), file=sys.stderr)


def run(main: Callable[[Sequence[str]], None]) -> None:
    """Runs a command. A user's mistake ends in one message and exit status 1."""
    logger = logging.getLogger("nmt_jax")
    logger.addHandler(_AboveProgressBar())
    logger.setLevel(logging.INFO)
    logger.propagate = False
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    _cache_compilations()
    _keep_freed_memory()
    try:
        main(sys.argv[1:])
        sys.stdout.flush()
    except BrokenPipeError:  # The reader, such as `head`, has all that it wants.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(128 + 13)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except (UserError, OSError) as error:
        sys.exit(f"Error: {error}")
    except (MemoryError, jax.errors.JaxRuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        sys.exit("Error: Out of memory. Lower --batch_size or --beam_size.")


def _cache_compilations() -> None:
    # Whoever can write to this folder can run code here, so it is the user's own.
    if jax.config.jax_compilation_cache_dir is None:  # type: ignore[attr-defined]
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)


def _keep_freed_memory() -> None:
    """On a CPU, glibc would return each step's large buffers to the kernel and fault them in."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 2**30)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        libc.mallopt(_M_ARENA_MAX, 1)
