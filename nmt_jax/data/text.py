"""Lines of text from files. Only a line feed ends a line."""

import contextlib
import io
import itertools
import re
import sys
from collections.abc import Iterable, Iterator
from typing import IO

from nmt_jax.errors import UserError
from nmt_jax.files import PathLike, compressed, compression_of, local_path

STANDARD_STREAM = "-"
MAX_CHARACTERS = 1_000_000  # In a line, with its ending.
_ADVICE = "Name its encoding with --encoding."

_BREAKS = re.compile("[\n\r\v\f\x1c-\x1e\x85\u2028\u2029]")  # Where `str.splitlines` splits.


def clean_line(line: str) -> str:
    """The line without its ending, byte order marks, or anything another reader would split at."""
    return _BREAKS.sub(" ", line.rstrip("\r\n")).replace("\ufeff", "")


def stream_lines(
    path: PathLike, encoding: str = "utf-8", *, advice: str = _ADVICE
) -> Iterator[str]:
    """The clean lines of a file, which may be compressed, or of standard input for `-`."""
    return map(clean_line, stream_raw_lines(path, encoding, advice=advice))


def stream_raw_lines(path: PathLike, encoding: str, *, advice: str) -> Iterator[str]:
    """The same lines as they are, with their endings."""
    name = _name(path)
    with open_binary(path) as binary:
        try:
            text = io.TextIOWrapper(binary, encoding=encoding, newline="\n")
        except (LookupError, ValueError):
            raise UserError(f"There is no text encoding called {encoding!r}.") from None
        try:
            lines = iter(lambda: text.readline(MAX_CHARACTERS + 1), "")
            for number, line in enumerate(_ended_by_line_feeds(lines, name), start=1):
                if "\0" in line:
                    raise UserError(f"{name} holds NUL bytes, as UTF-16 does. {advice}")
                if len(line) > MAX_CHARACTERS:
                    raise UserError(
                        f"Line {number} of {name} has more than {MAX_CHARACTERS:,} characters. "
                        "Put each sentence on its own line, ended by a line feed."
                    )
                if line != "\ufeff":  # An empty file that was saved with a byte order mark.
                    yield line
        except UnicodeError:
            raise UserError(f"{name} is not {encoding} text. {advice}") from None
        finally:
            text.detach()


def read_lines(path: PathLike, encoding: str = "utf-8", *, advice: str = _ADVICE) -> list[str]:
    """All that `stream_lines` gives."""
    return list(stream_lines(path, encoding, advice=advice))


@contextlib.contextmanager
def open_binary(path: PathLike) -> Iterator[IO[bytes]]:
    """A user's file, decompressed as its suffix says. A failure to read it names the cause."""
    kind = compression_of(path)
    try:
        if path == STANDARD_STREAM:
            yield sys.stdin.buffer
        else:
            with local_path(path).open("rb") as file, compressed(file, path, "rb") as content:
                yield content
    except (UserError, MemoryError):
        raise
    except Exception as error:  # Each decompressor has errors of its own.
        if isinstance(error, OSError) and error.strerror:
            raise UserError(f"Cannot read {_name(path)}: {error.strerror}.") from None
        if kind:
            raise UserError(f"{path} is not a whole {kind} file: {error}.") from None
        raise


def _name(path: PathLike) -> str:
    return "standard input" if path == STANDARD_STREAM else str(path)


def _ended_by_line_feeds(lines: Iterator[str], name: str) -> Iterable[str]:
    """Refuses a text whose only line has carriage returns inside it."""
    start = list(itertools.islice(lines, 1))
    if start and "\r" in start[0].rstrip():
        for line in lines if start[0].endswith("\n") else ():
            start.append(line)
            if line.strip():
                return itertools.chain(start, lines)
        raise UserError(f"{name} ends its lines with carriage returns. Save it with line feeds.")
    return itertools.chain(start, lines)
