"""The one exception that the package raises on purpose, and one that it must recognise."""

import re


class UserError(ValueError):
    """A mistake in a setting or a file. The message names the cause, so commands print it alone."""

    def __init__(self, message: str) -> None:
        # A message may quote a damaged file, where one word can be of any length.
        super().__init__(re.sub(r"(\S{80})\S{140,}(\S{80})", r"\1...\2", message))


def is_out_of_memory(error: BaseException) -> bool:
    """XLA has no class for this error, so its text decides."""
    signs = "RESOURCE_EXHAUSTED", "Out of memory"
    return isinstance(error, MemoryError) or any(sign in str(error) for sign in signs)
