"""Small datasets and networks for tests."""

import socket
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import torch
from lightning.pytorch import Callback
from PIL import Image

from anchordet.boxes import Targets
from anchordet.checkpoints.format import Checkpoint
from anchordet.config.builder import build_network
from anchordet.config.composition import compose_request
from anchordet.config.overrides import quote_overrides
from anchordet.config.schema import TrainConfig
from anchordet.data.dataset import load_training_data
from anchordet.data.discovery.dataset_index import DatasetIndex

TINY = ("backbone=test_resnet", "backbone.pretrained=false", "trainer=cpu", "trainer.precision=32-true", "batch_size=4")
QUICK = (*TINY, "image_size=64")
# The default model without its auxiliary backbone, from the pretrained checkpoint, on small crops.
SMALL_AUTO = (
    "model=auto",
    "context=null",
    "image_size=160",
    "windows.size=96",
    "batch_size=4",
    "trainer=cpu",
    "trainer.precision=32-true",
)
DOG = ("dog", 11, 21, 30, 40)
DOG_BOX = [10, 20, 30, 40]


def run_command(*arguments, **options):
    command = [sys.executable, "-m", f"anchordet.{arguments[0]}", *map(str, arguments[1:])]
    return subprocess.run(command, capture_output=True, text=True, timeout=200, **options)


def compose_config(*overrides):
    return compose_request("train", quote_overrides(list(overrides))).validate_config(TrainConfig)


def find_free_ports(count):
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [server.getsockname()[1] for server in sockets]
    for server in sockets:
        server.close()
    return ports


def build_test_network(*overrides, classes=3):
    config = compose_config(*overrides)
    return build_network(config, 1 if config.model.proposals else classes, pretrained=False)


def sample_boxes(*shape):
    centre = 0.2 + 0.6 * torch.rand(*shape, 2)
    size = 0.05 + 0.35 * torch.rand(*shape, 2)
    return torch.cat([centre - size / 2, centre + size / 2], -1)


def make_targets(boxes, labels=None, valid=None, crowd=None):
    zeros = torch.zeros(boxes.shape[:2], dtype=torch.bool)
    return Targets(
        boxes,
        zeros.long() if labels is None else labels,
        ~zeros if valid is None else valid,
        zeros if crowd is None else crowd,
    )


def write_file(path, content):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def write_image(path, size=(64, 48), **options):
    """Write a noise image, seeded by `path`."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(zlib.crc32("/".join(path.parts[-4:]).encode()))
    Image.fromarray(rng.integers(0, 256, (size[1], size[0], 3), np.uint8)).save(path, **options)
    return path


def make_voc_xml(*objects, size=(64, 48), extra=""):
    body = "".join(
        f"<object><name>{name}</name><bndbox><xmin>{x1}</xmin><ymin>{y1}</ymin><xmax>{x2}</xmax><ymax>{y2}</ymax>"
        "</bndbox></object>\n"
        for name, x1, y1, x2, y2 in objects
    )
    size_element = f"<size><width>{size[0]}</width><height>{size[1]}</height></size>" if size else ""
    return f"<annotation>\n{extra}{size_element}\n{body}</annotation>\n"


def write_pair(root, name, *objects, annotations="Annotations", images="JPEGImages"):
    write_file(Path(root, annotations, f"{name}.xml"), make_voc_xml(*(objects or [DOG])))
    write_image(Path(root, images, f"{name}.jpg"))


def read_records(root=".", **options):
    index = DatasetIndex(Path(root).resolve(), **options)
    records = index.read_records("all")
    assert not index.problems
    return records


def make_data_settings(*overrides):
    return compose_config(*overrides).data


def load_data(root=".", *overrides, history=None):
    return load_training_data(make_data_settings(f"data.root={root}", *overrides), fingerprints=history)


def get_ids(records):
    return sorted(record.id for record in records)


def load_weights(path):
    return Checkpoint.load(path, allow_untrained=True).weights


def draw_scene(seed, size=(192, 144)):
    """Return a smooth random image, whose perceptual hash is stable under resizing."""
    cells = np.random.default_rng(seed).integers(30, 200, (6, 8, 3), np.uint8)
    return Image.fromarray(cells).resize(size, Image.Resampling.BICUBIC)


def write_labelled_image(path, image, *objects, **options):
    """Write `image` and a YOLO label file beside it. `objects` are (class, cx, cy, w, h)."""
    lines = (" ".join(map(str, item)) for item in objects or [(0, 0.5, 0.5, 0.4, 0.4)])
    write_file(Path(path).with_suffix(".txt"), "\n".join(lines))
    image.save(path, **options)


def collect_problems(root=".", **options):
    index = DatasetIndex(Path(root).resolve(), **options)
    index.read_records("all")
    return [f"{file.removeprefix(f'{Path.cwd()}/')}: {cause}" for file, cause in index.problems]


class StopAt(Callback):
    def __init__(self, step):
        self.step = step

    def on_train_batch_end(self, trainer, *_):
        trainer.should_stop |= trainer.global_step >= self.step
