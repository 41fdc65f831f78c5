"""Decode any image into upright 8-bit RGB."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from io import BytesIO
from math import ceil
from os import PathLike
from typing import IO, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

from anchordet.data.images.intensity import Intensity, Range, choose_range, convert_to_uint8, measure_range
from anchordet.data.images.rasters import Raster, open_raster, select_bands
from anchordet.data.record import FileReadError

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".webp", ".tif", ".tiff", ".avif", ".heic", ".heif")
FILL_COLOUR = (124, 116, 104)  # ImageNet's mean, which normalises to the zeros that a convolution pads with
THUMBNAIL_SIDE = 32
MAX_PIXELS = 150_000_000
MAX_BYTES = 1 << 30
JPEG_END = b"\xff\xd9"
MAX_MISSING_FRACTION = 0.05  # of a truncated JPEG's rows
MIN_DIGEST_LEVELS = 4
EXIF_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

ImageSource = str | PathLike[str] | Image.Image | BytesIO | NDArray


class ImageMetadata(NamedTuple):
    size: tuple[int, int]  # upright
    orientation: int  # EXIF's, 1 to 8
    digest: bytes  # of the decoded pixels
    thumbnail: bytes  # upright, grey, THUMBNAIL_SIDE square
    page_count: int


@contextmanager
def _open_source(source: str | PathLike[str] | Image.Image | BytesIO) -> Iterator[Image.Image | Raster]:
    if isinstance(source, Image.Image):
        yield open_raster(None, source) or source
        return
    name = "the bytes given" if isinstance(source, BytesIO) else source
    try:
        with nullcontext(source) if isinstance(source, BytesIO) else open(source, "rb") as file:
            if file.seek(0, 2) > MAX_BYTES:
                raise ValueError(f"the file is over the limit of {MAX_BYTES >> 20} MiB")
            image = _open_file(file)
            _check_pixel_count(image.size)
            yield image
    except Image.DecompressionBombError as error:
        raise FileReadError(name, f"the image is over the limit of {MAX_PIXELS // 10**6} megapixels") from error
    except Image.UnidentifiedImageError as error:
        raise FileReadError(name, "not a JPEG, PNG, BMP, WebP, TIFF, AVIF or HEIC image") from error
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError) as error:
        raise FileReadError(name, f"cannot read the image: {getattr(error, 'strerror', None) or error}") from error


def _check_pixel_count(size: Sequence[int]) -> None:
    if size[0] * size[1] > MAX_PIXELS:
        raise Image.DecompressionBombError


def _open_file(file: IO[bytes]) -> Image.Image | Raster:
    file.seek(4)
    if file.read(8) in (b"ftypheic", b"ftypheix", b"ftypheim", b"ftypheis", b"ftyphevc", b"ftypmif1", b"ftypmsf1"):
        file.seek(0)
        if b"avif" not in file.read(48):
            # The class is used directly, since registering it would change Pillow for the whole process.
            try:
                from pi_heif import HeifImageFile
            except ImportError as error:
                raise ValueError("HEIC needs the extra `heic`: pip install '.[heic]'") from error

            file.seek(0)
            return HeifImageFile(file)
    try:
        image = Image.open(file, formats=("JPEG", "PNG", "BMP", "WEBP", "TIFF", "GIF", "AVIF"))
    except Image.UnidentifiedImageError:
        if raster := open_raster(file, None):
            return raster
        raise
    _check_pixel_count(image.size)
    if image.format == "JPEG":
        file.seek(-len(JPEG_END), 2)
        return image if file.read() == JPEG_END else _open_unterminated_jpeg(file)
    return open_raster(file, image) or image


def _open_unterminated_jpeg(file: IO[bytes]) -> Image.Image:
    """Open a JPEG with appended data or a missing end marker. Reject it if over `MAX_MISSING_FRACTION` is lost."""
    file.seek(0)
    content = file.read()

    def load_reduced(data: bytes) -> NDArray[np.uint8]:
        (image := Image.open(BytesIO(data))).draft("L", (1, 1))
        return np.asarray(image.convert("L"))

    with suppress(OSError):
        load_reduced(content)
        return Image.open(BytesIO(content))
    pixels = load_reduced(content + JPEG_END)
    missing_count = np.cumprod((pixels == 128).all(1)[::-1]).sum()  # libjpeg fills missing blocks with grey
    if missing_count > MAX_MISSING_FRACTION * len(pixels):
        raise ValueError(f"the file is truncated, and lacks the bottom {missing_count / len(pixels):.0%} of the image")
    return Image.open(BytesIO(content + JPEG_END))


def _get_orientation(image: Image.Image | Raster) -> int:
    value = image.orientation if isinstance(image, Raster) else image.getexif().get(ExifTags.Base.Orientation)
    return int(value) if value in EXIF_TRANSPOSES else 1


def _apply_orientation(image: Image.Image, orientation: int) -> Image.Image:
    return image.transpose(EXIF_TRANSPOSES[orientation]) if orientation > 1 else image


def _get_upright_size(size: tuple[int, int], orientation: int) -> tuple[int, int]:
    return (size[1], size[0]) if orientation >= 5 else size


def decode_image(
    source: ImageSource, min_side: int | Callable[[int, int], tuple[int, int]], intensity: Intensity = "per_image"
) -> tuple[Image.Image, tuple[float, float], tuple[int, int]]:
    """Decode `source` to upright RGB.

    Args:
        source: A path, an encoded file in memory, a Pillow image, or a (height, width[, bands]) array.
        min_side: A JPEG file is decoded at 1/2, 1/4 or 1/8 scale if both sides stay at least this long. It may be a
            function from the file's width and height to the minimum ones.
        intensity: The mapping for samples of more than 8 bits.

    Returns:
        The image, the width and height that the original covers in it, and the upright original's size.
    """
    if isinstance(source, np.ndarray):
        rgb = _convert_array(source, intensity)
        return rgb, rgb.size, rgb.size
    with _open_source(source) as image:
        size, draft = image.size, None
        if isinstance(image, Raster):
            rgb = _convert_samples(image.read_page(0), intensity)
        else:
            if image is not source:
                draft = image.draft(None, min_side(*size) if callable(min_side) else (min_side, min_side))
            image.load()  # Pillow applies a TIFF's orientation here, and drops its orientation tag
            rgb = _convert_to_rgb(image)
        size, extent = (size, draft[1][2:]) if draft else (rgb.size, rgb.size)
        orientation = _get_orientation(image)
    upright = _apply_orientation(rgb, orientation)
    return upright, upright.size if orientation > 1 else extent, _get_upright_size(size, orientation)


def _convert_array(array: NDArray, intensity: Intensity) -> Image.Image:
    """Floats from 0 to 1 map to 0 to 255, unless `intensity` is a range that was fitted to such floats."""
    has_own_range = not isinstance(intensity, str) and intensity[1] < 2
    if array.dtype.kind == "f" and not has_own_range and array.min() >= 0 and array.max() <= 1.001:
        return _convert_to_rgb(Image.fromarray(convert_to_uint8(array, (0, 1))))
    if array.ndim == 3 and isinstance(intensity, str):
        if array.dtype.kind == "f" and array.min() < 0:
            cause = f"its floats range from {array.min():.3g} to {array.max():.3g}; pass pixels that are not normalised"
            raise FileReadError("the array given", cause)
        intensity = "per_image"  # no model trained on `bit_depth` arrays, and the high byte may be black
    return _convert_samples(select_bands(array), intensity)


def _convert_samples(samples: NDArray, intensity: Intensity) -> Image.Image:
    if samples.dtype != np.uint8:
        samples = convert_to_uint8(samples, choose_range(samples, intensity))
    return Image.fromarray(samples).convert("RGB")


def _convert_to_rgb(image: Image.Image) -> Image.Image:
    if image.has_transparency_data and _is_alpha((image := image.convert("RGBA")).getchannel("A")):
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    return image if image.mode == "RGB" else image.convert("RGB")


def _is_alpha(band: Image.Image) -> bool:
    """Return whether `band` is mostly opaque where it is not 0. Writers also tag near-infrared bands as alpha."""
    _, *partial_counts, opaque_count = band.histogram()
    return 4 * opaque_count >= sum(partial_counts)


def has_high_bit_depth(source: BytesIO) -> bool:
    """Return whether the encoded image is read as raw samples, to which an `Intensity` applies."""
    with _open_source(source) as image:
        return isinstance(image, Raster)


def measure_intensity(path: str) -> Range | None:
    """Return the range of the samples in the file `path`, or None if they have 8 bits."""
    with _open_source(path) as image:
        samples = image.read_page(0) if isinstance(image, Raster) else None
    return None if samples is None or samples.dtype == np.uint8 else measure_range(samples)


def read_image_metadata(path: str) -> ImageMetadata:
    """Decode `path`, at reduced size if the format allows, to validate and fingerprint it. Raises `FileReadError`."""
    with _open_source(path) as image:
        orientation = _get_orientation(image)
        page_count = _count_pages(image)
        draft = None
        is_upright = not isinstance(image, Raster) and image.format == "TIFF"
        size = image.size if is_upright else _get_upright_size(image.size, orientation)
        if isinstance(image, Raster):
            pixels = _convert_samples(samples := image.read_page(0), "per_image")
            content = _get_digest_content(samples)
        else:
            draft = image.draft("L", (4 * THUMBNAIL_SIDE, 4 * THUMBNAIL_SIDE))
            image.load()
            pixels = image if image.mode == "L" and not image.has_transparency_data else _convert_to_rgb(image)
            content = pixels.tobytes()
        digest = hashlib.sha256(b"%d %d " % pixels.size)
        digest.update(content)
        grey = pixels.convert("L")
        thumbnail = grey.resize((THUMBNAIL_SIDE,) * 2, Image.Resampling.BILINEAR, draft[1] if draft else None, 6)
        thumbnail = _apply_orientation(thumbnail, _get_orientation(image))
    return ImageMetadata(size, orientation, digest.digest()[:8], thumbnail.tobytes(), page_count)


def _get_digest_content(samples: NDArray) -> bytes:
    """Return the `bit_depth` pixels, which format 2 hashed, or the raw `samples` if that mapping loses the image."""
    pixels = np.asarray(_convert_samples(samples, "bit_depth"))
    return (pixels if np.ptp(pixels) >= MIN_DIGEST_LEVELS and not (samples < 0).any() else samples).tobytes()


def _count_pages(image: Image.Image | Raster) -> int:
    """Count TIFF pages and GIF frames. The extra frames of other formats are previews and depth maps."""
    if isinstance(image, Raster):
        return image.page_count
    return getattr(image, "n_frames", 1) if image.format in ("TIFF", "GIF") else 1


def read_extra_pages(path: str, intensity: Intensity = "per_image") -> Iterator[Image.Image]:
    """Yield the pages of a TIFF or the frames of a GIF, from the second on, as upright RGB."""
    with _open_source(path) as image:
        for page in range(1, _count_pages(image)):
            if isinstance(image, Raster):
                yield _apply_orientation(_convert_samples(image.read_page(page), intensity), _get_orientation(image))
            else:
                image.seek(page)
                _check_pixel_count(image.size)
                yield load_upright_image(image, intensity=intensity).copy()


def load_upright_image(
    source: ImageSource, min_side: int = MAX_PIXELS, intensity: Intensity = "per_image"
) -> Image.Image:
    """Return the image that `decode_image` gives for the same arguments."""
    return decode_image(source, min_side, intensity)[0]


def crop_regions(
    path: str, size: tuple[int, int], regions: NDArray, sizes: Sequence[tuple[int, int]]
) -> list[Image.Image]:
    """Crop and resize regions of the file `path`, decoding it at the lowest sufficient scale.

    Args:
        path: The image file.
        size: Its upright width and height.
        regions: (N, 4) boxes in pixels.
        sizes: The output width and height of each region.
    """
    scale = min(1, (np.array(sizes) / (regions[:, 2:] - regions[:, :2]).clip(1)).max())
    image, extent, _ = decode_image(path, ceil(scale * min(size)))
    boxes = np.minimum(regions * np.tile(np.divide(extent, size), 2), image.size * 2).tolist()
    return [
        image.resize(crop_size, Image.Resampling.BILINEAR, tuple(box))
        for box, crop_size in zip(boxes, sizes, strict=True)
    ]
