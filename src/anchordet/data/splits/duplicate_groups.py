"""Nominate possible duplicates, and group near-identical video frames into scenes.

Names, thumbnails and boxes suffice to keep two images in one split. They cannot distinguish a duplicate from a fixed
camera's next exposure, so `deduplication` verifies every exclusion. The hold-out of a model without fingerprints is
reproduced from these groups, so their thresholds must not change.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from anchordet.data.images.decoding import THUMBNAIL_SIDE
from anchordet.data.paths import get_basename
from anchordet.data.record import FileReadError, Record
from anchordet.data.splits.nearest_neighbours import compare_thumbnails, find_similar_pairs, orient_boxes, orient_images
from anchordet.data.transforms.resizing import Resize
from anchordet.metrics.iou import compute_iou

DUPLICATE_CORRELATION = 0.98
# Limits on the maximum difference between two thumbnails, in grey levels from 0 to 255.
RELABELLED_DIFFERENCE = 5  # the boxes differ
DUPLICATE_DIFFERENCE = 30  # the boxes match
IDENTICAL_LABELS_DIFFERENCE = 60  # the boxes agree to the pixel; allows for clipped highlights and aliasing
# Images with different boxes are nominated by their residual at up to this resolution.
VERIFICATION_SIDE = 128
MAX_RESIDUAL = 8
MAX_RESIDUAL_STD = 0.7
FRAME_CORRELATION = 0.8
VIEW_CORRELATION = 0.95
FRAME_SEARCH_RADIUS = 0.3
_ROBOFLOW_PATTERN = re.compile(r"(.+?)\.rf\.\w+\.\w+")


class DuplicateGroups(NamedTuple):
    """Group ids for each record. An id is the lowest record index in its group."""

    duplicate_ids: list[int]  # nominated only; `deduplication.assign_duplicate_ids` verifies them
    scene_ids: list[int]  # duplicates and near-identical frames


class DisjointSets:
    """Union-find over indices, in which a set's root is its lowest index.

    NumPy and Pillow have none, and the project does not depend on SciPy or NetworkX. Callers query roots between
    merges to skip costly comparisons, so a batch connected-components routine would not replace it.
    """

    def __init__(self, parents: Iterable[int]) -> None:
        self.parents = list(parents)

    def find_root(self, index: int) -> int:
        while self.parents[index] != index:
            self.parents[index] = self.parents[self.parents[index]]
            index = self.parents[index]
        return index

    def merge_sets(self, first: int, second: int) -> None:
        low, high = sorted((self.find_root(first), self.find_root(second)))
        self.parents[high] = low

    def list_roots(self) -> list[int]:
        return [self.find_root(index) for index in range(len(self.parents))]


def group_indices(indices: Iterable[int], keys: Sequence[Hashable]) -> list[list[int]]:
    """Group `indices` by `keys[index]`, in order of first occurrence."""
    groups = defaultdict(list)
    for index in indices:
        groups[keys[index]].append(index)
    return list(groups.values())


def get_original_name(record: Record) -> str | None:
    """Return `photo_jpg` for Roboflow's `photo_jpg.rf.<hash>.jpg`, and None for any other file name."""
    match = _ROBOFLOW_PATTERN.fullmatch(get_basename(record.image or ""))
    return match[1] if match else None


def get_natural_sort_key(record: Record) -> str:
    """Return a key that sorts frame_9 before frame_10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(12), record.image or record.id)


def stack_thumbnails(records: Sequence[Record]) -> NDArray[np.uint8]:
    """Return (records, THUMBNAIL_SIDE, THUMBNAIL_SIDE) grey levels, which are zeros for a record without an image."""
    content = b"".join(record.thumbnail or bytes(THUMBNAIL_SIDE**2) for record in records)
    return np.frombuffer(content, np.uint8).reshape(-1, THUMBNAIL_SIDE, THUMBNAIL_SIDE)


def compute_mean_boxes(records: Sequence[Record]) -> NDArray[np.float64]:
    """Return each record's mean normalised box as (records, 4). It is all 0.5 for a record without boxes."""
    counts = np.array([len(record.names) for record in records], int)
    sizes = np.array([(record.width, record.height) * 2 for record in records]).reshape(-1, 4).clip(1)
    sums = np.zeros((len(records), 4))
    boxes = np.concatenate([np.zeros((0, 4)), *(record.boxes for record in records)])
    np.add.at(sums, np.repeat(np.arange(len(records)), counts), boxes)
    return np.where(counts[:, None] > 0, sums / counts.clip(1)[:, None] / sizes, 0.5)


def find_duplicate_groups(records: Sequence[Record], with_frames: bool = True) -> DuplicateGroups:
    """Group `records` into possible duplicates and into scenes. Without `with_frames`, the two groupings are equal."""
    duplicates = DisjointSets(range(len(records)))
    first_indices: dict[bytes | str, int] = {}
    for index, record in enumerate(records):
        for key in (record.digest, get_original_name(record) or record.digest):
            duplicates.merge_sets(index, first_indices.setdefault(key, index))
    indices = [i for i, record in enumerate(records) if record.thumbnail and first_indices[record.digest] == i]
    distinct = [records[index] for index in indices]
    thumbnails = stack_thumbnails(distinct)
    mean_boxes = compute_mean_boxes(distinct)
    pairs = find_similar_pairs(thumbnails, mean_boxes, FRAME_SEARCH_RADIUS if with_frames else FRAME_SEARCH_RADIUS / 2)
    if with_frames:  # a clip's frames are usually consecutive by name
        order = np.array(sorted(range(len(distinct)), key=lambda i: get_natural_sort_key(distinct[i])), np.int64)
        pairs = np.vstack([pairs, np.stack([order[1:], order[:-1]], 1)])
    symmetries, correlations, differences = compare_thumbnails(thumbnails, pairs)
    record_pairs = np.array(indices, np.int64)[pairs]

    verified_indices: set[int] = set()
    candidates = np.flatnonzero((correlations > DUPLICATE_CORRELATION) & (differences < IDENTICAL_LABELS_DIFFERENCE))
    for candidate in candidates[np.lexsort((differences[candidates], pairs[candidates, 0]))].tolist():
        i, j = record_pairs[candidate].tolist()
        if duplicates.find_root(i) == duplicates.find_root(j):
            continue
        compare_labels = _has_same_boxes if differences[candidate] < DUPLICATE_DIFFERENCE else _has_identical_labels
        is_duplicate = compare_labels(records[i], records[j], int(symmetries[candidate]))
        if not is_duplicate and differences[candidate] < RELABELLED_DIFFERENCE and i not in verified_indices:
            verified_indices.add(i)  # only its best candidate, which bounds the cost for a fixed camera
            is_duplicate = _has_same_pixels(records[i], records[j], int(symmetries[candidate]))
        if is_duplicate:
            duplicates.merge_sets(i, j)
    duplicate_ids = duplicates.list_roots()
    if not with_frames:
        return DuplicateGroups(duplicate_ids, duplicate_ids)

    is_similar = (correlations > FRAME_CORRELATION) & (np.ptp(thumbnails.mean((1, 2))[pairs], axis=1) < 16)
    is_similar &= symmetries == 0
    first, second = mean_boxes[pairs.T]
    has_near_boxes = np.abs(first - second).max(1) < np.maximum(0.05, (first[:, 2:] - first[:, :2]).max(1) / 3)
    frame_pairs = record_pairs[is_similar & has_near_boxes]
    view_pairs = record_pairs[is_similar & (correlations > VIEW_CORRELATION)]
    return DuplicateGroups(duplicate_ids, _assign_scene_ids(records, duplicates, frame_pairs, view_pairs))


def _assign_scene_ids(
    records: Sequence[Record], sets: DisjointSets, frame_pairs: NDArray, view_pairs: NDArray
) -> list[int]:
    """Merge into `sets` the (pairs, 2) `frame_pairs` whose boxes match, then all `view_pairs`.

    Frames of one view are one scene even if their objects move fast. A view with over a third of the records is a
    fixed camera, for which only `frame_pairs` count.
    """
    for i, j in frame_pairs.tolist():
        if (
            sets.find_root(i) != sets.find_root(j)
            and _compute_matched_fraction(records[i], records[j], 0, 0.5) >= 2 / 3
        ):
            sets.merge_sets(i, j)
    frame_ids = sets.list_roots()
    for i, j in view_pairs.tolist():
        sets.merge_sets(i, j)
    view_sizes = Counter(view_ids := sets.list_roots())
    return [
        view_id if view_sizes[view_id] <= len(records) / 3 else frame_id
        for view_id, frame_id in zip(view_ids, frame_ids, strict=True)
    ]


def _get_min_side(record: Record, other: Record) -> int:
    return min(record.width, record.height, other.width, other.height)


def _has_same_boxes(record: Record, other: Record, symmetry: int) -> bool:
    return sorted(record.names) == sorted(other.names) and _compute_matched_fraction(record, other, symmetry, 0.8) == 1


def _has_identical_labels(record: Record, other: Record, symmetry: int) -> bool:
    """Return whether all classes and corners agree, to within one pixel of the smaller image."""
    if not record.names or sorted(record.names) != sorted(other.names):
        return False
    errors = np.abs(record.normalised_boxes[:, None] - orient_boxes(other.normalised_boxes, symmetry)).max(2)
    is_same_class = np.array(record.names)[:, None] == np.array(other.names)
    return bool(((errors <= 1.01 / _get_min_side(record, other)) & is_same_class).any(1).all())


def _compute_matched_fraction(record: Record, other: Record, symmetry: int, min_iou: float) -> float:
    """Return the fraction of both records' boxes that match one of their class in the other, with a 1-pixel margin."""
    if not record.names or not other.names:
        return float(record.names == other.names)
    other_boxes = orient_boxes(other.normalised_boxes, symmetry) if symmetry else other.normalised_boxes
    ious = compute_iou(record.normalised_boxes[:, None], other_boxes[None], 1 / _get_min_side(record, other))
    is_match = (ious >= min_iou) & (np.array(record.names)[:, None] == np.array(other.names))
    return float(is_match.any(0).sum() + is_match.any(1).sum()) / sum(is_match.shape)


def _has_same_pixels(record: Record, other: Record, symmetry: int) -> bool:
    """Return whether re-encoding, resizing and a brightness change explain the difference at low resolution."""
    side = max(8, min(VERIFICATION_SIDE, _get_min_side(record, other) // 4))
    try:
        first, second = (_load_verification_image(str(item.image), item.digest, side) for item in (record, other))
    except FileReadError:
        return False
    second = orient_images(second, symmetry)
    if np.abs(first[1:].astype(np.int16) - second[1:]).max() > 16:
        return False  # colour may determine the class
    darker, brighter = sorted((first[0].astype(np.float32), second[0].astype(np.float32)), key=np.mean)
    # Resizing may cause a sub-pixel shift, which the gradient terms model.
    is_resized = sorted((record.width, record.height)) != sorted((other.width, other.height))
    gradients = np.stack(np.gradient(darker)) * is_resized
    terms = np.stack([np.ones_like(darker), darker - darker.mean(), *gradients]).reshape(4, -1)
    target = brighter.ravel()
    if brighter.mean() - darker.mean() > 3 and (is_unclipped := target < 235).mean() > 0.2:
        terms, target = terms[:, is_unclipped], target[is_unclipped]
    residual = target - np.linalg.solve(terms @ terms.T + np.eye(4) * 1e-3, terms @ target) @ terms
    return bool(np.abs(residual).max() < MAX_RESIDUAL and residual.std() < MAX_RESIDUAL_STD)


@lru_cache(maxsize=128)
def _load_verification_image(path: str, digest: bytes, side: int) -> NDArray[np.uint8]:
    """Return (3, side, side) YCbCr planes. `digest` is part of the cache key, so that a changed file is reloaded."""
    image = Image.fromarray(Resize(2 * side).load_image(path)[0]).resize((side, side), Image.Resampling.BILINEAR)
    return np.asarray(image.convert("YCbCr")).transpose(2, 0, 1)
