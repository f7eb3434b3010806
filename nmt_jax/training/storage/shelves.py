"""Numbered folders that are whole or absent, on a disk or in a bucket."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from nmt_jax.buckets import BucketPath, Location
from nmt_jax.locks import confirm_leases


class DiskShelf:
    """Orbax writes under a passing name, and renames the folder at the end."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def steps(self) -> list[int]:
        return _numbered(self._folder)

    @contextlib.contextmanager
    def adding(self, step: int) -> Iterator[Path]:
        """Where to write."""
        confirm_leases(self._folder)
        self._folder.mkdir(parents=True, exist_ok=True)
        yield self._folder / str(step)

    def remove(self, step: int) -> None:
        # Under its own name, a half-deleted checkpoint would look like a damaged one.
        shutil.rmtree(self._rename(step, "deleted"))

    def tidy(self, step: int) -> None:
        for pattern in ("*.deleted", "*.orbax-checkpoint-tmp*"):
            for path in self._folder.glob(pattern):
                shutil.rmtree(path)
        for later in self.steps():
            if later > step:
                self._rename(later, "damaged")

    def _rename(self, step: int, suffix: str) -> Path:
        path = self._folder / f"{step}.{suffix}"
        shutil.rmtree(path, ignore_errors=True)
        return (self._folder / str(step)).rename(path)


class BucketShelf:
    """Nothing is renamed. A folder counts while it has one file, the last in and the first out.

    That file is one of Orbax's own, so a workdir can be copied between a disk and a bucket.
    """

    SEAL = "_CHECKPOINT_METADATA"

    def __init__(self, folder: BucketPath) -> None:
        self._folder = folder

    def steps(self) -> list[int]:
        return [x for x in _numbered(self._folder) if (self._folder / f"{x}/{self.SEAL}").exists()]

    @contextlib.contextmanager
    def adding(self, step: int) -> Iterator[Path]:
        with tempfile.TemporaryDirectory() as folder:
            yield (written := Path(folder, str(step)))
            files = filter(Path.is_file, written.rglob("*"))
            for file in sorted(files, key=lambda x: x == written / self.SEAL):
                confirm_leases(self._folder)
                (self._folder / file.relative_to(folder).as_posix()).upload(file)

    def remove(self, step: int) -> None:
        folder = self._folder / str(step)
        confirm_leases(folder)
        (folder / self.SEAL).unlink(missing_ok=True)
        for path in folder.objects():
            path.unlink(missing_ok=True)

    def tidy(self, step: int) -> None:
        kept = {x for x in self.steps() if x <= step}
        for other in set(_numbered(self._folder)) - kept:
            self.remove(other)


def shelf_at(folder: Location) -> DiskShelf | BucketShelf:
    return DiskShelf(folder) if isinstance(folder, Path) else BucketShelf(folder)


def _numbered(folder: Location) -> list[int]:
    return sorted(int(path.name) for path in folder.glob("*") if path.name.isdecimal())
