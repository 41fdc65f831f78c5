"""Find the affine transform between an image and its augmented copy: rotated, cropped, sheared or mirrored.

Coordinates run from -0.5 to 0.5 across each image. A transform is a (2, 3) matrix from the first image to the second.
"""

from functools import lru_cache
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from PIL import Image

SEARCH_SIDE, TEMPLATE_SIDE = 28, 12  # pixels of the second image, and of the template that slides over it
ANGLES = np.radians(np.arange(0, 360, 10))
SCALES = 1.15 ** np.arange(-5, 6)
REFINED_HYPOTHESES = 10
REFINEMENT_STEPS = 10
BLUR_SIGMA = 2.0  # pixels at each resolution
MIN_OVERLAP = 0.2  # of the first image


class Registration(NamedTuple):
    transform: NDArray[np.float64]
    correlation: float  # of the band-pass filtered images, where they overlap and the second is not black padding


def register_images(first: Image.Image, second: Image.Image, sides: tuple[int, ...]) -> Registration:
    """Register two greyscale images, refining at each resolution of `sides`. The last gives the correlation."""
    hypotheses = _search_transforms(first, second)
    for side in sides:
        planes = _apply_band_pass(first, side), _apply_band_pass(second, side), _compute_content_mask(second, side)
        best = max(
            (_refine_transform(*planes, transform) for transform in hypotheses), key=lambda result: result.correlation
        )
        hypotheses = [best.transform]
    return best


def sample_bilinear(plane: NDArray, points: NDArray) -> NDArray:
    """Interpolate a (height, width, ...) `plane` bilinearly at (..., 2) points (x, y), clamped to its edges."""
    height, width = plane.shape[:2]
    x = ((points[..., 0] + 0.5) * width - 0.5).clip(0, width - 1.001)
    y = ((points[..., 1] + 0.5) * height - 0.5).clip(0, height - 1.001)
    column, row = x.astype(int), y.astype(int)
    x_weights, y_weights = (
        np.expand_dims(part, tuple(range(part.ndim, part.ndim + plane.ndim - 2))) for part in (x - column, y - row)
    )
    top = plane[row, column] * (1 - x_weights) + plane[row, column + 1] * x_weights
    return (
        top * (1 - y_weights)
        + (plane[row + 1, column] * (1 - x_weights) + plane[row + 1, column + 1] * x_weights) * y_weights
    )


def resize_plane(image: Image.Image, side: int) -> NDArray[np.float32]:
    """Return the greyscale `image` as (side, side) floats."""
    return np.asarray(image.convert("F").resize((side, side), Image.Resampling.BILINEAR))


def make_grid(side: int) -> NDArray[np.float64]:
    """Return the (side * side, 2) pixel centres of a square image, row by row."""
    centres = (np.arange(side) + 0.5) / side - 0.5
    return np.stack(np.meshgrid(centres, centres), -1).reshape(-1, 2)


def apply_transform(transform: NDArray, points: NDArray) -> NDArray:
    """Map (..., 2) `points` by the (2, 3) `transform`."""
    return points @ transform[:, :2].T + transform[:, 2]


def compute_correlation(first: NDArray, second: NDArray) -> float:
    """Return the Pearson correlation of two arrays of equal size, or 0 if either is constant."""
    return float(normalise_vectors(first.ravel()) @ normalise_vectors(second.ravel()))


def normalise_vectors(vectors: NDArray, min_norm: float = 1e-3) -> NDArray:
    """Centre (..., length) `vectors`, and divide each by its norm or by `min_norm` if that is larger."""
    centred = vectors - vectors.mean(-1, keepdims=True)
    return centred / np.linalg.norm(centred, axis=-1, keepdims=True).clip(min_norm)


def _apply_band_pass(image: Image.Image, side: int) -> NDArray[np.float32]:
    """Remove low frequencies, in which unrelated images correlate, and compress the edges of padding and cutouts."""
    small = resize_plane(image, side)
    blur = np.exp(-(np.subtract.outer(np.arange(side), np.arange(side)) ** 2) / (2 * BLUR_SIGMA**2))
    blur = (blur / blur.sum(1, keepdims=True)).astype(np.float32)
    detail = small - blur @ small @ blur.T
    return np.tanh(detail / (3 * np.median(np.abs(detail)) + 1))


def _compute_content_mask(image: Image.Image, side: int) -> NDArray[np.bool_]:
    """Return a mask without black padding and cutouts and their surroundings, unless black is part of the scene."""
    is_black = np.asarray(image.resize((side, side), Image.Resampling.BOX)) < 4
    content = ~sliding_window_view(np.pad(is_black, 3), (7, 7)).any((2, 3))
    return content if content.mean() > 0.4 else np.ones_like(content)


@lru_cache(maxsize=8)
def _make_linear_maps(aspect: float) -> NDArray[np.float64]:
    """Return (hypotheses, 2, 2) maps from the second image to the first. `aspect` is width / height."""
    stretch = np.diag([aspect, 1.0])
    maps = []
    for angle, scale, flip_sign in product(ANGLES, SCALES, (1, -1)):
        quarter_turns = np.round(angle / (np.pi / 2)) * np.pi / 2  # these also swap the image's sides
        remainder = np.linalg.inv(stretch) @ _make_rotation(angle - quarter_turns) @ stretch
        maps.append(scale * remainder @ _make_rotation(quarter_turns) @ np.diag([flip_sign, 1]))
    return np.array(maps)


def _make_rotation(angle: float) -> NDArray[np.float64]:
    return np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])


def _search_transforms(first: Image.Image, second: Image.Image) -> list[NDArray[np.float64]]:
    """Slide the centre of `first` over `second`, at every angle and scale. Return the best transforms."""
    maps = _make_linear_maps(round(first.width / first.height, 1) or 0.1)
    points = make_grid(TEMPLATE_SIDE) * TEMPLATE_SIDE / SEARCH_SIDE @ maps.swapaxes(1, 2)
    templates = normalise_vectors(sample_bilinear(_apply_band_pass(first, SEARCH_SIDE), points).astype(np.float32))
    patches = sliding_window_view(_apply_band_pass(second, SEARCH_SIDE), (TEMPLATE_SIDE, TEMPLATE_SIDE))
    scores = templates @ normalise_vectors(patches.reshape(-1, TEMPLATE_SIDE**2)).T
    transforms = []
    for index in np.argsort(-scores.max(1))[:REFINED_HYPOTHESES]:
        row, column = divmod(int(scores[index].argmax()), len(patches))
        centre = (np.array([column, row]) + TEMPLATE_SIDE / 2) / SEARCH_SIDE - 0.5
        transforms.append(np.column_stack([np.linalg.inv(maps[index]), centre]))
    return transforms


def _refine_transform(
    first: NDArray[np.float32], second: NDArray[np.float32], content: NDArray[np.bool_], transform: NDArray
) -> Registration:
    """Maximise the correlation by Gauss-Newton steps, within `content` and away from the borders."""
    grid = make_grid(len(first))
    is_inner = np.abs(grid).max(1) < 0.45
    grid, values = grid[is_inner], first.ravel()[is_inner]
    with_gradients = np.stack([second, *(np.array(np.gradient(second))[::-1] * len(second))], -1)
    best = Registration(transform, -1.0)
    for _ in range(REFINEMENT_STEPS):
        points = apply_transform(transform, grid)
        columns, rows = ((points + 0.5) * len(second)).astype(int).clip(0, len(second) - 1).T
        is_inside = (np.abs(points).max(1) < 0.45) & content[rows, columns]
        if is_inside.mean() < MIN_OVERLAP or not 0.15 < abs(np.linalg.det(transform[:, :2])) < 6:
            break
        warped, target = sample_bilinear(with_gradients, points[is_inside]), values[is_inside]
        correlation = compute_correlation(target, warped[:, 0])
        if correlation < best.correlation + 0.002:
            break
        best = Registration(transform, correlation)
        homogeneous = np.column_stack([grid[is_inside], np.ones(len(target))])
        jacobian = (warped[:, 1:, None] * homogeneous[:, None]).reshape(-1, 6)
        terms = np.column_stack([jacobian, warped[:, 0], homogeneous[:, 2]])
        step = np.linalg.solve(terms.T @ terms + 1e-6 * np.eye(8), terms.T @ target)
        transform = transform + step[:6].reshape(2, 3) / max(step[6], 0.3)  # step[6] is the fitted gain
    return best
