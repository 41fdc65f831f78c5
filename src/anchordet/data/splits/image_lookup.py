"""Locate a run's image files by their digests, to compare them with possible duplicates."""

import os
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from anchordet.data.images.decoding import IMAGE_SUFFIXES, read_image_metadata
from anchordet.data.record import FileReadError, Record


class Locations(NamedTuple):
    directories: list[str]  # that held the run's images
    file_sizes: NDArray  # with the fields `digest` and `size`; empty for format 2


def get_file_size(path: str | None) -> int:
    """Return the size in bytes, modulo 2 ** 32, or 0 if `path` is not a regular file."""
    return os.path.getsize(path) % 2**32 if path and os.path.isfile(path) else 0


def locate_images(digests: Collection[bytes], locations: Locations) -> dict[bytes, Record]:
    """Return an unlabelled record for each of `digests` whose file is under `locations.directories`.

    If `locations` has the file sizes of all `digests`, files of other sizes are not decoded.
    """
    is_requested = np.isin(locations.file_sizes["digest"], np.array(list(map(int.from_bytes, digests)), np.uint64))
    expected_sizes = set(locations.file_sizes["size"][is_requested].tolist())
    has_all_sizes = len(np.unique(locations.file_sizes["digest"][is_requested])) == len(digests)
    records: dict[bytes, Record] = {}
    for path in _list_images(locations.directories) if digests else ():
        if (size := get_file_size(path)) and (size in expected_sizes or not has_all_sizes):
            with suppress(FileReadError):
                if (image := read_image_metadata(path)).digest in digests:
                    records[image.digest] = Record(
                        path,
                        path,
                        path,
                        image.digest,
                        image.size[0],
                        image.size[1],
                        (),
                        np.zeros((0, 4), np.float32),
                        np.zeros(0, np.uint8),
                        image.thumbnail,
                    )
        if len(records) == len(digests):
            break
    return records


def _list_images(roots: Iterable[str]) -> Iterator[str]:
    """Walk `roots`, following symbolic links. A root that is a label file stands for its directory."""
    visited = set()
    for root in roots:
        top = os.path.dirname(root) if os.path.isfile(root) else root
        for directory, subdirectories, names in os.walk(top, followlinks=True):
            if (real_path := os.path.realpath(directory)) in visited:
                subdirectories.clear()
                continue
            visited.add(real_path)
            yield from (os.path.join(directory, name) for name in names if name.lower().endswith(IMAGE_SUFFIXES))
