"""Write predictions as labels to correct in a labelling tool."""

import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from uuid import uuid4

import numpy as np

from anchordet.data.discovery.prelabel_manifest import PRELABEL_PATHS, ManifestEntry, append_to_manifest, get_label_path
from anchordet.data.formats import coco, label_studio, voc, yolo
from anchordet.data.images.decoding import read_image_metadata
from anchordet.data.label_map import LabelMap
from anchordet.data.record import Record
from anchordet.data.splits.fingerprints import Fingerprints
from anchordet.inference.outputs.label_priority import rank_for_labelling
from anchordet.inference.prediction import Prediction
from anchordet.system.console import format_count
from anchordet.system.errors import UserError
from anchordet.system.files import encode_utf8, open_atomic, write_json

ORDER_FILE_NAME = "label_next.json"


@dataclass
class PrelabelWriter:
    output_directory: Path
    formats: Collection[str]  # keys of `PRELABEL_PATHS`
    classes: Sequence[str]
    fingerprints: Fingerprints | None
    label_map: LabelMap = field(default_factory=LabelMap)
    records: list[Record] = field(default_factory=list)
    order: list[int] = field(default_factory=list)  # indices into `records`, set by `write_combined_files`
    batch: str = field(default_factory=lambda: uuid4().hex)  # identifies this run in the manifest

    def check_no_overwrite(self, stems: Sequence[str]) -> None:
        """Raise UserError if writing the labels of `stems` would replace a file."""
        if "yolo" in self.formats and "classes" in map(str.casefold, stems):
            raise UserError("The labels of the image named 'classes' would replace YOLO's class list. Rename it.")
        paths = [self.output_directory / get_label_path(format, stem) for format in self.formats for stem in stems]
        class_list = self.output_directory / get_label_path("yolo", "classes")
        expected_lines = self._serialise_class_list().splitlines()
        if "yolo" in self.formats and class_list.exists() and class_list.read_bytes().splitlines() != expected_lines:
            paths.append(class_list)
        for path in filter(Path.exists, paths):
            raise UserError(f"{path} exists, and may hold corrections. Choose another output_dir=")

    def add_prediction(self, image: Path, stem: str, prediction: Prediction) -> None:
        """Record `prediction` for the file `image` in the manifest, and write its per-image label files as `stem`."""
        metadata = read_image_metadata(path := str(image))
        names = tuple(prediction.labels)
        kinds = np.zeros(len(names), np.uint8)
        record = Record(
            stem, path, path, metadata.digest, *metadata.size, names, prediction.boxes, kinds, metadata.thumbnail
        )
        self.records.append(record)
        files = [get_label_path(format, stem) for format in self.formats]
        entry = ManifestEntry(self.batch, files, path, list(metadata.size), list(names), prediction.boxes.tolist())
        append_to_manifest(self.output_directory, [entry])
        if "voc" in self.formats:
            named_boxes = zip(names, prediction.boxes.tolist(), strict=True)
            self._write_file("voc", stem, voc.serialise_annotation(image, metadata.size, named_boxes))
        if "yolo" in self.formats:
            yolo_names = self.label_map.get_yolo_names(self.classes)
            if len(self.records) == 1:
                self._write_file("yolo", "classes", self._serialise_class_list())
            self._write_file("yolo", stem, yolo.serialise_annotation(record, yolo_names).encode())

    def write_combined_files(self) -> None:
        """Write the files that cover all images, which they list in labelling order."""
        if not self.records:
            return
        self.order = rank_for_labelling(self.records, self.fingerprints)
        write_json(self.output_directory / ORDER_FILE_NAME, [self.records[index].image for index in self.order])
        records = [self.records[index] for index in dict.fromkeys([*self.order, *range(len(self.records))])]
        image_root = os.path.commonpath([os.path.dirname(os.path.abspath(str(record.image))) for record in records])
        names = [Path(os.path.relpath(str(record.image), image_root)).as_posix() for record in records]
        if "coco" in self.formats:
            category_ids = self.label_map.get_coco_ids(self.classes)
            write_json(
                self.output_directory / PRELABEL_PATHS["coco"], coco.build_document(records, names, category_ids)
            )
        if "label_studio" in self.formats:
            # Label Studio's local file paths are relative to the parent of the storage directory.
            served_paths = [f"{Path(image_root).name}/{name}" for name in names]
            write_json(
                self.output_directory / PRELABEL_PATHS["label_studio"], label_studio.build_tasks(records, served_paths)
            )
            with open_atomic(self.output_directory / "label_studio_interface.xml") as file:
                file.write(label_studio.build_interface(self.classes))

    def format_summary(self) -> str:
        """Return the console lines that list the output files, after `write_combined_files`."""
        skipped_count = len(self.records) - len(self.order)
        skipped = f"\nNot listed there: {format_count(skipped_count, 'image')}, duplicated or in the model's data."
        return (
            f"Pre-labels: {', '.join(str(self.output_directory / PRELABEL_PATHS[name]) for name in self.formats)}\n"
            f"To correct, in this order: {self.output_directory / ORDER_FILE_NAME} "
            f"({format_count(len(self.order), 'image')}){skipped if skipped_count else ''}"
        )

    def _serialise_class_list(self) -> bytes:
        return encode_utf8("".join(f"{name}\n" for name in self.label_map.get_yolo_names(self.classes)))

    def _write_file(self, format: str, stem: str, content: bytes) -> None:
        """Write atomically: a partial file would differ from the manifest, and so count as a correction."""
        path = self.output_directory / get_label_path(format, stem)
        path.parent.mkdir(parents=True, exist_ok=True)
        with open_atomic(path) as file:
            file.write(content)
