"""Writing files so that a crash or a mistake loses nothing."""

import contextlib
import os
import re
import shutil
import tarfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

import filelock

from nmt_jax.errors import UserError

PathLike = str | os.PathLike[str]

_ARCHIVE = re.compile(
    r"\.(zip|7z|rar|tar\.(gz|bz2|xz|zst)|t[gx]z|tbz2?|xlsx?|ods|docx)$", re.IGNORECASE
)


def local_path(path: PathLike) -> Path:
    """The path with `~` expanded. A URL is refused, where `Path` would make it a folder name."""
    if "\0" in str(path):
        raise UserError(f"{str(path)!r} is not a path: it holds a NUL.")
    if "://" in str(path):
        raise UserError(f"{path} is a URL. Download it, or mount the bucket and give that path.")
    return Path(os.path.expanduser(path))  # noqa: PTH111 (pathlib's raises on a name like ~draft)


def compression_of(path: PathLike) -> str | None:
    """By the suffix: gzip, bz2, xz or zstd. An archive holds files, not text, and is refused."""
    from fsspec.utils import infer_compression

    # A corpus's target is often called train.tar, so there the content decides.
    is_tar = str(path).endswith(".tar") and os.path.isfile(path) and tarfile.is_tarfile(path)  # noqa: PTH113
    if is_tar or _ARCHIVE.search(str(path)):
        raise UserError(
            f"{path} is an archive, not a text file. Unpack or export the text, "
            "which may then be compressed as .gz, .bz2, .xz or .zst."
        )
    return infer_compression(str(path))


def compressed(
    file: IO[bytes], path: PathLike, mode: str
) -> contextlib.AbstractContextManager[IO[bytes]]:
    """`file` through the compression that `path` names, if any. Leaving keeps `file` open."""
    from fsspec.compression import compr

    kind = compression_of(path)
    return compr[kind](file, mode=mode) if kind else contextlib.nullcontext(file)


@contextlib.contextmanager
def sole_writer(path: Path) -> Iterator[None]:
    """Refuses a second process that would write `path`. The claim ends with its process."""
    claim = path.with_name(f".{path.name}.writing")
    try:
        lock = filelock.FileLock(claim, blocking=False).acquire()
    except filelock.Timeout:
        raise UserError(f"Another process is writing {path}.") from None
    with lock:
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                claim.unlink()


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` once it is whole. Readers see the old or the new.

    It keeps the old one's permissions, and where that is allowed, its owner and other attributes.
    """
    partial = path.with_name(f".{path.name}.partial")
    try:
        partial.unlink(missing_ok=True)  # A killed writer's may be read-only.
        with partial.open("wb") as file:
            if path.exists():
                _copy_attributes(path, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _copy_attributes(old: Path, new: Path) -> None:
    status = old.stat()
    for owner in (status.st_uid, -1):  # Only root may give a file away, but a member sets a group.
        with contextlib.suppress(OSError, AttributeError):
            os.chown(new, owner, status.st_gid)
    with contextlib.suppress(OSError):  # Mounted buckets have no attributes.
        shutil.copystat(old, new)
        os.utime(new)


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
