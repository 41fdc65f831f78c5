"""Decide at full resolution whether two aligned images are one exposure.

Re-encoding, resizing and a brightness change leave a small residual that grows with the local contrast. Another
exposure of the same scene leaves either a local residual, such as a defect, or independent sensor noise.
"""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile

from anchordet.data.images.decoding import load_upright_image
from anchordet.data.record import FileReadError
from anchordet.data.splits.nearest_neighbours import make_dct_basis, orient_images

CELL_SIDE = 4  # pixels; residuals are averaged over cells, which cancels noise and keeps small objects
# A cell's residual may reach the tolerance, in grey levels, plus a factor times the local gradient.
LUMA_TOLERANCE, CHROMA_TOLERANCE = 9.0, 14.0
GRADIENT_FACTOR, RESIZED_GRADIENT_FACTOR = 0.5, 1.2
OUTLIER_FACTOR = 4  # times the 90th percentile residual at edges; caps the tolerance of an unedited pair
MAX_NOISE_BLOCKS = 4096
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
_DCT = make_dct_basis(8)
_FREQUENCIES = np.add.outer(np.arange(8), np.arange(8))
_LOW_BAND, _HIGH_BAND = (_FREQUENCIES >= 1) & (_FREQUENCIES <= 3), _FREQUENCIES >= 6


class _AlignedPair(NamedTuple):
    """Two (height, width, 3) images of one size and orientation."""

    brighter: NDArray[np.float32]
    mapped: NDArray[np.float32]  # the darker image, after the tone curve that fits it to `brighter`
    is_resized: bool
    is_tone_changed: bool
    gain: float  # of the tone curve, which also amplifies the darker image's compression error
    symmetry: int
    encodings: list[tuple[bytes, list[int]]]  # from `read_encoding`


def is_same_exposure(path: str, other_path: str, symmetry: int) -> bool:
    """Return whether two files show one exposure. `symmetry` orients the second. Raises `FileReadError`."""
    pair = _align_images(path, other_path, symmetry)
    return not _has_local_difference(pair) and not _has_independent_noise(pair)


def is_new_exposure(path: str, other_path: str, symmetry: int) -> bool:
    """Return whether each image has sensor noise that the other lacks. Local differences are ignored."""
    return _has_independent_noise(_align_images(path, other_path, symmetry))


def _align_images(path: str, other_path: str, symmetry: int) -> _AlignedPair:
    other = np.moveaxis(orient_images(np.moveaxis(np.asarray(load_upright_image(other_path)), 2, 0), symmetry), 0, 2)
    images = [load_upright_image(path), Image.fromarray(other)]
    size = min(image.width for image in images), min(image.height for image in images)
    resized = [image if image.size == size else image.resize(size, Image.Resampling.BICUBIC) for image in images]
    arrays = [np.asarray(image) for image in resized]
    if any((array[::4, ::4, 0] == array[::4, ::4, 2]).all() for array in arrays):  # one may be a greyscale copy
        arrays = [np.asarray(image.convert("L").convert("RGB")) for image in resized]
    darker, brighter = sorted(arrays, key=lambda array: array[::4, ::4].mean())
    curve = _fit_tone_curve(darker, brighter)
    used_levels = darker[::4, ::4]
    is_tone_changed = bool(np.abs(curve[used_levels] - used_levels).mean() > 1)
    gain = float(curve[used_levels].std() + 1) / float(used_levels.std() + 1)
    return _AlignedPair(
        brighter.astype(np.float32),
        curve[darker],
        images[0].size != images[1].size,
        is_tone_changed,
        gain,
        symmetry,
        [read_encoding(path), read_encoding(other_path)],
    )


def _fit_tone_curve(source: NDArray[np.uint8], target: NDArray[np.uint8]) -> NDArray[np.float32]:
    """Return a 256-entry lookup table: a quadratic that all channels share, so that a change of colour remains."""
    x, y = (np.asarray(Image.fromarray(image).reduce(CELL_SIDE), np.float64).ravel() for image in (source, target))
    step = 3 * (len(x) // 30_000) + 1
    x, y = x[::step], y[::step]
    if (is_unclipped := (y < 235) & (x > 8)).mean() > 0.1:
        x, y = x[is_unclipped], y[is_unclipped]
    levels = np.arange(256.0)
    terms, table_terms = (np.vander((values - x.mean()) / 128, 3) for values in (x, levels))
    # The ridge keeps the curve near an offset where the image has few distinct levels.
    coefficients = np.linalg.solve(terms.T @ terms + np.diag([3e-4, 1e-4, 0]) * len(x), terms.T @ (y - x))
    return (levels + table_terms @ coefficients).clip(0, 255).astype(np.float32)


def _has_local_difference(pair: _AlignedPair) -> bool:
    is_edited = pair.is_resized or pair.is_tone_changed
    factor = RESIZED_GRADIENT_FACTOR if is_edited else GRADIENT_FACTOR
    lumas = pair.brighter @ _LUMA, pair.mapped @ _LUMA
    # The smaller of the two gradients, so that an object in only one image does not raise its own tolerance.
    gradient = np.minimum(*(_measure_gradient(luma) for luma in lumas))
    residual = np.abs(_pool_plane(lumas[0] - lumas[1], CELL_SIDE))
    tolerance = LUMA_TOLERANCE + factor * gradient
    is_edge = gradient > LUMA_TOLERANCE
    if not is_edited and pair.encodings[0] == pair.encodings[1] and is_edge.any():
        # Where nearly all edges agree closely, an outlier is an object that moved by a pixel or two.
        step = np.reshape(pair.encodings[0][1], (8, 8))[_LOW_BAND].mean()
        tolerance = np.minimum(
            tolerance, max(LUMA_TOLERANCE, 1.7 * step, OUTLIER_FACTOR * np.quantile(residual[is_edge], 0.9))
        )
    if (residual > tolerance).any():
        return True
    for channel in (0, 2):  # JPEG stores the two colour differences at half resolution, and coarsely
        chromas = [_pool_plane(image[..., channel] - luma, 2) for image, luma in zip(pair[:2], lumas, strict=True)]
        gradient = np.minimum(*(_measure_gradient(chroma) for chroma in chromas))
        if (np.abs(_pool_plane(chromas[0] - chromas[1], CELL_SIDE)) > 2 * (CHROMA_TOLERANCE + gradient)).any():
            return True
    return False


def _pool_plane(plane: NDArray[np.float32], side: int) -> NDArray[np.float32]:
    return np.asarray(Image.fromarray(plane).reduce(side))


def _measure_gradient(plane: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return each cell's mean absolute gradient, as the maximum over the cell and its eight neighbours."""
    padded = np.pad(plane, ((0, 1), (0, 1)), "edge")
    cells = _pool_plane(np.maximum(np.abs(padded[1:, :-1] - plane), np.abs(padded[:-1, 1:] - plane)), CELL_SIDE)
    cells = np.pad(cells, 1, "edge")
    rows = np.maximum(np.maximum(cells[:-2], cells[1:-1]), cells[2:])
    return np.maximum(np.maximum(rows[:, :-2], rows[:, 1:-1]), rows[:, 2:])


def _has_independent_noise(pair: _AlignedPair) -> bool:
    """Return whether flat blocks differ by more than JPEG quantisation explains, with equal noise in both images."""
    if pair.is_resized or min(pair.brighter.shape[:2]) < 16:
        return False  # resampling removes most of the noise, and adds an error of its own
    first, second = _compute_flat_block_spectra(pair)
    if not len(first):
        return False
    has_same_encoding = pair.symmetry == 0 and pair.encodings[0] == pair.encodings[1]
    tables = np.reshape([table for _, table in pair.encodings], (2, 8, 8))
    quantisation_variance = float((tables[:, _LOW_BAND] ** 2).mean(1).sum()) / 12 * max(pair.gain, 1) ** 2
    if has_same_encoding and not pair.is_tone_changed:
        quantisation_variance /= 10  # quantising again on the same grid with the same table changes almost nothing
    residuals = [float(((first - second)[:, band] ** 2).mean()) for band in (_LOW_BAND, _HIGH_BAND)]
    if residuals[0] < 1.5 * quantisation_variance + 0.3:
        return False
    # Blur, added noise and other codecs change one image's energy by about that of the residual.
    bands = [_LOW_BAND] if residuals[1] < 0.7 * residuals[0] else [_LOW_BAND, _HIGH_BAND]
    imbalances = [_measure_imbalance(first[:, band], second[:, band]) for band in bands]
    # One camera encodes its files alike, so the encodings decide where the imbalance is uncertain.
    sign = -1 if has_same_encoding else 1
    return all(imbalance + sign * uncertainty < 0.5 for imbalance, uncertainty in imbalances)


def _compute_flat_block_spectra(pair: _AlignedPair) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """Return each image's (blocks, 8, 8) DCT coefficients, for the flatter half of the unclipped 8 x 8 blocks."""
    stride = 8 * (1 + int(np.sqrt(pair.brighter[..., 0].size / 64 / (4 * MAX_NOISE_BLOCKS))))
    first, second = (
        sliding_window_view(image @ _LUMA, (8, 8))[::stride, ::stride].reshape(-1, 8, 8) for image in pair[:2]
    )
    means, variances = first.mean((1, 2)), (first + second).var((1, 2))
    # Uniform padding has no noise, and neither have clipped highlights and shadows.
    usable = np.flatnonzero((means > 3) & (means < 250) & (variances > 0.05))
    flat = usable[np.argsort(variances[usable])[: (len(usable) + 1) // 2]]
    return _DCT @ first[flat] @ _DCT.T, _DCT @ second[flat] @ _DCT.T


def _measure_imbalance(first: NDArray[np.float32], second: NDArray[np.float32]) -> tuple[float, float]:
    """Return the energy difference over the residual's energy, and its uncertainty from sampling and gain errors."""
    differences, residual = first**2 - second**2, float(((first - second) ** 2).mean()) + 1e-6
    uncertainty = 2 * differences.std() / np.sqrt(differences.size) + 0.005 * (first**2).mean()
    return abs(float(differences.mean())) / residual, float(uncertainty) / residual


def read_encoding(path: str) -> tuple[bytes, list[int]]:
    """Return the file's signature and its 64 luma quantisation steps, which are zeros unless it is a JPEG."""
    try:
        with open(path, "rb") as file:
            signature = file.read(2)
            file.seek(0)
            tables = JpegImageFile(file).quantization if signature == b"\xff\xd8" else {}
    except (OSError, SyntaxError) as error:
        raise FileReadError(path, f"cannot read the image header: {error}") from error
    return signature, list(next(iter(tables.values()), [0] * 64))
