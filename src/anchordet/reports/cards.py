"""Images embedded in a report. Boxes are CSS overlays, not pixels, so that the page can hide them."""

import base64
import io
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from PIL import Image

from anchordet.data.images.decoding import crop_regions
from anchordet.data.record import FileReadError, Record

MAX_IMAGE_SIDE = 1280
MAX_CROP_SIDE = 256
CROP_EXPANSION = 2  # a crop's side over the longer side of its boxes
MIN_REGION_SIDE = 64  # in pixels of the original image
MAX_OVERLAYS = 500  # per card
MAX_IMAGE_BYTES = 9_000_000  # per page
OVERVIEW_SIDE = 400  # an overview is the thumbnail of the whole image beside an enlarged crop
MAX_OVERVIEWS = 300  # per page
MAX_OVERVIEW_BYTES = 5_000_000  # per page
TRUE_POSITIVE_COLOUR = "var(--true-positive)"
FALSE_POSITIVE_COLOUR = "var(--false-positive)"
FALSE_NEGATIVE_COLOUR = "var(--false-negative)"
TARGET_COLOUR = "var(--target)"


class BoxOverlay(NamedTuple):
    box: Sequence[float]  # x1, y1, x2, y2 in pixels of the original image
    text: str
    colour: str  # a CSS colour
    dashed: bool = False
    steps: range | None = None  # the slider steps at which it is visible; None for all


@dataclass(eq=False)
class Card:
    """An image or a crop of it, with box overlays and a caption."""

    record: Record
    caption: str
    overlays: list[BoxOverlay]
    is_crop: bool = False  # show only the region around `overlays`
    tags: str = ""  # the space-separated filters that select this card
    steps: range | None = None  # as in BoxOverlay
    captions_by_step: list[str] | None = None  # replaces `caption` at each slider step
    details: list[tuple[str, str]] = field(default_factory=list)  # (term, text) pairs, shown when enlarged
    overview_id: str = field(default="", init=False)  # a key in the result of `embed_images`
    src: str = field(default="", init=False)  # a data URL; empty if the image is not embedded
    region: tuple[float, ...] = field(init=False)  # the visible box, in pixels of the original image

    def __post_init__(self) -> None:
        self.region = (0, 0, self.record.width, self.record.height)
        if self.is_crop:
            image_size = np.array(self.region[2:])
            boxes = np.array([overlay.box for overlay in self.overlays])
            low, high = boxes[:, :2].min(0), boxes[:, 2:].max(0)
            extent = np.minimum(max(CROP_EXPANSION * (high - low).max(), MIN_REGION_SIDE), image_size)
            start = ((low + high - extent) / 2).clip(0, image_size - extent)
            self.region = (*start.tolist(), *(start + extent).tolist())

    @property
    def size(self) -> tuple[int, int]:
        """The width and height of the embedded image, in pixels."""
        return _fit_size(self.region, MAX_CROP_SIDE if self.is_crop else MAX_IMAGE_SIDE)

    @property
    def overview_inset(self) -> str:
        """The CSS `inset` of the first overlay in the whole image."""
        return _format_inset(self.overlays[0].box, (0, 0, self.record.width, self.record.height))

    def position_overlays(self) -> list[tuple[BoxOverlay, str]]:
        """Return each overlay with its CSS `inset`, in reverse order so that the first is painted on top."""
        return [(overlay, _format_inset(overlay.box, self.region)) for overlay in self.overlays[:MAX_OVERLAYS]][::-1]


def embed_images(cards: Sequence[Card]) -> dict[str, str]:
    """Set the `src` of `cards` in order, up to `MAX_IMAGE_BYTES`. Each image is decoded once.

    Returns the data URLs of the crops' overviews, by `Card.overview_id`.
    """
    cards_by_image = defaultdict(list)
    for card in cards:
        if card.record.image and card.record.width:
            cards_by_image[card.record.image].append(card)
    cropped = dict.fromkeys(card.record.image for card in cards if card.is_crop and card.record.image in cards_by_image)
    overview_ids = {image: f"overview{index}" for index, image in enumerate(list(cropped)[:MAX_OVERVIEWS])}
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
        urls = pool.map(lambda path: _embed_image(path, cards_by_image[path], path in overview_ids), cards_by_image)
        overview_urls: dict[str | None, str] = dict(zip(cards_by_image, urls, strict=True))
    for card, url in zip(cards, _limit_bytes([card.src for card in cards], MAX_IMAGE_BYTES), strict=True):
        card.src = url
        card.overview_id = overview_ids.get(card.record.image, "")
    kept_urls = _limit_bytes([overview_urls[image] for image in overview_ids], MAX_OVERVIEW_BYTES)
    return {key: url for key, url in zip(overview_ids.values(), kept_urls, strict=True) if url}


def _embed_image(path: str, cards: list[Card], with_overview: bool) -> str:
    """Set the `src` of the `cards` of the image at `path`. Return its overview's data URL, or an empty string."""
    image_size = cards[0].record.width, cards[0].record.height
    regions = [card.region for card in cards] + [(0, 0, *image_size)] * with_overview
    sizes = [card.size for card in cards] + [_fit_size(regions[-1], OVERVIEW_SIDE)] * with_overview
    try:
        crops = crop_regions(path, image_size, np.array(regions), sizes)
    except FileReadError:
        return ""  # the file changed after indexing; the report is written without it
    for card, crop in zip(cards, crops, strict=False):
        card.src = _encode_jpeg(crop, quality=75)
    return _encode_jpeg(crops[-1], quality=60) if with_overview else ""


def _encode_jpeg(image: Image.Image, quality: int) -> str:
    image.info.clear()  # keeps the source file's metadata out of the page
    image.save(buffer := io.BytesIO(), "JPEG", quality=quality, optimize=True)
    return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()


def _limit_bytes(urls: list[str], max_bytes: int) -> Iterator[str]:
    """Yield each URL that still fits in `max_bytes`, and an empty string for any other."""
    for url in urls:
        yield (kept_url := url if len(url) <= max_bytes else "")
        max_bytes -= len(kept_url)


def _fit_size(region: Sequence[float], max_side: int) -> tuple[int, int]:
    x1, y1, x2, y2 = region
    scale = min(1, max_side / max(x2 - x1, y2 - y1))
    return max(1, round((x2 - x1) * scale)), max(1, round((y2 - y1) * scale))


def _format_inset(box: Sequence[float], region: Sequence[float]) -> str:
    left, top, right, bottom = box
    x1, y1, x2, y2 = region
    insets = ((top - y1) / (y2 - y1), (x2 - right) / (x2 - x1), (y2 - bottom) / (y2 - y1), (left - x1) / (x2 - x1))
    return " ".join(f"{inset:.2%}" for inset in insets)
