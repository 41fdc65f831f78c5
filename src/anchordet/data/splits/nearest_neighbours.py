"""Approximate nearest-neighbour search over thumbnails, invariant to mirroring and right-angle rotation.

It is a random projection forest, in O(n log n) time. No dependency offers one: `torch.cdist` is quadratic, and SciPy
and Faiss are not dependencies. Hold-outs also depend on the exact pairs, which another search would change.

A symmetry is a number from 0 to 7: 4 transposes, then 2 flips vertically and 1 flips horizontally.
"""

import numpy as np
from numpy.typing import NDArray

NEIGHBOUR_COUNT = 6
SYMMETRY_COUNT = 8
_TREE_COUNT = 4
_LEAF_SIZE = 256
_FREQUENCY_COUNT = 8
_CHUNK_SIZE = 2048


def orient_images(images: NDArray, symmetry: int) -> NDArray:
    """Apply `symmetry` to (..., height, width) `images`."""
    images = images.swapaxes(-1, -2) if symmetry & 4 else images
    return images[..., :: -1 if symmetry & 2 else 1, :: -1 if symmetry & 1 else 1]


def orient_boxes(boxes: NDArray, symmetry: int) -> NDArray:
    """Apply `symmetry` to normalised (..., 4) `boxes`."""
    x1, y1, x2, y2 = np.moveaxis(boxes[..., [1, 0, 3, 2]] if symmetry & 4 else boxes, -1, 0)
    x1, x2 = (1 - x2, 1 - x1) if symmetry & 1 else (x1, x2)
    y1, y2 = (1 - y2, 1 - y1) if symmetry & 2 else (y1, y2)
    return np.stack([x1, y1, x2, y2], -1)


def make_dct_basis(side: int) -> NDArray[np.float32]:
    """Return the (8, side) orthonormal DCT-II basis of the lowest frequencies."""
    basis = np.cos(np.pi * np.outer(np.arange(_FREQUENCY_COUNT), np.arange(side) + 0.5) / side).astype(np.float32)
    return basis / np.linalg.norm(basis, axis=1, keepdims=True)


def find_similar_pairs(thumbnails: NDArray[np.uint8], mean_boxes: NDArray, radius: float) -> NDArray[np.int64]:
    """Return (pairs, 2) indices of similar images, the higher index first.

    Args:
        thumbnails: (images, side, side) grey levels.
        mean_boxes: (images, 4), normalised. A second search includes them, since a fixed camera's thumbnails are equal.
        radius: The maximum distance between unit-length feature vectors.
    """
    features = _compute_dct_features(thumbnails)
    centres = np.abs(mean_boxes[:, :2] + mean_boxes[:, 2:] - 1)
    with_boxes = np.hstack(
        [features, np.sort(centres), np.sort(mean_boxes[:, 2:] - mean_boxes[:, :2])], dtype=np.float32
    )
    return np.unique(
        np.vstack([_find_nearest_pairs(features, radius), _find_nearest_pairs(with_boxes, radius)]), axis=0
    )


def _compute_dct_features(thumbnails: NDArray[np.uint8]) -> NDArray[np.float32]:
    """Return (images, 64) low-frequency DCT magnitudes, ordered so that no symmetry changes them."""
    basis = make_dct_basis(side := thumbnails.shape[1])
    chunks = np.array_split(thumbnails, len(thumbnails) // _CHUNK_SIZE + 1)
    magnitudes = np.abs(np.concatenate([basis @ chunk.astype(np.float32) @ basis.T for chunk in chunks]))
    magnitudes[:, 0, 0] = 0  # the mean brightness
    transposed = magnitudes.swapaxes(1, 2)
    ordered = np.where(
        np.tri(_FREQUENCY_COUNT, dtype=bool), np.maximum(magnitudes, transposed), np.minimum(magnitudes, transposed)
    )
    flat = ordered.reshape(len(thumbnails), _FREQUENCY_COUNT**2)
    return flat / np.linalg.norm(flat, axis=1, keepdims=True).clip(side / 2)


def _find_nearest_pairs(points: NDArray[np.float32], radius: float) -> NDArray[np.int64]:
    """Pair each point with its nearest points of lower index, which connects a cluster of any size."""
    rng = np.random.default_rng(0)
    leaf_pairs = [np.zeros((0, 2), np.int64)]
    distances = [np.zeros(0, np.float32)]
    for _ in range(_TREE_COUNT if len(points) > _LEAF_SIZE else 1):
        for indices in _partition_points(points, np.arange(len(points)), rng):
            centred = points[indices] - points[indices].mean(0)
            squared_norms = (centred**2).sum(1)
            squared_distances = squared_norms[:, None] + squared_norms - 2 * centred @ centred.T
            squared_distances[~np.tri(len(indices), k=-1, dtype=bool)] = np.inf
            count = min(NEIGHBOUR_COUNT, len(indices) - 1)
            nearest = np.argpartition(squared_distances, count, axis=1)[:, :count]
            queries, rank = np.nonzero(np.take_along_axis(squared_distances, nearest, 1) < radius**2)
            leaf_pairs.append(np.stack([indices[queries], indices[nearest[queries, rank]]], 1))
            distances.append(squared_distances[queries, nearest[queries, rank]])
    pairs = np.vstack(leaf_pairs)
    unique = np.unique(pairs[:, 0] * len(points) + pairs[:, 1], return_index=True)[1]
    pairs = pairs[unique][np.lexsort((np.concatenate(distances)[unique], pairs[unique, 0]))]
    return pairs[np.arange(len(pairs)) - np.searchsorted(pairs[:, 0], pairs[:, 0]) < NEIGHBOUR_COUNT]


def _partition_points(
    points: NDArray[np.float32], indices: NDArray[np.int64], rng: np.random.Generator
) -> list[NDArray]:
    """Return the leaves of one random projection tree over `indices`."""
    if len(indices) <= _LEAF_SIZE:
        return [np.sort(indices)] if len(indices) > 1 else []
    first, second = points[rng.choice(indices, 2, replace=False)]
    order = indices[np.argsort(points[indices] @ (first - second), kind="stable")]
    cut = int(len(indices) * rng.uniform(0.35, 0.65))
    return _partition_points(points, order[:cut], rng) + _partition_points(points, order[cut:], rng)


def compare_thumbnails(thumbnails: NDArray[np.uint8], pairs: NDArray[np.int64]) -> tuple[NDArray, NDArray, NDArray]:
    """Compare (pairs, 2) `pairs` of (images, side, side) `thumbnails`.

    Returns:
        Three (pairs,) arrays: the symmetry that best orients the second like the first, their correlation, and their
        maximum difference in grey levels after a bounded correction of brightness and contrast.
    """
    symmetries = np.zeros(len(pairs), int)
    correlations, differences = np.zeros((2, len(pairs)))
    step = thumbnails.shape[1] // 16 + 1
    for start in range(0, len(pairs), _CHUNK_SIZE):
        chunk = slice(start, start + _CHUNK_SIZE)
        first, second = thumbnails[pairs[chunk].T]
        sample = first[:, ::step, ::step].astype(np.float32)
        sample -= sample.mean((1, 2), keepdims=True)
        errors = [
            (sample - orient_images(second, symmetry)[:, ::step, ::step]).var((1, 2))
            for symmetry in range(SYMMETRY_COUNT)
        ]
        symmetries[chunk] = nearest = np.argmin(errors, 0)
        for symmetry in range(1, SYMMETRY_COUNT):
            second[nearest == symmetry] = orient_images(second[nearest == symmetry], symmetry)
        a, b = (x.reshape(len(x), -1).astype(np.float32) for x in (first, second))
        a -= a.mean(1, keepdims=True)
        b -= b.mean(1, keepdims=True)
        aa, bb, ab = (np.einsum("ij,ij->i", x, y) + 1 for x, y in ((a, a), (b, b), (a, b)))
        correlations[chunk] = ab / np.sqrt(aa * bb)
        differences[chunk] = np.abs(a - np.sqrt(aa / bb).clip(2 / 3, 3 / 2)[:, None] * b).max(1)
    return symmetries, correlations, differences
