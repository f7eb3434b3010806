"""The one exception that the package raises on purpose."""


class UserError(ValueError):
    """A mistake in a setting or a file. The message names the cause, so commands print it alone."""
