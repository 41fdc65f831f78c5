"""Decide from the data whether a horizontal flip would turn one class into another.

Each sampled object's HOG features are split into a symmetric and an antisymmetric part. Flips are unsafe if a
classifier separates two classes by the antisymmetric part, and clearly less well by the symmetric part. Three more
tests cover chiral parts at any angle, classes that differ only by position, and class names with left and right.
"""

import random
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from anchordet.data.images.decoding import load_upright_image
from anchordet.data.record import FileReadError, Record
from anchordet.data.splits.registration import normalise_vectors

MAX_IMAGES = 500
MAX_OBJECTS = 800
MAX_OBJECTS_PER_CLASS = 80
MAX_OBJECTS_PER_IMAGE = 3
MAX_CANDIDATE_IMAGES = 20_000
SCREENING_Z_SCORE = 2.0
RETESTED_PAIRS = 3
RETESTED_PER_CLASS = 200
# The fraction of two classes' objects that mirroring must swap, and how many standard errors above chance.
MIN_SWAPPED_FRACTION, MIN_Z_SCORE = 0.25, 3.5
MIN_MEAN_RATIO = 1.5  # of the squared distances between two classes' means: in the negated part, over the kept part
MIN_CLASS_SIZE = 8  # objects, for the classifiers
_CROP_SIDE, _CELL_COUNT, _ORIENTATION_BINS, _RADIAL_BINS, _ANGULAR_BINS = 48, 6, 8, 6, 32


@dataclass(frozen=True)
class FlipSafety:
    """Truthy when flips are safe."""

    reason: str = ""  # why they are not

    def __bool__(self) -> bool:
        return not self.reason


class _CropSample(NamedTuple):
    crops: NDArray  # grey, stretched to a square
    squares: NDArray  # the same objects at their own aspect ratio
    labels: NDArray
    images: NDArray  # the index of each object's image


def assess_flip_safety(records: Sequence[Record]) -> FlipSafety:
    """Return whether horizontal flips preserve the labels of `records`, with the reason if they do not."""
    names = sorted({name for record in records for name in record.names})
    if len(names) < 2:
        return FlipSafety()
    if sides := _find_left_right_names(names):
        return FlipSafety(f"'{sides[0]}' and '{sides[1]}' are named for opposite sides")
    sample = _sample_crops(records, names)
    if len(set(sample.images.tolist())) < 2:
        return FlipSafety()
    symmetric, antisymmetric = _compute_gram_matrices(sample.crops)
    pair = _find_mirror_pair(records, names, sample, symmetric, antisymmetric)
    if pair is None and (
        pair := _find_swapped_pair(*_compute_polar_similarity(sample.squares), sample.labels, sample.images)
    ):
        # Nearest neighbours also swap by chance, as between a fixed camera's objects on opposite sides.
        is_separable = (
            _has_brightness_difference(sample, pair)
            or _cross_validate_pair(symmetric, sample, pair, has_bias=True) > 0.75
        )
        pair = None if is_separable else pair
    if pair is not None:
        return FlipSafety(f"a mirrored '{names[pair[0]]}' resembles '{names[pair[1]]}'")
    if pair := _find_position_dependent_pair(records, names, sample, symmetric + antisymmetric):
        return FlipSafety(f"'{names[pair[0]]}' and '{names[pair[1]]}' differ only by horizontal position")
    return FlipSafety()


def _find_left_right_names(names: list[str]) -> tuple[str, str] | None:
    lower = {name.lower(): name for name in names}
    for name, original in lower.items():
        for other in (
            name.replace("left", "right"),
            name.replace("左", "右"),
            re.sub(r"(?<![a-z])east(?=bound|ward|[^a-z]|$)", "west", name),
            re.sub(r"(?<=[-_ ])l$|^l(?=[-_ ]\w\w)", "r", name),
        ):
            # Beside letter_a and letter_b, the names letter_l and letter_r do not mean sides.
            is_alphabet = sum(len(x) == len(name) and x[:-1] == name[:-1] for x in lower) > 2
            if other != name and other in lower and not (is_alphabet and name.endswith("l")):
                return original, lower[other]
    return None


def _sample_crops(records: Sequence[Record], names: list[str], per_class: int = MAX_OBJECTS_PER_CLASS) -> _CropSample:
    """Sample the objects of the classes `names`, starting with the images that have the rarest ones."""
    class_ids = {name: label for label, name in enumerate(names)}
    quota = max(12, min(per_class, MAX_OBJECTS // len(names)))
    class_counts: Counter[str] = Counter()
    crops, squares, labels, images = [], [], [], []
    image_count = 0
    shuffled = random.Random(0).sample(list(records), min(len(records), MAX_CANDIDATE_IMAGES))
    counts = Counter(name for record in shuffled for name in record.names if name in class_ids)
    shuffled.sort(key=lambda record: min((counts[name] for name in record.names if name in class_ids), default=0))
    for record in shuffled:
        if all(name not in class_ids or class_counts[name] >= quota for name in record.names):
            continue
        image_counts: Counter[str] = Counter()
        indices = []
        is_large = (record.boxes[:, 2:] - record.boxes[:, :2]).min(1) >= 6
        for index in np.flatnonzero(is_large & ~record.crowd).tolist():
            if (
                (name := record.names[index]) in class_ids
                and class_counts[name] < quota
                and image_counts[name] < MAX_OBJECTS_PER_IMAGE
            ):
                indices.append(index)
                image_counts[name] += 1
                class_counts[name] += 1
        if not indices or record.image is None:
            continue
        shortest = float((record.boxes[indices, 2:] - record.boxes[indices, :2]).min())
        try:
            image = load_upright_image(
                record.image, int(min(record.width, record.height) * _CROP_SIDE / shortest) + 1
            ).convert("L")
        except FileReadError:
            continue  # training reports it
        for index in indices:
            box = record.normalised_boxes[index] * (image.size * 2)
            centre, sides = (box[:2] + box[2:]) / 2, box[2:] - box[:2]
            crops.append(_extract_crop(image, centre, sides * 0.55))
            squares.append(_extract_crop(image, centre, np.full(2, sides.max() * 0.6)))
            labels.append(class_ids[record.names[index]])
            images.append(image_count)
        image_count += 1
        if image_count == MAX_IMAGES or len(crops) >= MAX_OBJECTS:
            break
    return _CropSample(np.array(crops, np.float32), np.array(squares, np.float32), np.array(labels), np.array(images))


def _extract_crop(image: Image.Image, centre: NDArray, half_size: NDArray) -> NDArray:
    start, end = np.maximum(centre - half_size, 0), np.minimum(centre + half_size, image.size)
    return np.asarray(
        image.resize((_CROP_SIDE, _CROP_SIDE), Image.Resampling.BILINEAR, (start[0], start[1], end[0], end[1]))
    )


def _compute_hog_features(crops: NDArray) -> NDArray:
    """(crops, side, side) -> (crops, bins, cells, cells) histograms of unsigned gradient orientations."""
    gradient_y, gradient_x = np.gradient(crops, axis=(1, 2))
    magnitude, orientation = (
        np.hypot(gradient_y, gradient_x),
        np.arctan2(gradient_y, gradient_x) * (_ORIENTATION_BINS / np.pi),
    )
    centres = (np.arange(_CELL_COUNT) + 0.5) * _CROP_SIDE / _CELL_COUNT - 0.5
    pooling = (
        (1 - np.abs(np.arange(_CROP_SIDE) - centres[:, None]) * _CELL_COUNT / _CROP_SIDE).clip(0).astype(np.float32)
    )
    histograms = []
    for bin_index in range(_ORIENTATION_BINS):
        distance = np.abs((orientation - bin_index + _ORIENTATION_BINS / 2) % _ORIENTATION_BINS - _ORIENTATION_BINS / 2)
        histograms.append(pooling @ (magnitude * (1 - distance).clip(0)) @ pooling.T)
    stacked = np.stack(histograms, 1)
    totals = stacked.sum(1, keepdims=True)  # dividing by them evens out the contrast between cells
    return np.sqrt(stacked / (totals + 0.3 * totals.mean((2, 3), keepdims=True) + 1), dtype=np.float32)


def _compute_gram_matrices(crops: NDArray) -> tuple[NDArray, NDArray]:
    """Return the (crops, crops) Gram matrices of the features' symmetric and antisymmetric parts."""
    features = _compute_hog_features(crops)
    mirrored = features[:, -np.arange(_ORIENTATION_BINS), :, ::-1]  # reversed columns, and negated edge directions
    mean = (features.mean(0) + mirrored.mean(0)) / 2
    upright, mirrored = (normalise_vectors((view - mean).reshape(len(view), -1), 1e-6) for view in (features, mirrored))
    with_upright, with_mirrored = upright @ upright.T, upright @ mirrored.T
    return with_upright + with_mirrored, with_upright - with_mirrored


def _find_mirror_pair(
    records: Sequence[Record], names: list[str], sample: _CropSample, symmetric: NDArray, antisymmetric: NDArray
) -> tuple[int, int] | None:
    """Screen every pair of classes on `sample`, then test the most likely ones on larger samples."""
    pairs = list(combinations(np.flatnonzero(np.bincount(sample.labels) >= MIN_CLASS_SIZE).tolist(), 2))
    min_z_score = 0.5 + np.sqrt(2 * np.log(100 * max(len(pairs), 1)))  # rises with the number of tests
    z_scores = {pair: _score_mirror_pair(sample, symmetric, antisymmetric, pair) for pair in pairs}
    for a, b in sorted(pairs, key=lambda pair: -z_scores[pair])[:RETESTED_PAIRS]:
        z_score = z_scores[a, b]
        if SCREENING_Z_SCORE <= z_score < min_z_score:
            larger = _sample_crops(records, [names[a], names[b]], RETESTED_PER_CLASS)
            z_score = _score_mirror_pair(larger, *_compute_gram_matrices(larger.crops), (0, 1))
        if z_score >= min_z_score:
            return a, b
    return None


def _score_mirror_pair(sample: _CropSample, symmetric: NDArray, antisymmetric: NDArray, pair: tuple[int, int]) -> float:
    """Return the z-score with which orientation separates two classes, or 0 if their appearance does so too."""
    first, second = (sample.labels == label for label in pair)
    standard_error = np.sqrt(1 / first.sum() + 1 / second.sum()) / 4  # of a balanced accuracy at chance
    accuracy = _cross_validate_pair(antisymmetric, sample, pair, has_bias=False)
    if (z_score := float((accuracy - 0.5) / standard_error)) < SCREENING_Z_SCORE:
        return 0
    is_opposed = first @ antisymmetric @ second < 0  # a mirror pair's mean orientations are each other's negation
    if not is_opposed or _has_brightness_difference(sample, pair):
        return 0
    weights = first / first.sum() - second / second.sum()
    if accuracy > _cross_validate_pair(symmetric, sample, pair, has_bias=True) + max(1.5 * standard_error, 0.1):
        return z_score
    # In video frames either classifier can memorise the individuals, which the class means cannot.
    return z_score if weights @ antisymmetric @ weights > MIN_MEAN_RATIO * (weights @ symmetric @ weights) else 0


def _has_brightness_difference(sample: _CropSample, pair: tuple[int, int]) -> bool:
    """Return whether brightness, which edge histograms ignore, separates two classes."""
    first, second = (_measure_brightness(sample.crops[sample.labels == label]) for label in pair)
    return bool(abs(first.mean() - second.mean()) > first.std() + second.std() + 8)


def _measure_brightness(crops: NDArray) -> NDArray:
    return crops[:, _CROP_SIDE // 4 : -_CROP_SIDE // 4, _CROP_SIDE // 4 : -_CROP_SIDE // 4].mean((1, 2))


def _cross_validate_pair(gram: NDArray, sample: _CropSample, pair: tuple[int, int], has_bias: bool) -> float:
    """Return the balanced accuracy of kernel ridge regression between two classes, leaving out one image at a time."""
    indices = np.flatnonzero(np.isin(sample.labels, pair))
    kernel = gram[np.ix_(indices, indices)].astype(np.float64)
    is_first = sample.labels[indices] == pair[0]
    targets = is_first - (is_first.mean() if has_bias else 0.5)
    inverse = np.linalg.inv(kernel / max(kernel.diagonal().mean(), 1e-9) + np.eye(len(indices)))
    same_image = sample.images[indices, None] == sample.images[indices]
    predictions = targets - np.linalg.solve(inverse * same_image, inverse @ targets)  # the closed form
    return float((predictions[is_first] > 0).mean() + (predictions[~is_first] < 0).mean()) / 2


def _compute_polar_similarity(squares: NDArray) -> tuple[NDArray, NDArray]:
    """Return the (objects, objects) unmirrored and mirrored similarities, each maximised over rotations."""
    border = np.concatenate([squares[:, 0], squares[:, -1], squares[:, :, 0], squares[:, :, -1]], 1)
    mass = np.abs(squares - np.median(border, 1)[:, None, None]) + 1e-3
    weights, grid = mass**2 / (mass**2).sum((1, 2), keepdims=True), np.arange(_CROP_SIDE)
    y, x = weights.sum(2) @ grid, weights.sum(1) @ grid
    spread = np.sqrt((weights.sum(2) @ grid**2 - y**2 + weights.sum(1) @ grid**2 - x**2).clip(0))
    radii = spread[:, None, None] * np.linspace(0.3, 1.7, _RADIAL_BINS)[:, None]
    angles = np.arange(_ANGULAR_BINS) * 2 * np.pi / _ANGULAR_BINS
    ys, xs = (
        (centre[:, None, None] + radii * function(angles)).round().clip(0, _CROP_SIDE - 1).astype(int)
        for centre, function in ((y, np.sin), (x, np.cos))
    )
    vectors = normalise_vectors(mass[np.arange(len(mass))[:, None, None], ys, xs].reshape(len(mass), -1), 1e-6)
    polar = vectors.reshape(-1, _RADIAL_BINS, _ANGULAR_BINS)
    best = np.full((2, len(polar), len(polar)), -1, np.float32)
    for rotation in range(_ANGULAR_BINS):
        for similarity, view in zip(best, (polar, polar[..., ::-1]), strict=True):
            np.maximum(similarity, np.roll(view, rotation, 2).reshape(len(polar), -1) @ vectors.T, out=similarity)
    return best[0], best[1]


def _count_confusions(similarity: NDArray, labels: NDArray, images: NDArray) -> Counter[tuple[int, int]]:
    """Count (class, class of the nearest object in another image) pairs."""
    matches = labels[np.where(images[:, None] == images, -np.inf, similarity).argmax(1)]
    return Counter(zip(labels.tolist(), matches.tolist(), strict=True))


def _find_swapped_pair(
    unmirrored: NDArray, mirrored: NDArray, labels: NDArray, images: NDArray
) -> tuple[int, int] | None:
    before, after = (_count_confusions(similarity, labels, images) for similarity in (unmirrored, mirrored))
    totals = np.bincount(labels)
    for (a, b), _ in after.most_common():
        # A true mirror pair swaps both ways, and each class loses what the other gains.
        swap_counts = [min(after[x, y] - before[x, y], before[x, x] - after[x, x]) for x, y in ((a, b), (b, a))]
        if (
            a != b
            and swap_counts[0] >= MIN_SWAPPED_FRACTION * totals[a]
            and swap_counts[1] >= MIN_SWAPPED_FRACTION * totals[b]
        ):
            chance = np.sqrt(after[a, b] + before[a, b] + after[b, a] + before[b, a])
            if sum(swap_counts) >= MIN_Z_SCORE * chance:
                return a, b
    return None


def _find_position_dependent_pair(
    records: Sequence[Record], names: list[str], sample: _CropSample, similarity: NDArray
) -> tuple[int, int] | None:
    """Return two classes of the same appearance, of which the first is nearly always left of the second."""
    class_ids = {name: label for label, name in enumerate(names)}
    centres = defaultdict(list)
    order_counts: Counter[tuple[int, int]] = Counter()
    for record in records[:: len(records) // 2000 + 1]:
        positions = defaultdict(list)
        for name, x in zip(record.names, record.normalised_boxes[:, ::2].mean(1).tolist(), strict=True):
            positions[class_ids[name]].append(x)
            centres[class_ids[name]].append(x)
        order_counts.update(
            combinations(sorted(positions, key=lambda label: sum(positions[label]) / len(positions[label])), 2)
        )
    left_fractions = {label: np.mean(np.array(xs) < 0.5) for label, xs in centres.items() if len(xs) >= 15}
    pairs = {(a, b) for (a, b), count in order_counts.items() if count >= 15 and order_counts[b, a] <= count / 30}
    pairs |= {
        (a, b) for a in left_fractions if left_fractions[a] > 0.95 for b in left_fractions if left_fractions[b] < 0.05
    }
    brightness = _measure_brightness(sample.crops)
    labels = sample.labels
    for a, b in sorted(pairs):
        indices = np.flatnonzero((labels == a) | (labels == b))
        if min((labels == a).sum(), (labels == b).sum()) < 10:
            continue
        similarities = (similarity[np.ix_(indices, indices)], -np.abs(brightness[indices, None] - brightness[indices]))
        confusions = [_count_confusions(matrix, labels[indices], sample.images[indices]) for matrix in similarities]
        if all(c[a, a] / (labels == a).sum() + c[b, b] / (labels == b).sum() < 1.5 for c in confusions):
            return a, b
    return None
