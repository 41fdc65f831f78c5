"""The VOC devkit's result files: for each class, lines of `image score xmin ymin xmax ymax`, 1-based."""

import hashlib
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

import numpy as np

from anchordet.data.paths import strip_image_suffix
from anchordet.data.record import FileReadError
from anchordet.data.text_files import read_lines
from anchordet.metrics.table import BoxTable
from anchordet.system.console import log_info
from anchordet.system.errors import UserError
from anchordet.system.files import encode_utf8, write_json

MAX_BYTES = 2 << 30
MAX_NAME_BYTES = 160  # of a class in a file name; file systems allow 255 for the whole name
ONE_BASED_OFFSET = np.array([1, 1, 0, 0])


class ResultManifest(NamedTuple):
    classes: list[str]
    proposals: bool
    images: list[str] | None  # version 0.1 did not list them


def _escape_file_name(name: str, escape_uppercase: bool = False) -> str:
    """Percent-encode unsafe characters. `escape_uppercase` is for case-insensitive file systems."""
    unsafe_pattern = re.compile(r'[\x00-\x1f/\\:*?"<>|%]')
    return "".join(
        "".join(f"%{byte:02X}" for byte in character.encode())
        if unsafe_pattern.match(character) or (escape_uppercase and character.isupper())
        else character
        for character in name
    )


def _encode_class_name(name: str, classes: Sequence[str]) -> str:
    """Return `name` as part of a file name. Beyond `MAX_NAME_BYTES`, it is truncated and ends in a hash."""
    has_case_collision = sum(other.casefold() == name.casefold() for other in classes) > 1
    encoded = _escape_file_name(encode_utf8(name).decode(), has_case_collision).encode()
    if len(encoded) <= MAX_NAME_BYTES:
        return encoded.decode()
    return f"{encoded[: MAX_NAME_BYTES - 17].decode(errors='ignore')}~{hashlib.sha256(encoded).hexdigest()[:16]}"


def _get_manifest_path(directory: Path, split: str) -> Path:
    return directory / f"classes_{_escape_file_name(split)}.json"


def write_results(
    directory: Path, split: str, detections: BoxTable, image_ids: Sequence[str], classes: Sequence[str], proposals: bool
) -> None:
    """Write a result file for each class, with enough digits to reproduce the scores, and a `ResultManifest`.

    `detections.image` indexes `image_ids`, and `detections.label` indexes `classes`.
    """
    directory.mkdir(exist_ok=True)
    for label, name in enumerate(classes):
        table = detections[detections.label == label]
        columns = zip(
            table.image.tolist(), table.score.tolist(), (table.boxes + ONE_BASED_OFFSET).tolist(), strict=True
        )
        with open(
            directory / f"comp4_det_{_escape_file_name(split)}_{_encode_class_name(name, classes)}.txt", "wb"
        ) as file:
            file.writelines(
                encode_utf8(f"{image_ids[image]} {score:.9g} {x1:.10g} {y1:.10g} {x2:.10g} {y2:.10g}\n")
                for image, score, (x1, y1, x2, y2) in columns
            )
    write_json(
        _get_manifest_path(directory, split),
        {"classes": list(classes), "proposals": proposals, "images": list(image_ids)},
    )


def find_result_files(directory: Path, split: str) -> dict[str, Path]:
    """Return the files by class name: `comp4_det_<split>_<class>.txt` with any prefix, or else `<class>.txt`."""
    if not directory.is_dir():
        raise UserError(f"detections={directory} is not a directory.")
    paths = sorted(path for path in directory.glob("*.txt") if not path.name.startswith("."))
    files: dict[str, Path] = {}
    manifest = read_manifest(directory, split)
    names = {_encode_class_name(name, manifest.classes): name for name in manifest.classes} if manifest else {}
    for path in paths:
        _, marker, name = path.stem.partition(f"det_{_escape_file_name(split)}_")
        name = names.get(name) or unquote(name)
        if marker and files.setdefault(name, path) != path:
            raise UserError(f"{files[name]} and {path} are both results for '{name}'.")
    files = files or {path.stem: path for path in paths if "_det_" not in path.name}
    if not files:
        example = f" It has {paths[0].name}; select that split with split=" if paths else ""
        raise UserError(f"{directory} has no comp4_det_{split}_<class>.txt.{example}")
    return files


def read_manifest(directory: Path, split: str) -> ResultManifest | None:
    """Return the manifest that `write_results` wrote for `split`, or None if `directory` has none."""
    if not (path := _get_manifest_path(directory, split)).is_file():
        return None
    try:
        content = json.loads(path.read_bytes())
        return ResultManifest(list(content["classes"]), bool(content["proposals"]), content.get("images"))
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged; delete it to score every class of the data.") from error


def read_results(files: dict[str, Path], image_ids: Sequence[str], classes: Sequence[str]) -> BoxTable:
    """Read `files` into a table whose `image` indexes `image_ids` and whose `label` indexes `classes`."""
    if missing := [name for name in classes if name not in files]:
        log_info(f"No result file, so an AP of 0, for: {', '.join(missing)}. Score a subset with data.classes=[...]")
    if unknown := [name for name in files if name not in classes]:
        log_info(f"Not scored, since the split has no such class: {', '.join(unknown)}")
    image_indices = {image_id: index for index, image_id in enumerate(image_ids)}
    tables = [_read_file(files[name], label, image_indices) for label, name in enumerate(classes) if name in files]
    if not tables:
        raise UserError("No result file is for a class of this split.")
    return BoxTable.concatenate_tables(tables)


def _read_file(path: Path, label: int, image_indices: dict[str, int]) -> BoxTable:
    try:
        lines = read_lines(str(path), MAX_BYTES)
    except FileReadError as error:
        raise UserError(str(error)) from error
    images, rows = [], []
    for line_number, line in enumerate(lines, 1):
        if not line:
            continue
        try:
            image_id, score, x1, y1, x2, y2 = line.rsplit(None, 5)
            rows.append((float(score), float(x1), float(y1), float(x2), float(y2)))
            images.append(
                image_indices[image_id] if image_id in image_indices else image_indices[strip_image_suffix(image_id)]
            )
        except ValueError:
            raise UserError(f"{path}, line {line_number}: expected 'image score xmin ymin xmax ymax'.") from None
        except KeyError:
            raise UserError(f"{path}, line {line_number}: the split has no image '{image_id}'.") from None
    values = np.array(rows).reshape(-1, 5)
    if not np.isfinite(values).all():
        raise UserError(f"{path} contains a value that is not a finite number.")
    return BoxTable.from_detections(
        np.array(images), np.full(len(images), label), values[:, 1:] - ONE_BASED_OFFSET, values[:, 0]
    )
