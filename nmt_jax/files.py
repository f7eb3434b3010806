"""Writing files so that a crash or a mistake loses nothing."""

import contextlib
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

from nmt_jax.errors import UserError

PathLike = str | os.PathLike[str]


def local_path(path: PathLike) -> Path:
    """The path with `~` expanded. A URL is refused, where `Path` would make it a folder name."""
    if "\0" in str(path):
        raise UserError(f"{str(path)!r} is not a path: it holds a NUL.")
    if "://" in str(path):
        raise UserError(f"{path} is a URL. Download it, or mount the bucket and give that path.")
    return Path(os.path.expanduser(path))  # noqa: PTH111 (pathlib's raises on a name like ~draft)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` once it is whole. Readers see the old or the new."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """A folder that appears at `path`, where nothing is yet, once its files are on the disk."""
    partial = path.with_name(f".{path.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        yield partial
        for written in partial.iterdir():
            with written.open("ab") as file:
                os.fsync(file.fileno())
        partial.rename(path)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def write_lines(path: Path, lines: Iterable[str]) -> None:
    with replacing(path) as file:
        file.writelines(f"{line}\n".encode() for line in lines)


def contents(folder: Path) -> list[Path]:
    """What is in a folder, apart from hidden files. A folder that does not exist is empty."""
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file, where a folder is needed.")
    return sorted(folder.glob("[!.]*"))
