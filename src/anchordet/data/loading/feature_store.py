"""Precomputed feature maps of a frozen backbone, an auxiliary backbone or a teacher."""

import shutil
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import IO, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from anchordet.system.errors import UserError

MAX_VIEW_BYTES = 4 << 30  # augmented views do not grow one machine's stores beyond this
type FeatureKind = Literal["backbone", "auxiliary", "teacher"]


class FeatureKey(NamedTuple):
    kind: FeatureKind
    image_index: int
    view_index: int = 0  # 0 is the image itself; the others are augmented
    source_box: tuple[float, ...] = (0, 0, 1, 1)  # the region of the image that the view shows, in fractions of it


class FeatureStore:
    """float16 maps in a memory-mapped temporary file, so the page cache keeps in memory as much as fits.

    The file has no name and is deleted with the store, so it is never stale.

    Args:
        directory: Where the file is created, on the first write.
        process_count: The number of processes that each keep such a store on this disk.
    """

    def __init__(self, directory: Path, process_count: int = 1) -> None:
        self.directory = directory
        self.process_count = process_count
        self.keys: defaultdict[FeatureKind, list[FeatureKey]] = defaultdict(list)  # in the order of writing
        self._locations: dict[FeatureKey, list[tuple[int, torch.Size]]] = {}  # each map's offset and shape
        self._values: Tensor | None = None

    @cached_property
    def _file(self) -> IO[bytes]:
        self.directory.mkdir(parents=True, exist_ok=True)
        return tempfile.TemporaryFile(dir=self.directory)

    def check_capacity(self, maps: Sequence[Tensor], image_count: int) -> int:
        """Return how many views like `maps` to store at most for each of `image_count` images.

        Raises:
            UserError: If the disk has no room for one.
        """
        self._file.flush()
        required_bytes = self.process_count * image_count * 2 * sum(features.numel() for features in maps)
        free_bytes = shutil.disk_usage(self.directory).free
        if required_bytes > 0.9 * free_bytes:
            raise UserError(
                f"The features need {required_bytes / 1e9:.1f} GB in {self.directory}, which has "
                f"{free_bytes / 1e9:.1f} GB free. Choose another output_dir=, a smaller image_size=, "
                "or turn off cache_features, context.cached or teacher."
            )
        return max(1, min(MAX_VIEW_BYTES, free_bytes // 2) // required_bytes)

    def write_maps(self, key: FeatureKey, maps: Sequence[Tensor]) -> None:
        """Store one (height, width, channels) map for each level."""
        self._values = None
        self.keys[key.kind].append(key)
        self._locations[key] = []
        for features in maps:
            self._locations[key].append((self._file.tell() // 2, features.shape))
            self._file.write(features.half().cpu().contiguous().numpy().data)

    def read_maps(self, key: FeatureKey) -> list[Tensor]:
        """Return the float16 maps of `key`, as views of the file that the caller must not modify."""
        if self._values is None:
            self._file.flush()
            self._values = torch.from_numpy(np.memmap(self._file, np.float16, "r+"))
        return [self._values[offset : offset + shape.numel()].view(shape) for offset, shape in self._locations[key]]
