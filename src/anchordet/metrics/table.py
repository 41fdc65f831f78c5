"""Columnar storage for the detections or the ground-truth boxes of a split."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from anchordet.metrics.iou import compute_area


class LabelledImage(Protocol):
    """The ground truth of one image, such as a `Record`."""

    @property
    def names(self) -> Sequence[str]: ...
    @property
    def boxes(self) -> NDArray[np.float32]: ...
    @property
    def difficult(self) -> NDArray[np.bool_]: ...
    @property
    def crowd(self) -> NDArray[np.bool_]: ...


@dataclass(frozen=True)
class BoxTable:
    """N boxes. Indexing with a mask, a slice or an index array returns another table."""

    image: NDArray[np.int64]  # (N,) index of the image in its split
    label: NDArray[np.int64]  # (N,) class index
    boxes: NDArray[np.float64]  # (N, 4) x1, y1, x2, y2 in pixels of the upright original image
    score: NDArray[np.float64]  # (N,) 1 for ground truth
    difficult: NDArray[np.bool_]  # (N,) also true for crowd regions
    crowd: NDArray[np.bool_]  # (N,)

    @classmethod
    def from_detections(cls, image: NDArray, label: NDArray, boxes: NDArray, score: NDArray) -> "BoxTable":
        """Build a table from (N,) image indices, (N,) class indices, (N, 4) boxes and (N,) scores."""
        return cls(
            image=np.asarray(image, np.int64),
            label=np.asarray(label, np.int64),
            boxes=np.asarray(boxes, np.float64).reshape(-1, 4),
            score=np.asarray(score, np.float64),
            difficult=np.zeros(len(image), bool),
            crowd=np.zeros(len(image), bool),
        )

    @classmethod
    def from_records(cls, records: Sequence[LabelledImage], index: Iterable[int], classes: Sequence[str]) -> "BoxTable":
        """Build the ground truth of the `records` at the indices `index`. `classes` must contain all their names."""
        indices = np.fromiter(index, np.int64)
        class_ids = {name: label for label, name in enumerate(classes)}
        selected = [records[i] for i in indices.tolist()]
        image = np.repeat(indices, np.array([len(record.names) for record in selected], np.int64))
        return cls(
            image=image,
            label=np.array([class_ids[name] for record in selected for name in record.names], np.int64),
            boxes=np.concatenate([np.zeros((0, 4)), *(record.boxes for record in selected)]),
            score=np.ones(len(image)),
            difficult=np.concatenate([np.zeros(0, bool), *(record.difficult for record in selected)]),
            crowd=np.concatenate([np.zeros(0, bool), *(record.crowd for record in selected)]),
        )

    @classmethod
    def concatenate_tables(cls, tables: "list[BoxTable]") -> "BoxTable":
        """Join one or more `tables`, in order."""
        return cls(*(np.concatenate([getattr(table, field.name) for table in tables]) for field in fields(cls)))

    def __len__(self) -> int:
        return len(self.image)

    def __getitem__(self, indices: NDArray | slice) -> "BoxTable":
        return BoxTable(*(getattr(self, field.name)[indices] for field in fields(self)))

    def remap_indices(self, images: NDArray[np.int64], labels: NDArray[np.int64]) -> "BoxTable":
        """Map `image` and `label` through the lookup tables `images` and `labels`. Boxes mapped to -1 are dropped."""
        table = replace(self, image=images[self.image], label=labels[self.label])
        return table[(table.image >= 0) & (table.label >= 0)]

    @property
    def areas(self) -> NDArray[np.float64]:
        return compute_area(self.boxes)
