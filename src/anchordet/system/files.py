"""Paths, output directories and atomic file writes."""

import json
import os
import shlex
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import FileIO
from itertools import count
from pathlib import Path
from typing import IO, Any

from anchordet.system.errors import UserError

REPLACE_TIMEOUT_SECONDS = 30


def expand_path(value: object) -> Path:
    """Convert a config value to a path, with `~` expanded."""
    return Path(str(value)).expanduser()


def format_argument(key: str, path: object) -> str:
    """Return `key=path`, quoted for a shell."""
    return f"{key}={shlex.quote(str(path))}"


def create_output_directory(requested_path: object, name: str) -> Path:
    """Create and return `requested_path`, or if it is None a new directory outputs/TIMESTAMP-`name`."""
    if requested_path is not None:
        (directory := expand_path(requested_path)).mkdir(parents=True, exist_ok=True)
        return directory
    stem = f"{time.strftime('%Y%m%d-%H%M%S')}-{name}"
    for attempt in count(1):
        with suppress(FileExistsError):
            (directory := Path("outputs", stem if attempt == 1 else f"{stem}-{attempt}")).mkdir(parents=True)
            break
    return directory


@contextmanager
def open_atomic(path: Path) -> Iterator[IO[bytes]]:
    """Yield a binary file that replaces `path` when the block succeeds. After any failure, `path` is unchanged."""
    temporary_path = path.with_name(f".{path.name}.partial")
    try:
        with open(temporary_path, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        _replace_file(temporary_path, path)
    except OSError as error:
        raise UserError(f"Could not write {path}: {error.strerror}. Any previous version is intact.") from error
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def explain_write_errors(path: Path) -> Iterator[None]:
    """Convert an OSError to a UserError that names `path`, which the error of a write (ENOSPC) does not."""
    try:
        yield
    except OSError as error:
        raise UserError(f"Could not write {path}: {error.strerror or error}.") from error


def write_all(file: FileIO, content: bytes) -> None:
    """Write `content` to an unbuffered `file`, repeating after a short write."""
    remainder = memoryview(content)
    while remainder:
        remainder = remainder[file.write(remainder) :]


def _replace_file(source: Path, destination: Path) -> None:
    """Retry for `REPLACE_TIMEOUT_SECONDS`: Windows denies the rename while another process has `destination` open."""
    for _ in range(REPLACE_TIMEOUT_SECONDS * 10):
        with suppress(PermissionError):
            return os.replace(source, destination)
        time.sleep(0.1)
    return os.replace(source, destination)


def encode_utf8(text: str) -> bytes:
    """Encode `text`, escaping the surrogates of a file name that is not valid Unicode."""
    return text.encode(errors="backslashreplace")


def write_json(path: Path, value: Any) -> None:
    """Write `value` to `path` atomically, as UTF-8 JSON."""
    with open_atomic(path) as file:
        file.write(encode_utf8(json.dumps(value, indent=1, ensure_ascii=False, allow_nan=False) + "\n"))
