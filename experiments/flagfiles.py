"""Flagfiles. A line is split as a shell would, except that a backslash is kept inside a value.

A line with one flag whose value does not begin with a quote has that value as it stands, with its
spaces and quotes, up to a comment.
"""

import contextlib
import re
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from nmt_jax.buckets import Location
from nmt_jax.data.text import clean_line, stream_raw_lines
from nmt_jax.errors import UserError
from nmt_jax.files import locate

_FLAG = re.compile(r"--?\w[\w.-]*(=.*)?", re.DOTALL)
_QUOTED = re.compile(r"(--?\w[\w.-]*=)([\"'])")
_COMMENT = re.compile(r"(^|\s)#|$")
_MOST_LINES_IN_A_VALUE, _MOST_HASHES_IN_A_LINE = 20, 20


def expand(
    arguments: Sequence[str], parents: tuple[Location, ...] = ()
) -> Iterator[tuple[str, Location | None]]:
    """Each argument with the flagfile that it is from. A nested one may be beside its parent."""
    remaining = iter(arguments)
    for argument in remaining:
        name, equals, value = argument.partition("=")
        if name not in ("--flagfile", "-flagfile"):
            yield argument, parents[-1] if parents else None
            continue
        value = value if equals else next(remaining, "")
        if not value:
            raise UserError("--flagfile needs a file.")
        path = locate(value)
        if parents and isinstance(path, Path) and not path.is_absolute():
            with contextlib.suppress(OSError):
                path = beside if (beside := parents[-1].parent / value).exists() else path
        if path.resolve() in (parent.resolve() for parent in parents):
            raise UserError(f"The flagfile {path} includes itself.")
        yield f"--flagfile={path}", None  # So that the command knows it for an input.
        yield from expand(list(_read(path)), (*parents, path))


def _read(path: Location) -> Iterator[str]:
    lines, number = list(stream_raw_lines(path, "utf-8", advice="Save it as UTF-8.")), 0
    while number < len(lines):
        if written := _as_written(lines[number : number + _MOST_LINES_IN_A_VALUE]):
            yield written
            number += 1 + written.count("\n")
            continue
        number += 1
        for flag in _flags(clean_line(lines[number - 1]).strip()):
            if not _FLAG.fullmatch(flag):
                raise UserError(
                    f"Line {number} of {path} should read --name=value, not {flag[:80]!r}."
                )
            yield flag


def _as_written(lines: list[str]) -> str | None:
    """The flag that starts here, if it is just as a run writes it. Its value may hold anything."""
    if start := _QUOTED.match(lines[0]):
        for count in range(1, len(lines) + 1):
            text = "".join(lines[:count]).removesuffix("\n").removesuffix("\r")
            for flag in _split(text)[:1]:
                if start[1] + shlex.quote(flag.removeprefix(start[1])) == text:
                    return flag
    return None


def _flags(line: str) -> list[str]:
    cuts = [found.start() for found in _COMMENT.finditer(line)][:_MOST_HASHES_IN_A_LINE]
    texts = [line[:cut].strip().removesuffix("\\").strip() for cut in cuts]
    if not texts[0] or line.startswith("//"):
        return []
    words = next(filter(None, map(_split, texts)), [])  # A hash inside quotes starts no comment.
    if len(words) > 1 and all(map(_FLAG.fullmatch, words)):
        return words
    if any(word.startswith("--") for word in words[1:]) and not _QUOTED.match(line):
        return words  # Such as `--a=b --c d`, which the caller refuses.
    quoted_hash = not _split(texts[0]) and '"' in texts[0]
    if len(words) == 1 and (_QUOTED.match(line) or quoted_hash):
        return words
    return [re.sub(r"^([^=]*=)([\"'])(.*)\2$", r"\1\3", texts[0])]


def _split(text: str) -> list[str]:
    """Nothing if a quote is left open."""
    lexer = shlex.shlex(text, posix=True)
    lexer.whitespace_split, lexer.commenters, lexer.escape = True, "", ""
    try:
        return list(lexer)
    except ValueError:
        return []
