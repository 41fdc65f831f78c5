"""Draw boxes and their labels on an image."""

import colorsys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from anchordet.metrics.iou import compute_area, compute_intersection

Colour = tuple[int, int, int]
# Pillow searches the system's font directories for these: Linux, then Windows, then macOS.
FONTS = (
    "DejaVuSans.ttf", "NotoSans-Regular.ttf", "NotoSansCJK-Regular.ttc", "wqy-microhei.ttc", "wqy-zenhei.ttc",
    "DroidSansFallbackFull.ttf", "arial.ttf", "msyh.ttc", "malgun.ttf", "Nirmala.ttf",
    "Arial.ttf", "PingFang.ttc", "Hiragino Sans GB.ttc", "Arial Unicode.ttf",
)  # fmt: skip
THUMBNAIL_SIDE = 512
MIN_TEXT_SIZE = 10  # pixels
MAX_LABEL_WIDTH_RATIO = 2.5  # a label's width over its box's longer side
MAX_OCCLUDED_FRACTION = 0.1  # of a box's area, by one label


class LabelledBox(NamedTuple):
    box: Sequence[float]  # x1, y1, x2, y2
    text: str
    colour: Colour
    short_text: str = ""  # the fallback if `text` does not fit
    legend: str = ""  # the legend entry for `colour`, which is drawn if the box's label lacks this text


def get_class_colour(class_id: int) -> Colour:
    """Return an RGB colour. Hues advance by the golden ratio, which keeps any number of classes distinct."""
    red, green, blue = (round(255 * value) for value in colorsys.hsv_to_rgb((0.33 + class_id * 0.618034) % 1, 0.7, 1))
    return red, green, blue


def create_thumbnail(image: Image.Image, long_side: int = THUMBNAIL_SIDE) -> Image.Image:
    """Return `image` resized to a longer side of `long_side` pixels."""
    scale = long_side / max(image.size)
    return image.resize((max(1, round(image.width * scale)), max(1, round(image.height * scale))))


def draw_boxes(image: Image.Image, labelled_boxes: Iterable[LabelledBox], size: tuple[int, int]) -> Image.Image:
    """Draw on `image` in place, and return it. Labels are positioned in the order of `labelled_boxes`.

    The boxes are in the pixels of an original whose (width, height) is `size`.
    """
    items = list(labelled_boxes)
    boxes = np.reshape([item.box for item in items], (-1, 4)) * ([image.width / size[0], image.height / size[1]] * 2)
    draw = ImageDraw.Draw(image)
    max_line_width = max(2, round(max(image.size) / 400))
    for item, (x1, y1, x2, y2) in zip(items[::-1], boxes[::-1].tolist(), strict=True):
        line_width = min(max_line_width, max(1, round(min(x2 - x1, y2 - y1) / 15)))
        draw.rectangle((x1, y1, max(x1, x2 - 1), max(y1, y2 - 1)), outline=item.colour, width=line_width)

    canvas = _Canvas(image, boxes, MAX_OCCLUDED_FRACTION * compute_area(boxes))
    max_text_size = max(12, round(max(image.size) / 55))
    legend = {}
    for item, box in zip(items, boxes.tolist(), strict=True):
        if item.legend not in _draw_label(canvas, item, box, max_text_size):
            legend[item.legend] = item.colour
    for name, colour in sorted(legend.items()):
        label = _render_label(name, colour, max(MIN_TEXT_SIZE, max_text_size // 2))
        tops = range(0, image.height, label.height)
        canvas.paste_label(label, [(left, top) for left in (0, image.width - label.width) for top in tops])
    return image


@dataclass
class _Canvas:
    """Positions labels so that they overlap no other label, and at most `MAX_OCCLUDED_FRACTION` of any box."""

    image: Image.Image
    occupied_boxes: NDArray[np.float64]  # (K, 4): the detections, then the labels
    max_occluded_areas: NDArray[np.float64]  # (K,)

    def paste_label(self, label: Image.Image, corners: Sequence[tuple[float, float]]) -> bool:
        """Paste `label` at the first free position of the top left `corners`, and return whether there was one."""
        candidates = np.hstack([origins := np.round(corners), origins + label.size])
        # An edge comparison is much cheaper than an intersection, and excludes nearly every box of a crowded image.
        left, top, right, bottom = *origins.min(0), *candidates[:, 2:].max(0)
        x1, y1, x2, y2 = self.occupied_boxes.T
        neighbours = np.flatnonzero((x1 < right) & (x2 > left) & (y1 < bottom) & (y2 > top))
        occluded_areas = compute_intersection(candidates[:, None], self.occupied_boxes[neighbours])
        is_free = (occluded_areas <= self.max_occluded_areas[neighbours]).all(1)
        for box in candidates[is_free & (origins >= 0).all(1) & (candidates[:, 2:] <= self.image.size).all(1)]:
            self.image.paste(label, (int(box[0]), int(box[1])))
            self.occupied_boxes = np.vstack([self.occupied_boxes, box])
            self.max_occluded_areas = np.append(self.max_occluded_areas, 0)
            return True
        return False


def _draw_label(canvas: _Canvas, item: LabelledBox, box: Sequence[float], max_text_size: int) -> str:
    """Draw the longest text of `item` that fits beside `box`, and return it; "" if none fits."""
    x1, y1, x2, y2 = box
    side = max(x2 - x1, y2 - y1)
    for text in filter(None, (item.text, item.short_text)):
        label = _render_label(text, item.colour, min(max_text_size, max(MIN_TEXT_SIZE, round(side / 6))))
        left = max(0, min(x1, canvas.image.width - label.width))
        corners = [(left, top) for top in (y1 - label.height, y1, y2, y2 - label.height)]
        if label.width <= MAX_LABEL_WIDTH_RATIO * side and canvas.paste_label(label, corners):
            return text
    return ""


@lru_cache(maxsize=4096)
def _render_label(text: str, colour: Colour, size: int) -> Image.Image:
    font = find_font("".join(sorted({character for character in text if not character.isascii()})), size)
    margin = size // 5
    label = Image.new("RGB", (round(font.getlength(text)) + 2 * margin, size + 2 * margin), colour)
    ImageDraw.Draw(label).text((margin, margin + 0.85 * size), text, "black", font, anchor="ls")
    return label


@lru_cache(maxsize=256)
def find_font(characters: str, size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    """Return the first of `FONTS` that has a glyph for each of `characters`, otherwise Pillow's default font."""
    for name in FONTS:
        with suppress(OSError):
            font = ImageFont.truetype(name, size)
            missing_glyph = bytes(font.getmask("\U0010fffd"))
            if all(bytes(font.getmask(character)) != missing_glyph for character in characters):
                return font
    return ImageFont.load_default(size)
