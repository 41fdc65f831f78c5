"""Read the samples of images that have more than 8 bits, or more bands than Pillow reads."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
GDAL_NO_DATA_TAG = 42113
PNG_BIT_DEPTH_OFFSET = 24
MAX_SAMPLE_BYTES = 1 << 32


class Raster(NamedTuple):
    size: tuple[int, int]  # as stored, before `orientation` is applied
    orientation: int | None  # EXIF's
    page_count: int
    read_page: Callable[[int], NDArray]  # gives (height, width) or (height, width, 3) samples; NaN where missing


def open_raster(file: IO[bytes] | None, image: Image.Image | None) -> Raster | None:
    """Return a `Raster`, or None if 8 bits suffice. `image` is what Pillow opened from `file`; either may be None."""
    if image is not None and (image.mode.startswith("I") or image.mode == "F"):
        if file is None:  # the caller's own image, at its current page
            samples = np.asarray(image)
            return Raster(image.size, _get_orientation(image), 1, lambda _: samples)
        if image.format == "TIFF":  # Pillow applies a TIFF's orientation itself
            return Raster(image.size, None, getattr(image, "n_frames", 1), partial(_read_grey_tiff_page, image))
        return Raster(image.size, _get_orientation(image), 1, lambda _: np.asarray(image))
    if file is None:
        return None
    file.seek(0)
    header = file.read(PNG_BIT_DEPTH_OFFSET + 1)
    if image is not None and image.format == "PNG" and header[PNG_BIT_DEPTH_OFFSET] == 16:
        return Raster(image.size, _get_orientation(image), 1, lambda _: _read_png(file))
    if header.startswith(TIFF_SIGNATURES):
        bit_depths = getattr(image, "tag_v2", {}).get(ExifTags.Base.BitsPerSample, ())
        if image is None or (image.mode.startswith("RGB") and max(bit_depths, default=0) > 8):
            return _open_tiff(file)
    return None


def select_bands(samples: NDArray) -> NDArray:
    """Return the first three bands of (height, width, bands) `samples`, or only the first if there are fewer."""
    return samples if samples.ndim == 2 else samples[..., :3] if samples.shape[2] >= 3 else samples[..., 0]


def _get_orientation(image: Image.Image) -> int | None:
    return image.getexif().get(ExifTags.Base.Orientation)


def _read_grey_tiff_page(image: Any, index: int) -> NDArray:
    image.seek(index)
    if 4 * image.width * image.height > MAX_SAMPLE_BYTES:
        raise Image.DecompressionBombError
    return _mask_no_data(np.asarray(image), image.tag_v2.get(GDAL_NO_DATA_TAG))


def _read_png(file: IO[bytes]) -> NDArray:
    file.seek(0)
    return select_bands(_import_decoder("imagecodecs").png_decode(file.read()))


def _open_tiff(file: IO[bytes]) -> Raster:
    file.seek(0)
    pages = [page for page in _import_decoder("tifffile").TiffFile(file).pages if not (page.is_reduced or page.is_mask)]
    if not pages or any(page.dtype is None or page.dtype.kind not in "uif" for page in pages):
        raise ValueError("the TIFF has no page of integer or float samples")
    if any(page.nbytes > MAX_SAMPLE_BYTES for page in pages):
        raise ValueError(f"the samples of a page are over the limit of {MAX_SAMPLE_BYTES >> 30} GiB")

    def read_page(index: int) -> NDArray:
        page = pages[index]
        planes = page.asarray(squeeze=False)[:, 0]  # (separate bands, height, width, interleaved bands)
        samples = np.moveaxis(planes, 0, 2).reshape(page.imagelength, page.imagewidth, -1)
        return _mask_no_data(select_bands(samples), page.tags.valueof(GDAL_NO_DATA_TAG))

    orientation = pages[0].tags.valueof(ExifTags.Base.Orientation)
    return Raster((pages[0].imagewidth, pages[0].imagelength), orientation, len(pages), read_page)


def _mask_no_data(samples: NDArray, no_data: str | None) -> NDArray:
    with suppress(ValueError):  # the tag is absent, or holds no number
        if np.any(is_missing := samples == float(no_data or "")):
            return np.where(is_missing, np.float32("nan"), samples)
    return samples


def _import_decoder(name: str) -> ModuleType:
    """Import the module `name`, which the torch-free install may lack."""
    try:
        return import_module(name)
    except ImportError as error:
        raise ValueError("this image format needs: pip install tifffile imagecodecs") from error
