"""Extract a dataset's zip or tar archive into the cache, within fixed limits."""

import hashlib
import lzma
import os
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Iterable
from pathlib import Path, PureWindowsPath

from anchordet.system.cache import get_cached_directory
from anchordet.system.console import log_info
from anchordet.system.errors import UserError

ARCHIVE_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
MAX_MEMBERS = 2_000_000
MAX_COMPRESSION_RATIO = 100
RATIO_EXEMPT_BYTES = 1 << 30  # content of up to this size may have any compression ratio
# zipfile raises RuntimeError for an encrypted member and for an unsupported compression method.
_READ_ERRORS = (OSError, EOFError, ValueError, RuntimeError, zipfile.BadZipFile, tarfile.TarError)


def is_archive(path: Path) -> bool:
    return path.name.lower().endswith(ARCHIVE_SUFFIXES) and path.is_file()


def extract_archive(archive: Path) -> Path:
    """Return the cached directory with the content of `archive`. The cache key is a digest of its name and bytes."""
    suffix = next(suffix for suffix in ARCHIVE_SUFFIXES if archive.name.lower().endswith(suffix))
    name = archive.name[: -len(suffix)].strip(".") or "archive"

    def extract_into(cache_directory: Path) -> None:
        log_info(f"Extracting {archive}")
        (destination := cache_directory / name).mkdir()
        (_extract_zip if suffix == ".zip" else _extract_tar)(archive, destination)

    try:
        with open(archive, "rb") as file:
            digest = hashlib.file_digest(file, lambda: hashlib.sha256(os.fsencode(name))).hexdigest()
        return get_cached_directory(f"extracted-{digest[:24]}", extract_into) / name
    except (*_READ_ERRORS, zlib.error, lzma.LZMAError) as error:
        cause = "its file names are not UTF-8" if isinstance(error, UnicodeDecodeError) else error
        raise UserError(
            f"Could not extract {archive}: {cause}. "
            "If you trust it, extract it yourself and name the directory with data.root="
        ) from error


def _extract_zip(archive: Path, destination: Path) -> None:
    """zipfile creates no links, and reads no more of a member than its declared size."""
    with zipfile.ZipFile(archive, metadata_encoding="utf-8") as reader:
        members = reader.infolist()
        _validate_members(((member.filename, member.file_size) for member in members), archive, destination)
        for member in members:
            member.filename = member.filename.replace("\\", "/")  # as some Windows tools write separators
            reader.extract(member, destination)


def _extract_tar(archive: Path, destination: Path) -> None:
    with tarfile.open(archive) as reader:
        _validate_members(((member.name, member.size) for member in reader), archive, destination)
        if special_member := next((member for member in reader if not (member.isfile() or member.isdir())), None):
            raise ValueError(f"'{special_member.name}' is a link or a device")
        reader.extractall(destination, filter="data")


def _validate_members(members: Iterable[tuple[str, int]], archive: Path, destination: Path) -> None:
    """Raise ValueError, before anything is written, if the (name, size) of the `members` are unsafe."""
    max_bytes = max(RATIO_EXEMPT_BYTES, MAX_COMPRESSION_RATIO * archive.stat().st_size)
    free_bytes = shutil.disk_usage(destination).free
    total_bytes = 0
    for member_count, (name, size) in enumerate(members, 1):
        total_bytes += size
        if (path := PureWindowsPath(name)).anchor or ".." in path.parts:
            raise ValueError(f"'{name}' would be written outside the destination directory")
        if member_count > MAX_MEMBERS:
            raise ValueError(f"it has over {MAX_MEMBERS:,} files")
        if total_bytes > max_bytes:
            raise ValueError(f"it expands to over {MAX_COMPRESSION_RATIO} times its size")
        if total_bytes > free_bytes:
            raise ValueError(f"it needs more than the {free_bytes >> 20:,} MiB that are free in the cache directory")
