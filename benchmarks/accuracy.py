"""Train with the default config for a time budget, and compare the last checkpoint's scores with a baseline's.

    python -m benchmarks.accuracy SET [SET ...] --minutes 4 --baseline RESULTS

RESULTS/NAME/detections holds the baseline's result files, in the VOC devkit's format, for the dataset directory NAME.
`--images 30` trains on 30 images of each `train` split, and writes those subsets to outputs/subsets/30.
"""

import json
import random
import shutil
import subprocess
import sys
import tempfile
import time
from argparse import ArgumentParser, RawDescriptionHelpFormatter
from collections.abc import Sequence
from pathlib import Path
from statistics import mean

from anchordet.system.console import print_table


def collect_scores(command: str, *keys: str) -> tuple[float, float, float]:
    """Run `command` with the overrides `keys`. Return its AP50, its AP50-95 and its wall time in seconds."""
    with tempfile.TemporaryDirectory() as directory:
        start = time.monotonic()
        arguments = [sys.executable, "-m", f"anchordet.{command}", *keys, f"output_dir={directory}"]
        subprocess.run(arguments, check=True, stdout=sys.stderr)
        scores = json.loads(Path(directory, "metrics.json").read_text())
        return scores["ap50"], scores["ap50_95"], time.monotonic() - start


def _read_split_ids(root: Path, split: str) -> list[str]:
    return (root / f"ImageSets/Main/{split}.txt").read_text().split()


def write_subset(root: Path, train: Sequence[str], target: Path) -> Path:
    """Copy the image ids `train` and the whole `val` split of the VOC dataset `root` to `target`."""
    for directory in ("ImageSets/Main", "JPEGImages", "Annotations"):
        (target / directory).mkdir(parents=True, exist_ok=True)
    for split, ids in {"train": train, "val": _read_split_ids(root, "val")}.items():
        (target / f"ImageSets/Main/{split}.txt").write_text("".join(f"{id}\n" for id in ids))
        for file in (name for id in ids for name in (f"JPEGImages/{id}.jpg", f"Annotations/{id}.xml")):
            shutil.copyfile(root / file, target / file)
    return target


def run_benchmark(sets: list[Path], minutes: float, baseline: Path | None) -> dict[str, tuple[float, ...]]:
    rows: dict[str, tuple[float, ...]] = {}
    for root in sets:
        rows[root.name] = collect_scores("train", "model=auto", f"data.root={root}", f"minutes={minutes}")
        if baseline:
            detections = baseline / root.name / "detections"
            rows[root.name] += collect_scores("evaluate", f"detections={detections}", f"data.root={root}", "split=val")[
                :2
            ]
    rows["mean"] = tuple(map(mean, zip(*rows.values(), strict=True)))
    header = ["set", "AP50", "AP50-95", "seconds"] + ["baseline's AP50", "baseline's AP50-95"] * bool(baseline)
    print_table(header, [(name, *(f"{value:.3f}" for value in row)) for name, row in rows.items()])
    return rows


if __name__ == "__main__":
    parser = ArgumentParser(description=__doc__, formatter_class=RawDescriptionHelpFormatter)
    parser.add_argument("sets", nargs="+", type=Path)
    parser.add_argument("--minutes", type=float, default=4)
    parser.add_argument("--baseline", type=Path)
    parser.add_argument("--images", type=int)
    parser.add_argument("--subsets", type=Path, default=Path("outputs/subsets"))
    options = parser.parse_args()
    if count := options.images:
        subset_ids = {root: random.Random(0).sample(_read_split_ids(root, "train"), count) for root in options.sets}
        options.sets = [
            write_subset(root, ids, options.subsets / f"{count}/{root.name}") for root, ids in subset_ids.items()
        ]
    run_benchmark(options.sets, options.minutes, options.baseline)
