"""Resolve `source=` to files, and derive the names of their output files."""

import glob
import os
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from anchordet.data.discovery.file_index import has_predictions, walk_directory
from anchordet.data.images.decoding import IMAGE_SUFFIXES
from anchordet.data.record import FileReadError
from anchordet.system.errors import UserError

STILL_IMAGE_SUFFIXES = (*IMAGE_SUFFIXES, ".gif")
VIDEO_SUFFIXES = (
    ".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".wmv", ".asf", ".flv", ".ogv",
    ".mts", ".m2ts", ".ts", ".3gp", ".3g2", ".mxf", ".vob", ".mjpeg", ".mjpg", ".h264", ".h265", ".hevc",
)  # fmt: skip
_LIVE_SOURCE_PATTERN = re.compile(r"camera:|/dev/video\d+$|(rtsps?|rtmps?|https?|srt|udp|tcp)://", re.IGNORECASE)


def is_live_source(source: object) -> bool:
    """Return whether `source` is a camera, as in `camera:0`, or a URL."""
    return isinstance(source, str) and _LIVE_SOURCE_PATTERN.match(source) is not None


def redact_url(url: str) -> str:
    """Remove the credentials, query and fragment of `url`, so that no secret reaches a message or a file."""
    return re.sub(r"(?<=://).*@|[?#].*", "", url)


def is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES


def find_files(source: Path, skipped_suffixes: Counter[str] | None = None, key: str = "source") -> list[Path]:
    """Return the sorted images and videos of `source`: a file, a directory, or a glob if no such path exists.

    Other files are counted in `skipped_suffixes`. `key` is the config key that the error for no match names.
    """
    if source.is_file():
        return [source]
    roots = [source] if source.is_dir() else map(Path, glob.glob(str(source), recursive=True))
    try:
        paths = {path for root in roots for path in ([root] if root.is_file() else _list_files(root))}
    except FileReadError as error:
        raise UserError(str(error)) from error
    files = sorted(path for path in paths if path.suffix.lower() in STILL_IMAGE_SUFFIXES or is_video(path))
    if not files:
        raise UserError(f"{key}={source} names no image or video.")
    if skipped_suffixes is not None:
        skipped_suffixes.update(path.suffix.lower() or "no suffix" for path in paths.difference(files))
    return files


def _list_files(root: Path) -> Iterator[Path]:
    for directory, subdirectories, names in walk_directory(root):
        if "drawn" in subdirectories and has_predictions(directory, names):
            subdirectories.remove("drawn")  # the output of a previous `predict`
        yield from (Path(directory, name) for name in names)


def get_output_stems(files: list[Path]) -> list[str]:
    """Return each file's path relative to their common directory. A suffix is kept only to resolve a collision."""
    paths = [Path(os.path.abspath(file)) for file in files]
    common_directory = os.path.commonpath([path.parent for path in paths]) if paths else ""
    stems: dict[str, str] = {}  # by their case-folded form, for case-insensitive file systems
    for path in paths:
        stem = str(path.relative_to(common_directory).with_suffix(""))
        while stem.casefold() in stems:
            stem += path.suffix
        stems[stem.casefold()] = stem
    return list(stems.values())
