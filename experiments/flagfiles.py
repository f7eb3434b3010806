"""Flagfiles. Unlike absl's reader, this one allows a byte order mark, comments and quotes."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from nmt_jax.data.text import read_lines
from nmt_jax.errors import UserError


def expand(arguments: Sequence[str], parents: tuple[Path, ...] = ()) -> Iterator[str]:
    """Puts each flagfile's lines in its place. A nested one may be beside its parent."""
    remaining = iter(arguments)
    for argument in remaining:
        name, equals, value = argument.partition("=")
        if name not in ("--flagfile", "-flagfile"):
            yield argument
            continue
        value = value if equals else next(remaining, "")
        if not value:
            raise UserError("--flagfile needs a file.")
        path = Path(value)
        if parents and os.path.exists(parents[-1].parent / path):  # noqa: PTH110 (it never raises)
            path = parents[-1].parent / path
        if path.resolve() in map(Path.resolve, parents):
            raise UserError(f"The flagfile {path} includes itself.")
        yield from expand(list(_read(path)), (*parents, path))


def _read(path: Path) -> Iterator[str]:
    for number, line in enumerate(read_lines(path, advice="Save it as UTF-8."), start=1):
        flag = re.sub(r"(^|\s)#.*|^\s*//.*", "", line).strip()
        if re.fullmatch(r"--?\w[\w.-]*(=.*)?", flag):
            yield re.sub(r"^([^=]*=)([\"'])(.*)\2$", r"\1\3", flag)  # A shell would drop them.
        elif flag:
            raise UserError(f"Line {number} of {path} should read --name=value, not {flag[:80]!r}.")
