"""Convert the inputs of `Detector` to a sequence of single images."""

import io
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from anchordet.data.images.decoding import has_high_bit_depth, load_upright_image
from anchordet.data.record import FileReadError
from anchordet.inference.sources import find_files, is_live_source, is_video
from anchordet.inference.urls import RemoteImage, resolve_url
from anchordet.inference.video.frames import Frame, read_frames
from anchordet.system.errors import UserError

type InputImage = str | Image.Image | np.ndarray | io.BytesIO | Frame | FileReadError


def normalise_inputs(images: Any) -> Iterable[Any]:
    """Wrap a single input in a list. An integer is a camera index."""
    if isinstance(images, int) and not isinstance(images, bool):
        return [f"camera:{images}"]
    is_single = isinstance(images, str | os.PathLike) or _is_encoded_image(images) or getattr(images, "ndim", 4) < 4
    return [images] if is_single or not isinstance(images, Iterable) else images


def expand_paths(images: Iterable[Any]) -> Iterator[Any]:
    """Replace each directory and glob in `images` by its files, and each image URL by its content."""
    for image in images:
        if not isinstance(image, str | os.PathLike):
            yield image
        elif is_live_source(image):
            yield resolve_url(str(image))
        elif (path := Path(image).expanduser()).is_dir() or (set(str(path)) & set("*?[") and not path.exists()):
            yield from find_files(path)
        else:
            yield path


def has_frames(image: Any) -> bool:
    """Return whether the input `image` names a video file, a camera or a stream."""
    return isinstance(image, str | os.PathLike) and (is_live_source(image) or is_video(Path(image)))


def read_inputs(images: Iterable[Any], bgr: bool = False) -> Iterator[InputImage]:
    """Yield each image, video frame or read error. Arrays are copied, since a caller may reuse its frame buffer."""
    for image in images:
        try:
            yield from read_frames(image) if has_frames(image) else [_convert_input(image, bgr)]
        except FileReadError as error:
            yield FileReadError(image.url, error.problem.cause) if isinstance(image, RemoteImage) else error


def _is_encoded_image(image: Any) -> bool:
    return isinstance(image, bytes | bytearray | memoryview) or hasattr(image, "read")


def _convert_input(image: Any, bgr: bool) -> InputImage:
    if isinstance(image, FileReadError):
        return image
    if isinstance(image, RemoteImage):
        return _convert_input(image.content, bgr)
    if isinstance(image, str | os.PathLike):
        return os.fspath(image)
    if isinstance(image, Image.Image):
        image.load()  # in this thread, since decoder threads must not share a file object
        return image
    if isinstance(image, io.TextIOBase):
        raise UserError("Open an image file in binary mode, with 'rb'.")
    if _is_encoded_image(image):
        content = io.BytesIO(image.read() if hasattr(image, "read") else image)
        return content if has_high_bit_depth(content) else load_upright_image(content)
    if hasattr(image, "detach"):  # a tensor, detected without importing torch
        image = (image.float() if image.is_floating_point() else image).detach().cpu()
        image = (image.permute(1, 2, 0) if image.ndim == 3 else image).numpy()
    if not isinstance(image, np.ndarray):
        raise UserError(
            f"An image must be a path, bytes, a file, a PIL image, an array or a tensor, not {type(image).__name__}."
        )
    return _convert_array(image, bgr)


def _convert_array(array: np.ndarray, bgr: bool) -> Image.Image | np.ndarray:
    if not array.size or not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (1, 3, 4))):
        raise UserError(
            "An array must be (height, width, channels) and a tensor (channels, height, width), "
            "with 1, 3 or 4 channels."
        )
    if array.dtype.kind not in "uif":
        raise UserError(f"Pixels must be integers or floats, not {array.dtype}.")
    array = array[..., 0] if array.shape[2:] == (1,) else array
    if array.dtype != np.uint8:  # `Resize` applies the model's intensity range
        return array[..., [2, 1, 0, 3][: array.shape[2]]] if bgr and array.ndim == 3 else array.copy()
    image = Image.fromarray(np.array(array))
    if bgr and image.mode != "L":
        blue, green, red, *alpha = image.split()
        return Image.merge(image.mode, (red, green, blue, *alpha))
    return image
