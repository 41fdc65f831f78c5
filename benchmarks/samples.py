"""Build benchmark datasets from the images of a real dataset."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from PIL import Image

from anchordet.data.formats import voc
from anchordet.data.images.decoding import load_upright_image
from anchordet.data.record import Record

LARGE_SIZE = (4000, 3000)
MOSAIC_GRID_SIZE = 8
TILE_SIZE = (160, 120)

SampleWriter = Callable[[Iterator[Record], Path], None]  # writes one image and its annotation


def _link_sample(records: Iterator[Record], stem: Path) -> None:
    record = next(records)
    (image := stem.with_suffix(Path(record.image).suffix)).symlink_to(record.image)
    objects = zip(record.names, record.boxes.tolist(), strict=True)
    voc.write_annotation(stem.with_suffix(".xml"), image, (record.width, record.height), objects)


def _create_mosaic_writer(grid_size: int, tile_size: tuple[int, int]) -> SampleWriter:
    def write_mosaic(records: Iterator[Record], stem: Path) -> None:
        canvas = Image.new("RGB", (grid_size * tile_size[0], grid_size * tile_size[1]))
        objects = []
        for column, row in itertools.product(range(grid_size), repeat=2):
            record = next(records)
            corner = (column * tile_size[0], row * tile_size[1])
            canvas.paste(load_upright_image(record.image).resize(tile_size), corner)
            objects += zip(record.names, (record.normalised_boxes * (tile_size * 2) + corner * 2).tolist(), strict=True)
        canvas.save(image := stem.with_suffix(".jpg"), quality=92)
        voc.write_annotation(stem.with_suffix(".xml"), image, canvas.size, objects)

    return write_mosaic


SAMPLE_WRITERS: dict[str, SampleWriter] = {
    "plain": _link_sample,
    "large": _create_mosaic_writer(1, LARGE_SIZE),
    "crowded": _create_mosaic_writer(MOSAIC_GRID_SIZE, TILE_SIZE),
}


def write_split(records: Sequence[Record], directory: Path, image_count: int, kind: str = "plain") -> Path:
    """Write `image_count` samples to `directory` with `SAMPLE_WRITERS[kind]`, cycling through `records`."""
    directory.mkdir(parents=True)
    cycled_records = itertools.cycle(record for record in records if record.names)
    for index in range(image_count):
        SAMPLE_WRITERS[kind](cycled_records, directory / str(index))
    return directory
