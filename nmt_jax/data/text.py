"""Lines of text from files. Only a line feed ends a line."""

import contextlib
import gzip
import io
import re
import sys
import zlib
from collections.abc import Iterator
from typing import IO, Any

from nmt_jax.errors import UserError
from nmt_jax.files import PathLike, local_path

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
    """The clean lines of a file, of a `.gz` file, or of standard input for `-`."""
    name = "standard input" if path == STANDARD_STREAM else str(path)
    try:
        with _open(path) as binary:
            text = io.TextIOWrapper(binary, encoding=encoding, newline="\n")
            try:
                lines = iter(lambda: text.readline(MAX_CHARACTERS + 1), "")
                for number, line in enumerate(lines, start=1):
                    if "\0" in line:
                        raise UserError(f"{name} holds NUL bytes, as UTF-16 does. {advice}")
                    _check_ending(line, number, name)
                    if line != "\ufeff":  # An empty file that was saved with a byte order mark.
                        yield clean_line(line)
            finally:
                text.detach()
    except UnicodeError:
        raise UserError(f"{name} is not {encoding} text. {advice}") from None
    except LookupError:
        raise UserError(f"There is no text encoding called {encoding!r}.") from None
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise UserError(f"{name} is not a whole gzip file: {error}.") from None
    except OSError as error:
        raise UserError(f"Cannot read {name}: {error.strerror}.") from None


def read_lines(path: PathLike, encoding: str = "utf-8", *, advice: str = _ADVICE) -> list[str]:
    """All that `stream_lines` gives."""
    return list(stream_lines(path, encoding, advice=advice))


def _check_ending(line: str, number: int, name: str) -> None:
    if number == 1 and not line.endswith("\n") and "\r" in line.rstrip():
        raise UserError(f"{name} ends its lines with carriage returns. Save it with line feeds.")
    if len(line) > MAX_CHARACTERS:
        raise UserError(
            f"Line {number} of {name} has more than {MAX_CHARACTERS:,} characters. "
            "Put each sentence on its own line, ended by a line feed."
        )


def _open(path: PathLike) -> contextlib.AbstractContextManager[IO[bytes] | Any]:
    if path == STANDARD_STREAM:
        return contextlib.nullcontext(sys.stdin.buffer)
    file = local_path(path)
    return gzip.open(file) if file.suffix == ".gz" else file.open("rb")
