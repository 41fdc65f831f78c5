"""Exclusive access to a command's output directory."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from anchordet.system.errors import UserError
from anchordet.system.files import create_output_directory


def acquire_lock(path: Path, conflict_message: str) -> AbstractContextManager[object]:
    """Lock the file `path` until the returned context exits. If it is locked already, raise UserError."""
    try:
        return FileLock(path).acquire(blocking=False)
    except Timeout:
        raise UserError(f"{conflict_message}. Choose another output_dir=") from None


@contextmanager
def lock_output_directory(requested_path: object, command: str) -> Iterator[Path]:
    """Yield `requested_path`, or a new directory if it is None, locked against a concurrent run of `command`."""
    directory = create_output_directory(requested_path, command)
    with acquire_lock(directory / f".{command}.lock", f"Another {command} is writing to {directory}"):
        yield directory
