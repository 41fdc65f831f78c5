"""Verify nominated duplicates against the image files. Names, labels and thumbnails only nominate."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import islice

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from anchordet.data.images.decoding import load_upright_image
from anchordet.data.record import FileReadError, Record
from anchordet.data.splits.duplicate_groups import (
    DUPLICATE_CORRELATION,
    IDENTICAL_LABELS_DIFFERENCE,
    get_original_name,
    group_indices,
    stack_thumbnails,
)
from anchordet.data.splits.nearest_neighbours import SYMMETRY_COUNT, compare_thumbnails, orient_images
from anchordet.data.splits.pixel_comparison import is_new_exposure, is_same_exposure, read_encoding
from anchordet.data.splits.registration import (
    apply_transform,
    compute_correlation,
    make_grid,
    normalise_vectors,
    register_images,
    resize_plane,
    sample_bilinear,
)

MIN_REGISTERED_CORRELATION = 0.8
MIN_BOX_CORRELATION = 0.7
RANKED_NEIGHBOURS = 8  # per query
VERIFIED_NEIGHBOURS = 2  # per query
MAX_NAME_CANDIDATES = 8  # per query
MAX_DUPLICATES_PER_IMAGE = 64
MAX_DISTANCE_RATIO = 0.85  # of a duplicate's distance to its original, over its median distance to other neighbours
MAX_REENCODED_DISTANCE_RATIO = 0.25  # the same for a duplicate that has its original's size and encoding
MIN_OTHER_EXPOSURES = 3  # near-identical images, besides a query and its neighbour, that identify a fixed camera
MAX_EXPOSURE_CANDIDATES = 256
BRIGHTNESS_JITTER = 0.04  # relative; typical between a fixed camera's exposures
MAX_BRIGHTNESS_DRIFT = 0.1  # relative; a larger difference is an edit
PREVIEW_SIDE = 64  # previews retain more sensor noise than thumbnails
MAX_PREVIEWED_IMAGES = 3000  # larger groups are ranked by thumbnails
_RANKING_CHUNK_SIZE = 256


def find_originals(
    records: Sequence[Record] | Mapping[int, Record],
    group_ids: Sequence[int],
    query_indices: Iterable[int],
    gallery_indices: Iterable[int],
) -> dict[int, int]:
    """Map each query that duplicates a gallery image to that image's index, in ascending order of query index.

    Args:
        records: Indexed by `query_indices` and `gallery_indices`, which must be disjoint.
        group_ids: For each index. Only records with equal ids are compared.
        query_indices: The possible duplicates.
        gallery_indices: The possible originals.
    """
    galleries = {group_ids[group[0]]: group for group in group_indices(gallery_indices, group_ids)}
    groups = [group for group in group_indices(query_indices, group_ids) if group_ids[group[0]] in galleries]
    return _match_groups(lambda queries: _match_group(records, queries, galleries[group_ids[queries[0]]]), groups)


def assign_duplicate_ids(records: Sequence[Record], group_ids: Sequence[int]) -> list[int]:
    """Return, for each record, the index of its first duplicate or its own. Only equal `group_ids` are compared."""
    first_indices: dict[tuple[int, bytes], int] = {}
    ids = [first_indices.setdefault((group_ids[index], record.digest), index) for index, record in enumerate(records)]
    groups = [group for group in group_indices(first_indices.values(), group_ids) if len(group) > 1]
    for index, original in _match_groups(lambda queries: _match_aligned(records, queries, []), groups).items():
        ids[index] = ids[original]
    return [ids[index] for index in ids]


def _match_groups(match_group: Callable[[list[int]], dict[int, int]], groups: list[list[int]]) -> dict[int, int]:
    """Apply `match_group` to each group in a thread pool, and merge the results in ascending order of key."""
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 4)) as pool:  # each thread holds two full-resolution images
        results = (pool.map if len(groups) > 1 else map)(match_group, groups)  # the main thread can be interrupted
        return dict(sorted(item for matches in results for item in matches.items()))


def _match_group(
    records: Sequence[Record] | Mapping[int, Record], queries: list[int], gallery: list[int]
) -> dict[int, int]:
    """Match `queries` to `gallery` by digest, then by aligned pixels, then by Roboflow name and registration."""
    by_digest = {records[index].digest: index for index in gallery}
    gallery = list(by_digest.values())
    matches = {index: by_digest[records[index].digest] for index in queries if records[index].digest in by_digest}
    matches |= _match_aligned(records, [index for index in queries if index not in matches], gallery)

    # A Roboflow name nominates the gallery images of that name, and those that the query's other variants duplicate.
    by_name: dict[str | None, dict[int, None]] = defaultdict(dict)
    for index, original in (*matches.items(), *zip(gallery, gallery, strict=True)):
        if name := get_original_name(records[index]):
            by_name[name][original] = None
    for index in set(queries) - matches.keys():
        for candidate in islice(by_name[get_original_name(records[index])], MAX_NAME_CANDIDATES):
            if _is_augmented(records[candidate], records[index]):
                matches[index] = candidate
                break
    return matches


def _match_aligned(
    records: Sequence[Record] | Mapping[int, Record], queries: list[int], gallery: list[int]
) -> dict[int, int]:
    """Match duplicates that are at most resized, mirrored or rotated by right angles.

    With an empty `gallery`, each query is matched to the queries before it.
    """
    if not queries:
        return {}
    indices = gallery + queries
    members = [records[index] for index in indices]
    views = _load_previews(members) if 3 < len(members) <= MAX_PREVIEWED_IMAGES else stack_thumbnails(members)
    brightness = views.mean((1, 2))
    matches = {}
    probes: list[bool] = []  # for the first ambiguous queries, whether their two nearest neighbours are duplicates
    for query, neighbours, symmetries, distances in _rank_neighbours(views, len(gallery)):
        if len(distances) > 1 and distances[0] >= MAX_DISTANCE_RATIO * np.median(distances[1:]):
            # Equidistant neighbours are either duplicates of one image, or a fixed camera's exposures.
            if len(probes) < 3 and len(gallery or queries) <= MAX_DUPLICATES_PER_IMAGE:
                probes.append(_is_aligned_duplicate(members[neighbours[0]], members[neighbours[1]], None))
            if sum(probes) <= len(probes) / 2 and len(distances) > 2:
                continue
        for neighbour, symmetry, distance in islice(
            zip(neighbours, symmetries, distances, strict=True), VERIFIED_NEIGHBOURS
        ):
            if _is_fixed_camera_pair(members, views, brightness, query, neighbour, distance):
                break
            if _is_aligned_duplicate(members[query], members[neighbour], symmetry):
                matches[indices[query]] = indices[neighbour]
                break
    return matches


def _rank_neighbours(views: NDArray, gallery_size: int) -> Iterator[tuple[int, list[int], list[int], NDArray]]:
    """Yield each query's index, its nearest neighbours, the symmetries that align them, and their squared distances.

    Args:
        views: (images, side, side): the gallery, then the queries.
        gallery_size: If 0, a query's neighbours are among the queries before it.
    """
    gallery = _normalise_views(views[: gallery_size or None])
    # Orienting the queries by each inverse symmetry is cheaper than orienting the gallery.
    inverses = [0] if len(views) > MAX_PREVIEWED_IMAGES else [0, 1, 2, 3, 4, 6, 5, 7]
    for start in range(gallery_size, len(views), _RANKING_CHUNK_SIZE):
        chunk = views[start : start + _RANKING_CHUNK_SIZE]
        by_symmetry = np.stack([2 - 2 * _normalise_views(orient_images(chunk, i)) @ gallery.T for i in inverses])
        # In a symmetric scene, noise must not select a symmetry: a fixed camera's images all have symmetry 0.
        symmetries = np.where(by_symmetry[0] <= 1.2 * by_symmetry.min(0), 0, by_symmetry.argmin(0))
        for offset, distances in enumerate(np.take_along_axis(by_symmetry, symmetries[None], 0)[0]):
            eligible_count = gallery_size or start + offset
            if count := min(RANKED_NEIGHBOURS, eligible_count):
                nearest = np.argpartition(distances[:eligible_count], count - 1)[:count]
                nearest = nearest[np.argsort(distances[nearest])]
                yield start + offset, nearest.tolist(), symmetries[offset, nearest].tolist(), distances[nearest]


def _is_fixed_camera_pair(
    records: Sequence[Record], views: NDArray, brightness: NDArray, query: int, neighbour: int, distance: float
) -> bool:
    """Return whether `query` and `neighbour` are two of many near-identical, unedited images with distinct digests.

    JPEG quantisation can remove nearly all sensor noise, so that such a pair passes the full-resolution comparison.
    Re-encoding with the same table changes much less than a new exposure, so a true duplicate is not such a pair.

    Args:
        records: A nominated group, which `query` and `neighbour` index.
        views: (records, side, side) previews or thumbnails.
        brightness: (records,) means of `views`.
        distance: The pair's squared distance under its best symmetry. In a symmetric scene, noise may select any.
    """

    def has_same_encoding(index: int) -> bool:
        first, second = records[query], records[index]
        if not (first.image and second.image) or (first.width, first.height) != (second.width, second.height):
            return False
        with suppress(FileReadError):
            return read_encoding(first.image) == read_encoding(second.image)
        return False

    changes = np.abs(brightness - brightness[query]) / max(brightness[query], 1)
    if changes[neighbour] > MAX_BRIGHTNESS_DRIFT or not has_same_encoding(neighbour):
        return False
    others = np.flatnonzero(changes <= BRIGHTNESS_JITTER)[:MAX_EXPOSURE_CANDIDATES]
    vectors = _normalise_views(views[[query, neighbour, *others]])
    is_near = MAX_REENCODED_DISTANCE_RATIO * ((vectors[1:] - vectors[0]) ** 2).sum(1) <= distance + 1e-12
    if not is_near[0]:
        return False  # the pair is mirrored or rotated
    digests = {records[query].digest, records[neighbour].digest}
    for index in others[is_near[1:]].tolist():
        if has_same_encoding(index):
            digests.add(records[index].digest)
        if len(digests) == 2 + MIN_OTHER_EXPOSURES:
            return True
    return False


def _normalise_views(views: NDArray) -> NDArray[np.float64]:
    """(images, side, side) -> (images, side * side) vectors of zero mean and unit length."""
    return normalise_vectors(views.reshape(len(views), -1).astype(np.float64), 1e-6)


def _load_previews(records: Sequence[Record]) -> NDArray[np.float32]:
    images = (_load_grey_image(record, 4 * PREVIEW_SIDE) or Image.new("L", (1, 1)) for record in records)
    return np.stack([resize_plane(image, PREVIEW_SIDE) for image in images])


def _load_grey_image(record: Record, min_side: int) -> Image.Image | None:
    """Return None for a missing or unreadable file, which is then never a duplicate."""
    with suppress(FileReadError):
        return load_upright_image(record.image, min_side).convert("L") if record.image else None
    return None


def _is_aligned_duplicate(record: Record, other: Record, symmetry: int | None) -> bool:
    """Compare at full resolution. `symmetry` orients `other` like `record`; None estimates it from the thumbnails."""
    symmetries, correlations, differences = compare_thumbnails(stack_thumbnails([record, other]), np.array([[0, 1]]))
    is_similar = correlations[0] >= DUPLICATE_CORRELATION and differences[0] <= IDENTICAL_LABELS_DIFFERENCE
    if is_similar and record.image and other.image:
        with suppress(FileReadError):
            return is_same_exposure(record.image, other.image, int(symmetries[0]) if symmetry is None else symmetry)
    return False


def _is_augmented(original: Record, variant: Record) -> bool:
    """Return whether `variant` is `original` after geometric and photometric augmentation."""
    first, second = (_load_grey_image(record, 512) for record in (original, variant))
    if first is None or second is None:
        return False
    transform, correlation = register_images(first, second, (28, 48))
    if correlation < MIN_REGISTERED_CORRELATION:
        return False
    # A fixed camera's other images register too, but their objects or their sensor noise differ.
    inverse = np.linalg.inv(np.vstack([transform, [0, 0, 1]]))[:2]
    agreements = _compare_objects(original, variant, np.asarray(first), np.asarray(second), transform)
    agreements += _compare_objects(variant, original, np.asarray(second), np.asarray(first), inverse)
    if sum(agreements) < 2 / 3 * len(agreements):
        return False
    is_warped = np.abs(transform - transform.round()).max() > 0.01
    return is_warped or not is_new_exposure(str(original.image), str(variant.image), _find_symmetry(transform))


def _find_symmetry(transform: NDArray) -> int:
    """Return the symmetry that orients the second image like the first, for a (2, 3) `transform` without warp."""
    grid, mapped = (points.T.reshape(2, 2, 2) for points in (make_grid(2), apply_transform(transform, make_grid(2))))
    return min(range(SYMMETRY_COUNT), key=lambda symmetry: np.abs(orient_images(grid, symmetry) - mapped).sum())


def _compare_objects(
    record: Record, other: Record, plane: NDArray, other_plane: NDArray, transform: NDArray
) -> list[bool]:
    """For each object of `record` that `transform` maps into `other`, return whether its label or pixels match."""
    agreements = []
    other_starts, other_ends = np.hsplit(other.normalised_boxes - 0.5, 2)
    for box in record.normalised_boxes - 0.5:
        points = (box[:2] + box[2:]) / 2 + 1.5 * make_grid(16) * (box[2:] - box[:2])
        mapped = apply_transform(transform, points)
        if np.abs(centre := mapped.mean(0)).max() < 0.48:
            is_centred = np.abs(centre - (other_starts + other_ends) / 2) < (other_ends - other_starts) / 4
            agreements.append(
                bool(is_centred.all(1).any())
                or compute_correlation(sample_bilinear(plane, points), sample_bilinear(other_plane, mapped))
                > MIN_BOX_CORRELATION
            )
    return agreements
