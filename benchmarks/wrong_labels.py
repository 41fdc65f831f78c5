"""Inject label errors into a dataset's training split, train on it, and count those that `check ckpt=` detects.

    python -m benchmarks.wrong_labels SET [SET ...] --work DIRECTORY --keys minutes=3

A SET has `train` and `val` splits. DIRECTORY keeps the corrupted copies and their models, which a second run reuses.
Each of `GROUPS` is counted among the top label issues after removing those that match an error of the other group.
"""

import json
from argparse import ArgumentParser, RawDescriptionHelpFormatter
from pathlib import Path
from random import Random
from typing import Any

import torch

from anchordet import run
from anchordet.boxes.geometry import compute_iou
from anchordet.data.classes import collect_class_names
from anchordet.data.discovery.dataset_index import DatasetIndex
from anchordet.data.formats import voc
from anchordet.system.console import print_table

INJECTED_COUNTS = {"missing": 10, "wrong class": 10, "badly placed": 5, "spurious": 5}
GROUPS = (("missing", "wrong class"), ("badly placed", "spurious"))
TOP_KS = (30, 60)

Error = dict[str, Any]  # `image`, `box` and `cause`, as in a label issue


def inject_errors(source: Path, copy: Path, seed: int) -> list[Error]:
    """Copy the dataset `source` to `copy`, corrupting one random box in each of several training images."""
    dataset_index = DatasetIndex(source.resolve())
    random = Random(seed)
    splits = {name: dataset_index.read_records(name) for name in ("train", "val")}
    classes = collect_class_names(splits["train"])
    causes = [cause for cause, count in INJECTED_COUNTS.items() for _ in range(count)]
    labelled = [record.id for record in splits["train"] if record.names]
    cause_by_id = dict(zip(random.sample(labelled, len(causes)), causes, strict=True))
    errors = []
    for split, records in splits.items():
        (copy / split).mkdir(parents=True, exist_ok=True)
        for record in records:
            image = copy / split / Path(record.image).name
            size = (record.width, record.height)
            image.write_bytes(Path(record.image).read_bytes())
            objects = list(zip(record.names, record.boxes.tolist(), strict=True))
            if split == "train" and (cause := cause_by_id.get(record.id)):
                errors.append(
                    {"image": image.name, "box": _corrupt_label(objects, cause, classes, size, random), "cause": cause}
                )
            voc.write_annotation(image.with_suffix(".xml"), image, size, objects)
    return errors


def _corrupt_label(objects: list, cause: str, classes: list[str], size: tuple[int, int], random: Random) -> list[float]:
    """Modify `objects` in place, and return the box that a label issue should report."""
    index = random.randrange(len(objects))
    name, box = objects[index]
    width, height = box[2] - box[0], box[3] - box[1]
    if cause == "missing":
        del objects[index]
    elif cause == "wrong class":
        objects[index] = (random.choice([other for other in classes if other != name]), box)
    elif cause == "badly placed":  # towards the middle of the image, to an IoU of a third
        step = width / 2 if box[0] + box[2] < size[0] else -width / 2
        box = [max(box[0] + step, 0), box[1], min(box[2] + step, size[0]), box[3]]
        objects[index] = (name, box)
    else:
        x, y = random.uniform(0, size[0] - width), random.uniform(0, size[1] - height)
        box = [x, y, x + width, y + height]
        objects.append((name, box))
    return box


def find_detected_errors(errors: list[Error], issues: list[Error], causes: tuple[str, ...], top_k: int) -> list[Error]:
    """Return the `errors` with `causes` whose box matches one of the `top_k` `issues`, regardless of its cause."""

    def matches_error(issue: Error, error: Error) -> bool:
        same_image = Path(issue["image"]).name == error["image"]
        return same_image and bool(compute_iou(torch.tensor(issue["box"]), torch.tensor(error["box"])) >= 0.5)

    others = [error for error in errors if error["cause"] not in causes]
    top = [issue for issue in issues if not any(matches_error(issue, error) for error in others)][:top_k]
    return [error for error in errors if error["cause"] in causes and any(matches_error(issue, error) for issue in top)]


def train_on_noisy_labels(source: Path, directory: Path, keys: list[str], seed: int) -> list[Error]:
    if not (directory / "injected.json").exists():
        errors = inject_errors(source, directory / "data", seed)
        run("train", *keys, data={"root": directory / "data"}, seed=seed, output_dir=directory / "run")
        (directory / "injected.json").write_text(json.dumps(errors))
    return json.loads((directory / "injected.json").read_text())


def run_benchmark(sets: list[Path], work_directory: Path, keys: list[str], seed: int) -> dict[str, dict[str, int]]:
    counts = {}
    for source in sets:
        directory = work_directory / f"{source.name}-{seed}"
        errors = train_on_noisy_labels(source, directory, keys, seed)
        issues = run("check", ckpt=directory / "run/checkpoints/last.ckpt", output_dir=directory / "check")["suspects"]
        for top_k in TOP_KS:
            causes = [
                error["cause"] for group in GROUPS for error in find_detected_errors(errors, issues, group, top_k)
            ]
            counts[f"{source.name}, top {top_k}"] = {cause: causes.count(cause) for cause in INJECTED_COUNTS}
    header = [f"{cause}, of {count}" for cause, count in INJECTED_COUNTS.items()]
    print_table(["set", *header], [(name, *row.values()) for name, row in counts.items()])
    return counts


if __name__ == "__main__":
    parser = ArgumentParser(description=__doc__, formatter_class=RawDescriptionHelpFormatter)
    parser.add_argument("sets", nargs="+", type=Path)
    parser.add_argument("--work", dest="work_directory", type=Path, required=True)
    parser.add_argument("--keys", nargs="*", default=["minutes=3"], help="overrides of train")
    parser.add_argument("--seed", type=int, default=0)
    run_benchmark(**vars(parser.parse_args()))
