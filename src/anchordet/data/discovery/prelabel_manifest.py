"""Distinguish the pre-labels that `predict` wrote from labels that a person has reviewed.

`predict` appends each image's pre-labels to a manifest before it writes them. No later run replaces the manifest.
"""

import json
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from anchordet.data.discovery.file_index import PRELABEL_MANIFEST, FileIndex
from anchordet.data.paths import get_basename, get_stem, strip_image_suffix
from anchordet.data.record import Annotation, FileReadError
from anchordet.data.text_files import MAX_DATASET_BYTES, normalise_class_name, read_bytes, read_prefix

UNCORRECTED = "predicted by anchordet and not yet corrected (name their directory in data.root to use them)"
# The directory or file of each format, relative to the output directory.
PRELABEL_PATHS = {"voc": "annotations", "yolo": "labels", "coco": "coco.json", "label_studio": "label_studio.json"}
_SUFFIXES = {"voc": ".xml", "yolo": ".txt"}


class ManifestEntry(NamedTuple):
    batch: str  # identifies the `predict` run
    files: list[str]  # the label files that hold this image's pre-labels, relative to the output directory
    image: str
    size: list[int]
    labels: list[str]
    boxes: list[list[float]]


def get_label_path(format: str, stem: str) -> str:
    """Return the file with an image's pre-labels, relative to the output directory."""
    return f"{PRELABEL_PATHS[format]}/{stem}{_SUFFIXES[format]}" if format in _SUFFIXES else PRELABEL_PATHS[format]


def append_to_manifest(directory: Path, entries: Sequence[ManifestEntry]) -> None:
    with open(directory / PRELABEL_MANIFEST, "a+b") as file:
        file.seek(max(file.tell() - 1, 0))
        separator = "" if file.read(1) in (b"", b"\n") else "\n"  # a failed write may have left a partial line
        file.write((separator + "".join(f"{json.dumps(entry._asdict())}\n" for entry in entries)).encode())


def migrate_manifest(directory: Path) -> None:
    """Record pre-labels that were written without a manifest. Call this before `predictions.json` is replaced."""
    if not (directory / PRELABEL_MANIFEST).exists() and (entries := _infer_manifest(directory)):
        append_to_manifest(directory, entries)


def find_uncorrected_files(annotations: Sequence[Annotation], files: FileIndex) -> set[str]:
    """Return the files of each batch in which no label has changed. One change shows that the batch was reviewed.

    A batch is what one run wrote in one format. A root that is an output directory, and holds no other labels,
    was requested for its pre-labels: they are then read, in one format for each image.
    """
    if not files.prediction_directories:
        return set()
    by_file = defaultdict(list)
    for annotation in annotations:
        by_file[annotation.file].append(annotation)
    batches = [
        (directory, paths)
        for directory in files.prediction_directories
        for paths in _find_unchanged_batches(directory, by_file)
    ]
    excluded = {path for _, paths in batches for path in paths}
    for directory in filter(_is_interrupted_without_manifest, set(files.prediction_directories) - {files.root}):
        prefixes = tuple(f"{directory}/{label_path}/" for label_path in PRELABEL_PATHS.values())
        excluded.update(path for path in by_file if f"{path}/".startswith(prefixes))
    if excluded == by_file.keys():
        labelled: set[str] = set()
        for paths in (paths for directory, paths in batches if directory == files.root):
            images = {get_image_stem(annotation) for path in paths for annotation in by_file[path]}
            if labelled.isdisjoint(images) or len({by_file[path][0].format for path in by_file}) == 1:
                labelled |= images
                excluded.difference_update(paths)
    return excluded


def get_image_stem(annotation: Annotation) -> str:
    return strip_image_suffix(
        get_basename(annotation.image) if annotation.is_multi_image else get_stem(annotation.file)
    )


def _is_interrupted_without_manifest(directory: str) -> bool:
    """With an empty `predictions.json` and no manifest, no label in `directory` can be shown to be corrected."""
    has_manifest = os.path.exists(f"{directory}/{PRELABEL_MANIFEST}")
    return not has_manifest and read_prefix(f"{directory}/predictions.json").split() == [b"[", b"]"]


def _find_unchanged_batches(directory: str, by_file: dict[str, list[Annotation]]) -> Iterator[list[str]]:
    """Yield the label files of each unchanged batch, in the order of `PRELABEL_PATHS`."""
    entries_by_file: dict[str, list[ManifestEntry]] = {}
    for entry in _read_manifest(Path(directory)):
        for path in entry.files:
            entries = entries_by_file.setdefault(f"{directory}/{path}", [])
            if entries and entries[0].batch != entry.batch:  # the file was deleted, and predicted again
                entries.clear()
            entries.append(entry)
    for label_path in PRELABEL_PATHS.values():
        batches = defaultdict(list)
        for path, entries in entries_by_file.items():
            if path in by_file and f"{path}/".startswith(f"{directory}/{label_path}/"):
                batches[entries[0].batch].append(path)
        for paths in batches.values():
            if all(_is_unchanged(by_file[path], entries_by_file[path]) for path in paths):
                yield paths


def _read_manifest(directory: Path) -> list[ManifestEntry]:
    if not (path := directory / PRELABEL_MANIFEST).exists():
        return _infer_manifest(directory)
    entries = []
    for line in read_bytes(str(path), MAX_DATASET_BYTES).splitlines():
        with suppress(ValueError, TypeError):  # a partial line, whose label files were never written
            entries.append(ManifestEntry(**json.loads(line)))
    return entries


def _infer_manifest(directory: Path) -> list[ManifestEntry]:
    """Derive entries from `predictions.json`, for the output of versions that wrote no manifest."""
    if not any((directory / label_path).exists() for label_path in PRELABEL_PATHS.values()):
        return []
    by_stem: dict[str, list[Any]] = defaultdict(list)
    try:
        for result in json.loads(read_bytes(str(directory / "predictions.json"), MAX_DATASET_BYTES)):
            values = result["image"], [result["width"], result["height"]], result["labels"], result["boxes"]
            by_stem[strip_image_suffix(get_basename(result["image"]))].append(values)
    except (FileReadError, ValueError, KeyError, TypeError):
        return []
    entries = []
    for format, label_path in PRELABEL_PATHS.items():
        if format in _SUFFIXES:
            paths = (directory / label_path).rglob(f"[!.]*{_SUFFIXES[format]}")
            stems = {
                os.path.relpath(path, directory): strip_image_suffix(path.stem)
                for path in paths
                if path.stem != "classes"
            }
            if by_stem.keys() >= set(stems.values()):  # otherwise the directory holds the user's own labels
                entries += [
                    ManifestEntry("", [Path(path).as_posix()], *values)
                    for path, stem in stems.items()
                    for values in by_stem[stem]
                ]
        elif (directory / label_path).exists():
            entries += [ManifestEntry("", [label_path], *values) for results in by_stem.values() for values in results]
    return entries


def _is_unchanged(annotations: list[Annotation], entries: list[ManifestEntry]) -> bool:
    by_stem = defaultdict(list)
    for entry in entries:
        by_stem[strip_image_suffix(get_basename(entry.image))].append(entry)
    return all(
        any(
            _has_same_boxes(item, entry)
            for entry in (by_stem[get_image_stem(item)] if item.is_multi_image else entries)
        )
        for item in annotations
    )


def _has_same_boxes(annotation: Annotation, entry: ManifestEntry) -> bool:
    """Pre-labels are rounded, at most to whole pixels."""
    if list(map(normalise_class_name, annotation.names)) != list(map(normalise_class_name, entry.labels)):
        return False
    scales = entry.size * 2 if annotation.is_normalised else [1] * 4
    return all(
        abs(value * scale - predicted) <= 1
        for box, predicted_box in zip(annotation.boxes, entry.boxes, strict=True)
        for value, predicted, scale in zip(box, predicted_box, scales, strict=True)
    )
