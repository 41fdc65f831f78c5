"""The training time on trainval after which anchordet and the baseline reach a target mAP on test.

Each budget is a separate run with its own schedule. Start-up and the final evaluation are not timed.
"""

import io
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import redirect_stdout

import numpy as np
import torch

from anchordet import run
from anchordet.data.classes import collect_class_names
from anchordet.data.record import Record
from anchordet.metrics.table import BoxTable
from anchordet.metrics.voc import match_detections
from anchordet.training.schedule import compute_lr_factor
from benchmarks import baseline_predict, baselines
from benchmarks.baseline_training import BaselineTrainer
from benchmarks.setting import Setting, build_untrained_network

# For each recipe: the budgets to try, in minutes, and the baseline's budget as a multiple of the sufficient one.
RECIPES = {"model=ssd300": ((1, 1.5, 2.5, 5), 2), "experiment=laptop": ((0.5, 0.75, 1, 1.5), 10)}
BASELINE_LEARNING_RATES = (5e-4, 1.5e-3, 4.5e-3)  # the best of them is then tried on twice the batch
TUNING_MINUTES = 1
TUNING_IMAGES = 40


def measure_time_to_map(setting: Setting) -> None:
    target = setting.config.target
    read_records = setting.dataset_index.read_records
    baseline_budgets = set()
    for recipe, (budgets, multiplier) in RECIPES.items():
        for minutes in budgets:
            score = _train_anchordet(recipe, minutes, setting)
            print(f"  anchordet, {recipe}, {minutes:g} min: {score:.3f}")
            if score >= target:
                baseline_budgets.add(multiplier * minutes)
                break

    if not baseline_budgets:
        return
    tuning_scores = {}
    for batch_size in (max(1, setting.batch_size // 4), max(2, setting.batch_size // 2)):
        for learning_rate in (
            [max(tuning_scores, key=tuning_scores.get)[1]] if tuning_scores else BASELINE_LEARNING_RATES
        ):
            score = _train_baseline(
                batch_size,
                learning_rate,
                TUNING_MINUTES,
                read_records("train"),
                read_records("val")[:TUNING_IMAGES],
                setting,
            )
            tuning_scores[batch_size, learning_rate] = score
            print(f"  torchvision, batch {batch_size} at {learning_rate:g}, train to val: {score:.3f}")
    for minutes in sorted(baseline_budgets, reverse=True):
        score = _train_baseline(
            *max(tuning_scores, key=tuning_scores.get), minutes, read_records("trainval"), read_records("test"), setting
        )
        print(f"  torchvision, tuned, {minutes:g} min: {score:.3f}")
        if score < target:
            break  # a smaller budget would also fail


def _train_anchordet(recipe: str, minutes: float, setting: Setting) -> float:
    data = {"root": setting.config.root, "train_split": "trainval", "val_split": "test"}
    keys = {"data": data, "minutes": minutes, "trainer": setting.config.trainer}
    keys |= {"frozen": setting.frozen} if recipe.startswith("model=") else {}
    with tempfile.TemporaryDirectory(dir=setting.temporary_directory) as directory, redirect_stdout(io.StringIO()):
        return run("train", recipe, **keys, output_dir=directory)["map"]


def _train_baseline(
    batch_size: int,
    learning_rate: float,
    minutes: float,
    train_records: Sequence[Record],
    test_records: Sequence[Record],
    setting: Setting,
) -> float:
    """Return the mAP of the optimised baseline, with anchordet's schedule and no limit on NMS candidates."""
    torch.manual_seed(0)
    classes = collect_class_names([*train_records, *test_records])
    network = baselines.build_baseline(
        "ssd300", *build_untrained_network("ssd300", len(classes), setting.frozen), len(classes)
    )
    network.topk_candidates = sys.maxsize
    trainer = BaselineTrainer(network, train_records, classes, batch_size, 300, setting)
    start = time.monotonic()
    step = 0
    while (fraction_done := (time.monotonic() - start) / (60 * minutes)) < 1:
        trainer.run_step(learning_rate * compute_lr_factor(step, fraction_done, 0.05, None))
        step += 1

    tables = []
    for index, record in enumerate(test_records):
        detections = baseline_predict.predict_image(network.eval(), record.image, setting.device)
        tables.append(
            BoxTable.from_detections(
                np.full(len(detections["scores"]), index),
                detections["labels"] - 1,
                detections["boxes"],
                detections["scores"],
            )
        )
    matches = match_detections(
        BoxTable.concatenate_tables(tables),
        BoxTable.from_records(test_records, range(len(test_records)), classes),
        len(classes),
    )
    return float(np.nanmean(matches.compute_ap("voc07")))
