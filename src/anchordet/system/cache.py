"""The per-user cache directory, which holds the demo dataset and downloads."""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path


def get_cached_directory(name: str, populate: Callable[[Path], None]) -> Path:
    """Return the cache's subdirectory `name`. On a miss, `populate(directory)` fills it, and it appears atomically."""
    directory = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "anchordet", name)
    if not directory.is_dir():
        directory.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=directory.parent, prefix=".partial-") as temporary_directory:
            (staging_directory := Path(temporary_directory, name)).mkdir()
            populate(staging_directory)
            try:
                staging_directory.rename(directory)
            except OSError:
                if not directory.is_dir():  # otherwise a concurrent process created it
                    raise
    return directory
