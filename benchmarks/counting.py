"""Count the objects in synthetic videos, where 20 shapes cross each other and pass behind a bar.

    python -m benchmarks.counting DIRECTORY [--videos 5]

It first trains a model on frames of other scenes, and keeps it in DIRECTORY.
"""

import time
from argparse import ArgumentParser, RawDescriptionHelpFormatter
from collections import Counter
from fractions import Fraction
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from anchordet import Detector, run
from anchordet.data.formats import voc
from anchordet.inference.video.frames import VideoWriter
from anchordet.system.console import print_table

FRAME_SIZE = (640, 384)
OCCLUDER_BOX = (295, 0, 345, 384)  # the bar is wider than any shape
OBJECT_COUNT = 20
FRAME_COUNT = 180
FPS = Fraction(30)


class Scene:
    """Shapes move in straight lines at 1.5 to 3.5 pixels a frame, and never leave the frame."""

    def __init__(self, seed: int) -> None:
        rng = np.random.default_rng(seed)
        self.names = rng.choice(["circle", "square"], OBJECT_COUNT).tolist()
        self.sides = rng.integers(26, 42, OBJECT_COUNT)
        self.colours = rng.integers(0, 170, (OBJECT_COUNT, 3))
        # Each starts on one side of the bar and ends on the other.
        left, right = (rng.uniform((a, 5), (a + 150, FRAME_SIZE[1] - 45), (OBJECT_COUNT, 2)) for a in (5, 445))
        is_reversed = rng.random((OBJECT_COUNT, 1)) < 0.5
        self.start, self.end = np.where(is_reversed, right, left), np.where(is_reversed, left, right)

    def draw_frame(self, frame_index: int) -> tuple[Image.Image, list[tuple[str, tuple[int, int, int, int]]]]:
        """Return frame `frame_index`, and the name and visible box of each shape that is at least a third visible."""
        image = Image.new("RGB", FRAME_SIZE, (225, 225, 215))
        instance_mask = Image.new("L", FRAME_SIZE)
        corners = (self.start + (self.end - self.start) * frame_index / FRAME_COUNT).round()
        for canvas in (image, instance_mask):
            draw = ImageDraw.Draw(canvas)
            for index, ((x, y), side) in enumerate(zip(corners, self.sides, strict=True)):
                fill = tuple(self.colours[index]) if canvas is image else index + 1
                (draw.ellipse if self.names[index] == "circle" else draw.rectangle)((x, y, x + side, y + side), fill)
            draw.rectangle(OCCLUDER_BOX, "grey" if canvas is image else 0)
        visible = [np.asarray(instance_mask) == index + 1 for index in range(OBJECT_COUNT)]
        objects = zip(self.names, visible, self.sides, strict=True)
        return image, [
            (name, Image.fromarray(mask).getbbox()) for name, mask, side in objects if mask.sum() > side**2 / 3
        ]


def train_model(directory: Path) -> Path:
    if not (ckpt := directory / "run/checkpoints/last.ckpt").exists():
        (data := directory / "data").mkdir(parents=True)
        for seed in range(1000, 1060):
            image, objects = Scene(seed).draw_frame(seed * 37 % FRAME_COUNT)
            image.save(path := data / f"{seed}.jpg")
            voc.write_annotation(path.with_suffix(".xml"), path, FRAME_SIZE, objects)
        run(
            "train",
            f"data.root={data}",
            "context=null",
            "trainer.max_steps=250",
            image_size=480,
            output_dir=directory / "run",
        )
    return ckpt


def main(directory: Path, videos: int, first_seed: int = 0) -> None:
    detector = Detector.load(train_model(directory))
    rows = []
    for seed in range(first_seed, first_seed + videos):
        scene = Scene(seed)
        with VideoWriter(path := directory / f"{seed}.mp4") as writer:
            for frame_index in range(FRAME_COUNT):
                writer.write_frame(scene.draw_frame(frame_index)[0], float(frame_index / FPS))
        start = time.monotonic()
        counts = detector.predict(path, track=True)[-1].counts or {}
        error_count = sum(abs(counts.get(name, 0) - count) for name, count in Counter(scene.names).items())
        rows.append((seed, sum(counts.values()), error_count, f"{FRAME_COUNT / (time.monotonic() - start):.0f}"))
    print_table(("seed", f"counted of {OBJECT_COUNT}", "errors by class", "frames a second"), rows)


if __name__ == "__main__":
    parser = ArgumentParser(description=__doc__, formatter_class=RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--videos", type=int, default=5)
    parser.add_argument("--first-seed", type=int, default=0)
    main(**vars(parser.parse_args()))
