"""The one exception that the package raises on purpose, and one that it must recognise."""


class UserError(ValueError):
    """A mistake in a setting or a file. The message names the cause, so commands print it alone."""


def is_out_of_memory(error: BaseException) -> bool:
    """XLA has no class for this error, so its text decides."""
    signs = "RESOURCE_EXHAUSTED", "Out of memory"
    return isinstance(error, MemoryError) or any(sign in str(error) for sign in signs)
