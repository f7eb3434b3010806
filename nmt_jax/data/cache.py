"""Work on a corpus that is done once, and found again by what it was made from."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import filelock

from nmt_jax.files import PathLike, local_path, new_folder, write_lines

_VERSION = 1  # Raise it when the same key would give other files, as when line cleaning changes.
_MANIFEST = "sizes.json"


def cache_folder() -> Path:
    """The package's folder in the user's cache."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "nmt_jax"


class Cache:
    """A folder of entries, each whole or absent. Any number of processes may share it."""

    def __init__(self, folder: PathLike | None = None) -> None:
        self._folder = local_path(folder) if folder else cache_folder() / "corpora"

    def entry(self, kind: str, key: Any, build: Callable[[Path], object]) -> Path:
        """The folder that `build` fills, once for each `key`, which JSON must be able to hold."""
        name = hashlib.sha256(json.dumps([_VERSION, key]).encode()).hexdigest()[:32]
        path = self._folder / f"{kind}-{name}"
        if not _is_whole(path):
            self._folder.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(self._folder / f".{path.name}.lock"):
                if not _is_whole(path):  # Another process may have built it meanwhile.
                    shutil.rmtree(path, ignore_errors=True)
                    with new_folder(path) as partial:
                        build(partial)
                        write_lines(partial / _MANIFEST, [_sizes(partial)])
        return path


def _sizes(entry: Path) -> str:
    files = sorted(set(entry.iterdir()) - {entry / _MANIFEST})
    return json.dumps({path.name: path.stat().st_size for path in files})


def _is_whole(entry: Path) -> bool:
    """Clusters purge old files from scratch space one by one, so a name alone proves nothing."""
    manifest = entry / _MANIFEST
    return manifest.exists() and manifest.read_bytes() == f"{_sizes(entry)}\n".encode()
