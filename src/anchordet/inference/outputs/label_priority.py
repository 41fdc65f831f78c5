"""The order in which to label new images."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from anchordet.data.record import Record
from anchordet.data.splits.deduplication import assign_duplicate_ids
from anchordet.data.splits.duplicate_groups import find_duplicate_groups
from anchordet.data.splits.fingerprints import NEW, Fingerprints, match_fingerprints


def rank_for_labelling(records: Sequence[Record], fingerprints: Fingerprints | None) -> list[int]:
    """Return the indices of `records` to label, without duplicates and without the images in `fingerprints`.

    Scenes are interleaved round-robin, so that every prefix of the list is diverse.
    """
    groups = find_duplicate_groups(records)
    duplicate_ids = assign_duplicate_ids(records, groups.duplicate_ids)
    seen_ids = {duplicate_ids[index] for index in np.flatnonzero(match_fingerprints(records, fingerprints) != NEW)}
    scene_counts = Counter[int]()
    rank_in_scene: dict[int, int] = {}
    for index in np.random.default_rng(0).permutation(len(records)).tolist():
        if duplicate_ids[index] not in seen_ids:
            seen_ids.add(duplicate_ids[index])
            scene_counts[groups.scene_ids[index]] += 1
            rank_in_scene[index] = scene_counts[groups.scene_ids[index]]
    return sorted(rank_in_scene, key=rank_in_scene.__getitem__)
