"""The images on which an export is calibrated, checked and timed."""

import random
from pathlib import Path
from typing import NamedTuple

from PIL import Image, ImageOps

from anchordet.data.dataset import build_dataset_index
from anchordet.data.demo import get_demo_root
from anchordet.data.images.decoding import load_upright_image
from anchordet.data.settings import DataSettings
from anchordet.data.splits.fingerprints import Fingerprints
from anchordet.data.splits.splitting import make_split
from anchordet.system.errors import UserError

CALIBRATION_IMAGE_COUNT = 32
VERIFICATION_IMAGE_COUNT = 9


class ExportSamples(NamedTuple):
    calibration: list[str]
    verification: list[str]
    frame_size: tuple[int, int]  # the width and height of an image of median proportions


def sample_dataset(data: DataSettings, fingerprints: Fingerprints) -> ExportSamples:
    split = make_split(build_dataset_index(data), data, fingerprints)
    if not (records := split.train or split.val or split.test):
        raise UserError(f"{data.root} has no image that can be read. Name others with data.root=")
    sizes = sorted(((record.width, record.height) for record in records), key=lambda size: (size[0] / size[1], size))
    return _select_samples([str(record.image) for record in records], sizes[(len(sizes) - 1) // 2])


def sample_demo_set() -> ExportSamples:
    images = sorted(map(str, get_demo_root().glob("JPEGImages/*")))
    return _select_samples(images, load_upright_image(images[0]).size)


def _select_samples(images: list[str], frame_size: tuple[int, int]) -> ExportSamples:
    random.Random(0).shuffle(images)
    return ExportSamples(images[:CALIBRATION_IMAGE_COUNT], images[-VERIFICATION_IMAGE_COUNT:], frame_size)


def fit_to_frame(image: str | Path, frame_size: tuple[int, int]) -> Image.Image:
    """Scale and centre-crop `image` to `frame_size`, which is (width, height)."""
    return ImageOps.fit(load_upright_image(image, max(frame_size)), frame_size)
