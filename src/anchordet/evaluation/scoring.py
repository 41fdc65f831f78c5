"""Obtain a split's detections from models or from result files, and score them."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import ceil
from pathlib import Path
from typing import Any

import numpy as np

from anchordet.config.composition import ConfigRequest
from anchordet.config.schema import DeviceConfig, EvaluateConfig
from anchordet.data.classes import convert_to_proposals, expand_ignored_regions, filter_classes
from anchordet.data.dataset import fetch_roots
from anchordet.data.evaluation_data import (
    find_trained_images,
    load_evaluation_data,
    load_result_file_data,
)
from anchordet.data.record import FileReadError, Record
from anchordet.data.settings import DataSettings
from anchordet.data.splits.format_1 import FORMAT_1_FINGERPRINTS
from anchordet.evaluation.provenance import Provenance, get_provenance, merge_run_data_settings
from anchordet.evaluation.result_files import find_result_files, read_manifest, read_results
from anchordet.inference.detector import Detector
from anchordet.inference.factory import load_detector
from anchordet.inference.prediction import convert_to_table
from anchordet.inference.runtimes.sidecar import get_sidecar_path
from anchordet.metrics.summary import compute_metrics
from anchordet.metrics.table import BoxTable
from anchordet.system.console import log_info, show_progress
from anchordet.system.devices import find_hardware
from anchordet.system.errors import UserError
from anchordet.system.files import expand_path
from anchordet.system.launch import detect_external_launcher, launch_processes


@dataclass
class EvaluationInput:
    """The detections of one model or one directory of result files, with the records to score them against."""

    name: str  # the checkpoint or the directory of result files, as the user passed it
    root: str
    split: str
    records: list[Record]
    classes: list[str]
    proposals: bool
    detections: BoxTable
    threshold: float | None = None  # the model's own; result files have none
    config: Mapping[str, Any] | None = None  # of the run that trained the model
    trained_count: int | None = 0  # of `records`; None if the model's training images are unknown
    excluded_count: int = 0  # images of the split that the model, or one that it is compared with, trained on

    @property
    def targets(self) -> BoxTable:
        return BoxTable.from_records(self.records, range(len(self.records)), self.classes)


def run_models(request: ConfigRequest, cfg: EvaluateConfig, paths: list[str]) -> list[EvaluationInput]:
    """Run the models at `paths` on the first one's data, without the images that any of them trained on."""
    if detect_external_launcher():
        raise UserError("evaluate starts its own processes: leave torchrun or srun out, and set devices=")
    devices = list_devices(cfg.trainer)
    configs = [cfg.model_copy(update={"ckpt": path}) for path in paths]
    detectors = [load_detector(model_config, devices[0] if len(devices) == 1 else "cpu") for model_config in configs]
    provenances = [get_provenance(detector.config, detector.fingerprints) for detector in detectors]
    settings = resolve_model_data(request, cfg.data, paths[0], provenances[0])
    data = load_evaluation_data(settings, cfg.split, detectors[0].classes, *provenances[0], cfg.count_trained)
    trained_counts = [data.trained_count]
    for path, provenance in zip(paths[1:], provenances[1:], strict=True):
        is_trained = find_trained_images(data, settings, *provenance)
        trained_counts.append(
            data.exclude_trained_images(path, is_trained, cfg.count_trained or bool(data.trained_count))
        )

    evaluations = []
    root = ", ".join(map(str, fetch_roots(settings)))
    for path, model_config, detector, trained_count in zip(paths, configs, detectors, trained_counts, strict=True):
        proposals = detector.config["model"]["proposals"]
        records = _align_classes(data.records, data.classes, detector.classes, proposals)
        images = [str(record.image) for record in records]
        if len(devices) == 1:
            detections = detect_images(detector, images, range(len(images)))
        else:
            detections = BoxTable.concatenate_tables(
                launch_processes(_detect_shard, (model_config, devices, images), len(devices))
            )
            detections = detections[detections.image.argsort(kind="stable")]
        evaluations.append(
            EvaluationInput(
                path,
                root,
                data.split,
                records,
                detector.classes,
                proposals,
                detections,
                detector.threshold,
                detector.config,
                trained_count,
                data.excluded_count,
            )
        )
    return evaluations


def list_devices(trainer: DeviceConfig) -> list[str]:
    """Return the names of the devices that `trainer` selects, such as `cuda:0`."""
    hardware = find_hardware(trainer.accelerator, trainer.devices)
    indices = trainer.devices if isinstance(trainer.devices, list) else range(hardware.devices)
    return [f"{hardware.kind}:{index}" for index in indices]


def resolve_model_data(
    request: ConfigRequest, requested: DataSettings, path: str, provenance: Provenance
) -> DataSettings:
    """Return the data settings for the model at `path`: its run's, unless `request` selects other data."""
    if provenance.data is None and requested.is_demo:
        raise UserError(f"{get_sidecar_path(Path(path))} is missing, so the model's data is unknown. Set data.root=")
    return merge_run_data_settings(request, requested, provenance.data)


def load_result_files(cfg: EvaluateConfig, path: str) -> EvaluationInput:
    """Read the result files in the directory `path`, and the annotations of `cfg.data`."""
    directory = expand_path(path)
    settings = cfg.data
    if settings.is_demo:
        raise UserError("detections= needs the annotations too: data.root=DIRECTORY split=NAME")
    split = str(cfg.split or settings.val_split or "val")
    files = find_result_files(directory, split)
    manifest = read_manifest(directory, split)
    known_classes, image_ids = (manifest.classes, manifest.images) if manifest else (list(files), None)
    # Only format 1 wrote manifests without image ids, for which the hold-out must be reproduced.
    data = load_result_file_data(settings, split, known_classes, image_ids, FORMAT_1_FINGERPRINTS if manifest else None)
    classes, proposals = (manifest.classes, manifest.proposals) if manifest else (data.classes, False)
    records = _align_classes(data.records, data.classes, classes, proposals)
    detections = read_results(files, [record.id for record in records], classes)
    return EvaluationInput(
        path, ", ".join(map(str, fetch_roots(settings))), split, records, classes, proposals, detections
    )


def restrict_to_common(evaluations: list[EvaluationInput]) -> list[EvaluationInput]:
    """Restrict `evaluations` to the images and classes that all of them have, so that their means are comparable."""
    if len(evaluations) == 1:
        return evaluations
    if len({evaluation.proposals for evaluation in evaluations}) > 1:
        raise UserError("Proposals have no classes, so they cannot be compared with detections. Score each alone.")
    image_ids = [[record.id for record in evaluation.records] for evaluation in evaluations]
    image_indices = _index_common_names("images", image_ids)
    labels = _index_common_names("classes", [evaluation.classes for evaluation in evaluations])
    records = [filter_classes(record, labels) for record in evaluations[0].records if record.id in image_indices]
    return [
        replace(
            evaluation,
            records=records,
            classes=list(labels),
            detections=evaluation.detections.remap_indices(
                np.array([image_indices.get(image_id, -1) for image_id in evaluation_ids]),
                np.array([labels.get(name, -1) for name in evaluation.classes]),
            ),
        )
        for evaluation, evaluation_ids in zip(evaluations, image_ids, strict=True)
    ]


def _index_common_names(noun: str, name_lists: list[list[str]]) -> dict[str, int]:
    """Return an index for each name that is in all `name_lists`, in the order of the first."""
    common = set(name_lists[0]).intersection(*name_lists)
    if not common:
        raise UserError(f"The models have no {noun} in common, so they cannot be compared.")
    if others := sorted(set().union(*name_lists) - common):
        listing = ", ".join(others[:10]) + ", ..." * (len(others) > 10)
        log_info(f"Not compared, since not every model has these {noun}: {listing}")
    return {name: index for index, name in enumerate(filter(common.__contains__, name_lists[0]))}


def compute_scores(evaluation: EvaluationInput, protocol: str) -> dict[str, Any]:
    """Return the content of `metrics.json` for `evaluation`, under the AP `protocol`."""
    scores = compute_metrics(
        evaluation.detections,
        evaluation.targets,
        evaluation.classes,
        len(evaluation.records),
        protocol,
        evaluation.proposals,
        evaluation.threshold,
    )
    if evaluation.config:  # result files have no model
        scores["monitor"] = evaluation.config["model"].get("monitor", "val/map")
    return {
        "split": evaluation.split,
        **scores,
        "trained_on": evaluation.trained_count,
        "left_out": evaluation.excluded_count,
    }


def score_model_variants(
    detectors: Sequence[Detector], settings: DataSettings, max_image_count: int
) -> list[dict[str, Any]]:
    """Score `detectors` on the same validation images, at most `max_image_count`. The first supplies the provenance."""
    first = detectors[0]
    classes, proposals = first.classes, first.config["model"]["proposals"]
    data = load_evaluation_data(settings, None, classes, *get_provenance(first.config, first.fingerprints))
    records = _align_classes(data.records, data.classes, classes, proposals)[
        :: ceil(len(data.records) / max_image_count)
    ]
    images = [str(record.image) for record in records]
    indices = range(len(records))
    targets = BoxTable.from_records(records, indices, classes)
    return [
        compute_metrics(detect_images(detector, images, indices), targets, classes, len(indices), "voc12", False)
        for detector in detectors
    ]


def _align_classes(records: list[Record], data_classes: list[str], classes: list[str], proposals: bool) -> list[Record]:
    """Restrict `records` to the model's `classes`, matching by name and never by class id."""
    if proposals:
        return convert_to_proposals(records)
    known_classes = set(find_common_classes(data_classes, classes))
    return [expand_ignored_regions(filter_classes(record, known_classes), classes) for record in records]


def find_common_classes(data_classes: list[str], classes: list[str]) -> list[str]:
    """Return the `data_classes` that are among the model's `classes`. Raises `UserError` if there are none."""
    if not set(data_classes) & set(classes):
        raise UserError(
            f"The data's classes ({', '.join(data_classes)}) include none of the model's ({', '.join(classes)})."
        )
    if unknown := [name for name in data_classes if name not in classes]:
        log_info(f"Not scored, since the model has no such class: {', '.join(unknown)}")
    return [name for name in data_classes if name in classes]


def _detect_shard(cfg: EvaluateConfig, devices: list[str], images: list[str]) -> BoxTable:
    rank = int(os.environ["RANK"])
    return detect_images(load_detector(cfg, devices[rank]), images, range(rank, len(images), len(devices)))


def detect_images(detector: Detector, images: list[str], indices: range) -> BoxTable:
    """Return the unfiltered detections for `indices` into the paths `images`. The table's `image` is that index."""
    detections = []
    with show_progress("Detecting", len(indices)) as advance:
        for result in detector.predict_unfiltered(images[index] for index in indices):
            if isinstance(result, FileReadError):
                raise UserError(str(result))
            detections.append(result)
            advance(1)
    return convert_to_table(detections, indices)
