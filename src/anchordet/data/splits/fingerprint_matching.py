"""Match new images to a run's fingerprints where their digests differ.

A thumbnail or a Roboflow name nominates a duplicate, which is then verified against the run's own file. If that file
is missing, the fingerprint alone decides: for a distinctive image, and never for a fixed camera's exposures.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from anchordet.data.record import Record
from anchordet.data.splits.deduplication import MAX_NAME_CANDIDATES, find_originals
from anchordet.data.splits.duplicate_groups import DUPLICATE_CORRELATION, RELABELLED_DIFFERENCE, DisjointSets
from anchordet.data.splits.image_lookup import Locations, locate_images
from anchordet.data.splits.nearest_neighbours import (
    SYMMETRY_COUNT,
    compare_thumbnails,
    find_similar_pairs,
    orient_boxes,
)
from anchordet.data.splits.registration import register_images

# Limits on the maximum difference between two 16 x 16 thumbnails, in grey levels.
REENCODED_DIFFERENCE = 2.5
AMBIGUOUS_DIFFERENCE = 8
EDITED_DIFFERENCE = 14
MIN_REGISTERED_CORRELATION = 0.86


class _SimilarPairs(NamedTuple):
    indices: NDArray[np.int64]  # (pairs, 2), the higher index first
    differences: NDArray
    box_errors: NDArray  # of the normalised mean box; infinite for different box counts
    is_edited: NDArray[np.bool_]  # resized or brightened


def match_duplicates(
    entries: NDArray, queries: Sequence[Record], records: Sequence[Record], locations: Locations
) -> tuple[dict[int, int], dict[int, int]]:
    """Match `queries` to a run's images.

    Args:
        entries: The run's fingerprint entries, then one for each of `queries`.
        queries: Records whose digests the run does not have.
        records: Searched for the run's image files, before `locations`.
        locations: The run's directories and file sizes.

    Returns:
        Two maps from an index into `queries` to an index into `entries`: the query's original, and the first of its
        nominated images whose file is missing.
    """
    known_count = len(entries) - len(queries)
    query_indices = range(known_count, len(entries))
    pairs = _compare_entries(entries)
    group_ids = _nominate_groups(entries, pairs)
    query_groups = set(group_ids[known_count:])
    digests = {i: int(entries["digest"][i]).to_bytes(8) for i in range(known_count) if group_ids[i] in query_groups}
    by_digest = {record.digest: record for record in records if record.image}
    by_digest |= locate_images(set(digests.values()) - by_digest.keys(), locations)
    gallery = {index: by_digest[digest] for index, digest in digests.items() if digest in by_digest}

    matches = _match_without_files(entries, pairs, known_count, gallery.keys())
    matches |= find_originals(gallery | dict(enumerate(queries, known_count)), group_ids, query_indices, gallery)
    missing = {group_ids[index]: index for index in reversed(digests) if index not in gallery}
    return (
        {index - known_count: original for index, original in matches.items()},
        {index - known_count: missing[group_ids[index]] for index in query_indices if group_ids[index] in missing},
    )


def _compare_entries(entries: NDArray) -> _SimilarPairs:
    mean_boxes = entries["mean_box"] / 255
    pairs = find_similar_pairs(entries["thumbnail"], mean_boxes, 0.15)
    symmetries, correlations, differences = compare_thumbnails(entries["thumbnail"], pairs)
    is_similar = correlations > DUPLICATE_CORRELATION
    high, low = pairs[is_similar].T
    oriented_boxes = np.stack([orient_boxes(mean_boxes, symmetry) for symmetry in range(SYMMETRY_COUNT)])
    box_errors = np.abs(mean_boxes[high] - oriented_boxes[symmetries[is_similar], low]).max(1, initial=0)
    box_errors[entries["boxes"][high] != entries["boxes"][low]] = np.inf
    brightness = entries["thumbnail"].mean((1, 2))
    is_edited = (entries["pixels"][high] != entries["pixels"][low]) | (np.abs(brightness[high] - brightness[low]) > 6)
    return _SimilarPairs(pairs[is_similar], differences[is_similar], box_errors, is_edited)


def _nominate_groups(entries: NDArray, pairs: _SimilarPairs) -> list[int]:
    """Return a group id for each entry. Possible duplicates share one."""
    sets = DisjointSets(range(len(entries)))
    is_nominated = pairs.differences < np.where(pairs.box_errors < 0.015, 2 * EDITED_DIFFERENCE, RELABELLED_DIFFERENCE)
    for high, low in pairs.indices[is_nominated].tolist():
        sets.merge_sets(high, low)
    first_indices: dict[int, int] = {}
    for index in np.flatnonzero(entries["original"]).tolist():
        sets.merge_sets(index, first_indices.setdefault(int(entries["original"][index]), index))
    return sets.list_roots()


def _match_without_files(
    entries: NDArray, pairs: _SimilarPairs, known_count: int, located_indices: Collection[int]
) -> dict[int, int]:
    """Match the entries from `known_count` on to distinctive ones before it that are not in `located_indices`."""
    high, low = pairs.indices.T
    is_ambiguous = (high < known_count) & (pairs.differences < AMBIGUOUS_DIFFERENCE)
    # A few edited neighbours are one image's augmentations. Unedited ones, or many, are a fixed camera's exposures.
    is_excluded = np.bincount(pairs.indices[is_ambiguous].ravel(), minlength=len(entries)) > 4
    is_excluded[pairs.indices[is_ambiguous & ~pairs.is_edited].ravel()] = True
    is_excluded[list(located_indices)] = True

    is_query_pair = (high >= known_count) & (low < known_count)
    is_only_match = np.bincount(high[is_query_pair], minlength=len(entries))[high] == 1
    # Among several images of one view, only equal boxes identify an image.
    has_same_boxes = pairs.box_errors < np.where(is_only_match | pairs.is_edited, 0.015, 0.002)
    is_match = pairs.differences < np.where(pairs.is_edited & has_same_boxes, EDITED_DIFFERENCE, REENCODED_DIFFERENCE)
    is_match &= is_query_pair & (has_same_boxes | is_only_match) & ~is_excluded[low]
    # The smallest difference is inserted last, and so overwrites a query's other matches.
    matches = dict(pairs.indices[is_match][np.argsort(-pairs.differences[is_match], kind="stable")].tolist())

    names = entries["original"].tolist()
    by_name = defaultdict(list)
    for index in np.flatnonzero((entries["original"] != 0)[:known_count] & ~is_excluded[:known_count]).tolist():
        by_name[names[index]].append(index)
    for index in set(range(known_count, len(entries))) - matches.keys():
        for candidate in by_name[names[index]][:MAX_NAME_CANDIDATES]:
            if _is_augmented_thumbnail(entries["thumbnail"][[index, candidate]]):
                matches[index] = candidate
                break
    return matches


def _is_augmented_thumbnail(thumbnails: NDArray[np.uint8]) -> bool:
    """Return whether one of (2, side, side) `thumbnails` is the other after a geometric augmentation."""
    first, second = (Image.fromarray(pixels).resize((64, 64), Image.Resampling.BICUBIC) for pixels in thumbnails)
    orders = (first, second), (second, first)  # `register_images` masks the black padding of only its second image
    return any(register_images(*images, (20,)).correlation > MIN_REGISTERED_CORRELATION for images in orders)
