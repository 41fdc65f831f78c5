"""Find the pairs of classes that share a box in the training labels, such as `person` and `rider`."""

from collections import Counter
from collections.abc import Iterable

import numpy as np

from anchordet.data.record import Record
from anchordet.metrics.box_pairs import find_overlapping_pairs

MIN_LABEL_IOU = 0.6  # under the IoU at which prediction suppresses, since predicted boxes scatter around the labels
# A pair's overlaps, as a fraction of its rarer class's boxes. Fewer are treated as annotation errors.
MIN_OVERLAP_FRACTION = 0.02
MIN_SINGLE_OVERLAP_FRACTION = 0.2  # the same for a pair that overlaps only once


def find_overlapping_classes(records: Iterable[Record]) -> list[list[str]]:
    """Return the sorted pairs of class names that prediction must not suppress against each other."""
    box_counts: Counter[str] = Counter()
    overlap_counts: Counter[tuple[str, ...]] = Counter()
    for record in records:
        indices = np.flatnonzero(~record.crowd)
        names = [record.names[index] for index in indices]
        box_counts.update(names)
        if len(set(names)) > 1:
            pairs = find_overlapping_pairs(record.boxes[indices], MIN_LABEL_IOU)[0].tolist()
            overlap_counts.update(tuple(sorted((names[a], names[b]))) for a, b in pairs if names[a] != names[b])
    return [
        list(pair)
        for pair, count in sorted(overlap_counts.items())
        if count / min(box_counts[name] for name in pair)
        >= (MIN_OVERLAP_FRACTION if count > 1 else MIN_SINGLE_OVERLAP_FRACTION)
    ]
