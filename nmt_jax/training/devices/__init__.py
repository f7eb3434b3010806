"""All that knows about devices and hosts."""
