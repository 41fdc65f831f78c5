"""A small synthetic dataset of shapes in VOC layout, for a first run without any data."""

import colorsys
import random
from argparse import ArgumentParser
from pathlib import Path

from PIL import Image, ImageDraw

from anchordet.data.formats import voc
from anchordet.system.cache import get_cached_directory

SHAPES = ("circle", "square", "triangle")
IMAGE_SIZE = (320, 240)


def get_demo_root() -> Path:
    return get_cached_directory("demo-1", draw_dataset)


def draw_dataset(root: Path, train: int = 200, val: int = 41) -> None:
    """Write `train` and `val` images, their annotations and the split lists into `root`."""
    rng = random.Random(0)
    for name in ("Annotations", "JPEGImages", "ImageSets/Main"):
        (root / name).mkdir(parents=True, exist_ok=True)
    for split, count in (("train", train), ("val", val)):
        image_ids = [f"{split}_{index:04}" for index in range(count)]
        (root / f"ImageSets/Main/{split}.txt").write_text("".join(f"{image_id}\n" for image_id in image_ids))
        for image_id in image_ids:
            image, objects = _draw_scene(rng)
            image.save(path := root / f"JPEGImages/{image_id}.jpg", quality=90)
            voc.write_annotation(root / f"Annotations/{image_id}.xml", path, IMAGE_SIZE, objects)


def draw_unlabelled_images(directory: Path, image_count: int = 30) -> None:
    """Write `image_count` images that are not in `draw_dataset` into `directory`."""
    rng = random.Random(1)
    directory.mkdir(parents=True, exist_ok=True)
    for index in range(image_count):
        _draw_scene(rng)[0].save(directory / f"new_{index:04}.jpg", quality=90)


def _draw_scene(rng: random.Random) -> tuple[Image.Image, list[tuple[str, tuple[int, int, int, int]]]]:
    background = Image.frombytes("RGB", (4, 3), bytes(rng.randrange(170, 256) for _ in range(36)))
    image = background.resize(IMAGE_SIZE, Image.Resampling.BICUBIC)
    draw = ImageDraw.Draw(image)
    objects: list[tuple[str, tuple[int, int, int, int]]] = []
    for _ in range(6):
        side = rng.randint(55, 125)
        x1, y1 = rng.randint(0, IMAGE_SIZE[0] - side), rng.randint(0, IMAGE_SIZE[1] - side)
        x2, y2 = x1 + side, y1 + side
        if any(x1 < b[2] and b[0] < x2 and y1 < b[3] and b[1] < y2 for _, b in objects):
            continue
        shape = rng.choice(SHAPES)
        red, green, blue = (round(255 * v) for v in colorsys.hsv_to_rgb(rng.random(), 0.8, rng.uniform(0.4, 0.8)))
        if shape == "triangle":
            draw.polygon([(x1, y2 - 1), (x2 - 1, y2 - 1), ((x1 + x2) // 2, y1)], (red, green, blue))
        else:
            (draw.ellipse if shape == "circle" else draw.rectangle)((x1, y1, x2 - 1, y2 - 1), (red, green, blue))
        objects.append((shape, (x1, y1, x2, y2)))
    return image, objects


if __name__ == "__main__":
    parser = ArgumentParser(
        "python -m anchordet.data.demo", description="Draw the tutorial's images into new directories."
    )
    parser.add_argument("labelled", type=Path)
    parser.add_argument("unlabelled", type=Path)
    arguments = parser.parse_args()
    for directory in filter(Path.exists, (arguments.labelled, arguments.unlabelled)):
        parser.error(f"{directory} exists. Name a new directory.")
    draw_dataset(arguments.labelled, train=100, val=20)
    draw_unlabelled_images(arguments.unlabelled)
