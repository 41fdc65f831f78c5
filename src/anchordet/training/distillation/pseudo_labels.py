"""Pseudo-labelling: unlabelled images and videos become training records with a teacher's detections."""

import hashlib
from dataclasses import replace
from functools import partial
from math import ceil
from pathlib import Path

import numpy as np

from anchordet.checkpoints.format import Checkpoint
from anchordet.data.dataset import TrainingData, format_problems
from anchordet.data.images.decoding import read_image_metadata
from anchordet.data.record import CROWD, PLAIN, FileReadError, Record
from anchordet.data.splits.deduplication import assign_duplicate_ids
from anchordet.data.splits.duplicate_groups import find_duplicate_groups
from anchordet.data.splits.fingerprints import HELD_OUT, UNUSED, add_trained_records, match_fingerprints
from anchordet.inference.detector import Detector
from anchordet.inference.prediction import Prediction
from anchordet.inference.runtimes.torch_engine import create_engine
from anchordet.inference.sources import find_files, is_video
from anchordet.inference.video.frames import read_frames
from anchordet.system.cache import get_cached_directory
from anchordet.system.console import format_count, log_info, show_progress
from anchordet.system.errors import UserError

MAX_IMAGES = 2000  # about 15 minutes of one core for an accurate teacher
# A detection that scores between this fraction of the teacher's threshold and the threshold is an ignored region.
IGNORE_THRESHOLD_FRACTION = 0.5


def check_teacher(dataset: TrainingData, teacher: Checkpoint | None) -> Checkpoint:
    """Return `teacher`, or raise a UserError if it cannot label `data.unlabelled_dir` with the classes of `dataset`."""
    directory = dataset.settings.unlabelled_path
    if not teacher:
        raise UserError(f"data.unlabelled_dir={directory} needs a model to label it. Add teacher=CHECKPOINT")
    if missing := [name for name in dataset.classes if name not in teacher.classes]:
        raise UserError(f"The teacher cannot label {directory}, since it lacks these classes: {', '.join(missing)}")
    return teacher


def add_pseudo_labels(dataset: TrainingData, teacher: Checkpoint | None, device: str) -> TrainingData:
    """Return `dataset` with the images of `data.unlabelled_dir`, except near-duplicates of evaluation images."""
    detector = Detector(create_engine(check_teacher(dataset, teacher), device))
    directory = dataset.settings.unlabelled_path
    paths, errors = _collect_images(Path(str(directory)))
    positions = np.linspace(0, len(paths) - 1, min(len(paths), MAX_IMAGES)).round().astype(int)
    filter_detections = detector.create_filter(IGNORE_THRESHOLD_FRACTION * detector.threshold, dataset.classes)
    records = []
    with show_progress("Pseudo-labelling", len(positions)) as advance:
        for result in detector.predict_unfiltered([paths[position] for position in positions]):
            if isinstance(result, FileReadError):
                errors.append(result)
            else:
                records.append(_build_record(filter_detections(result), detector.threshold))
            advance(1)
    if errors:
        details = format_problems([error.problem for error in errors])
        message = f"{format_count(len(errors), 'problem')} in {directory}:\n{details}"
        if not dataset.settings.skip_bad:
            raise UserError(f"{message}\nFix these files, or skip them with data.skip_bad=true")
        log_info(message)

    added = _exclude_duplicates(records, dataset)
    objects = format_count(sum(int((~record.crowd).sum()) for record in added), "object")
    log_info(f"Pseudo-labels: {objects} in {len(added):,} of the {len(paths):,} images and frames in {directory}")
    if excluded_count := len(records) - len(added):
        log_info(f"Excluded: {excluded_count:,} duplicates, or near-duplicates of an evaluation image")
    fingerprints = add_trained_records(dataset.fingerprints, added)
    return replace(dataset, train=dataset.train + added, fingerprints=fingerprints, has_pseudo_labels=True)


def _collect_images(directory: Path) -> tuple[list[Path], list[FileReadError]]:
    files = find_files(directory, key="data.unlabelled_dir")
    max_frame_count = ceil(2 * MAX_IMAGES / max(1, sum(map(is_video, files))))
    paths = []
    errors = []
    for path in files:
        try:
            paths += _extract_frames(path, max_frame_count) if is_video(path) else [path]
        except FileReadError as error:
            errors.append(error)
    return paths, errors


def _extract_frames(video: Path, max_count: int) -> list[Path]:
    """Training needs random access, so the frames become cached JPEG files."""
    identity = repr((video, video.stat().st_size, video.stat().st_mtime_ns, max_count)).encode()
    name = f"frames-{hashlib.sha256(identity).hexdigest()[:16]}"
    return sorted(get_cached_directory(name, partial(_save_frames, video, max_count)).iterdir())


def _save_frames(video: Path, max_count: int, directory: Path) -> None:
    """Save one frame per second. Whenever that exceeds `max_count`, delete every other one and double the interval."""
    paths: dict[int, Path] = {}  # by the frame's time, in intervals
    interval_seconds = 1
    for frame in read_frames(video):
        if (index := int(frame.seconds // interval_seconds)) not in paths:
            paths[index] = directory / f"{frame.number:08}.jpg"
            frame.image.save(paths[index], quality=92)
        if len(paths) > max_count:
            for odd_index in [index for index in paths if index % 2]:
                paths.pop(odd_index).unlink()
            paths = {index // 2: path for index, path in paths.items()}
            interval_seconds *= 2


def _build_record(prediction: Prediction, threshold: float) -> Record:
    path = str(prediction.source)
    metadata = read_image_metadata(path)
    kinds = np.where(prediction.scores >= threshold, PLAIN, CROWD).astype(np.uint8)
    names = tuple(prediction.labels)
    return Record(path, path, path, metadata.digest, *metadata.size, names, prediction.boxes, kinds, metadata.thumbnail)


def _exclude_duplicates(records: list[Record], dataset: TrainingData) -> list[Record]:
    """The comparison omits ignored regions, since it expects a duplicate to have the boxes of its original."""
    candidates = list(map(_drop_ignored_boxes, records))
    all_records = dataset.val + dataset.train + candidates
    first_index = len(all_records) - len(candidates)
    groups = find_duplicate_groups(all_records)
    duplicate_ids = assign_duplicate_ids(all_records, groups.duplicate_ids)
    validation_scenes = set(groups.scene_ids[: len(dataset.val)])
    seen_ids = set(duplicate_ids[:first_index])
    is_evaluated = np.isin(match_fingerprints(candidates, dataset.fingerprints), (HELD_OUT, UNUSED))
    added = []
    for index, record in enumerate(records, first_index):
        is_leak = is_evaluated[index - first_index] or groups.scene_ids[index] in validation_scenes
        if not (is_leak or duplicate_ids[index] in seen_ids):
            added.append(record)
            seen_ids.add(duplicate_ids[index])
    return added


def _drop_ignored_boxes(record: Record) -> Record:
    count = int((~record.crowd).sum())  # the boxes are in descending order of score
    return replace(record, names=record.names[:count], boxes=record.boxes[:count], kinds=record.kinds[:count])
