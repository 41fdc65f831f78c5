"""YOLO's data.yaml: the class names, and the directories or list files of each split."""

import os
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import yaml

from anchordet.data.paths import find_split_keyword, get_basename, get_directory
from anchordet.data.record import FileReadError
from anchordet.data.text_files import read_bytes

_STANDARD_NAMES = ("data.yaml", "data.yml", "dataset.yaml", "dataset.yml")
_SPLIT_KEYS = {"train": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}


@dataclass
class DataYaml:
    file: str = field(compare=False)
    names: dict[int, str]
    splits: dict[str, list[str]]  # directories and list files, as written
    base: str  # the `path` that they are relative to
    has_keypoints: bool

    def resolve_entry(self, entry: str, root: str | None) -> str | None:
        """Return the directory or list file that `entry` refers to, preferring one under `root`. None if missing.

        The leading directories of `entry` may be stale if the dataset was moved, so its suffixes are tried too.
        Roboflow writes `../train/images` for `train/images`.
        """
        yaml_directory = get_directory(self.file)
        entry = os.path.expanduser(entry.replace("\\", "/"))
        stated_path = os.path.join(os.path.expanduser(self.base.replace("\\", "/")), entry)
        parts = [part for part in stated_path.split("/") if part.strip(".")]
        entry_parts = [part for part in entry.split("/") if part.strip(".")]
        # Dropping a split's name would turn a missing `valid/images` into some other `images`.
        min_part_count = max(
            (
                len(entry_parts) - index
                for index, part in enumerate(entry_parts[-2:], len(entry_parts[:-2]))
                if find_split_keyword(part)
            ),
            default=1,
        )
        suffixes = ["/".join(parts[index:]) for index in range(len(parts) - min_part_count + 1)]
        candidates = [
            os.path.join(yaml_directory, stated_path),
            *(f"{base}/{suffix}" for suffix in suffixes for base in (yaml_directory, root or yaml_directory)),
        ]
        if entry.startswith("../") and not self.base:
            candidates.insert(0, f"{yaml_directory}/{'/'.join(parts)}")
        matches = [Path(os.path.abspath(path)).as_posix() for path in candidates if os.path.exists(path)]
        paths_under_root = [path for path in matches if root and f"{path}/".startswith(f"{root}/")]
        return next(iter(paths_under_root or matches), None)


def read_data_yaml(path: str) -> DataYaml | None:
    """Return None if `path` is YAML that does not describe a dataset."""
    content = read_bytes(path)
    try:
        # The base loader keeps a class called `no` or `010` as written.
        document = yaml.load(content, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        if b"names" not in content and get_basename(path) not in _STANDARD_NAMES:
            return None
        raise FileReadError(path, f"broken YAML: {' '.join(str(error).split())}") from error
    if document is None and get_basename(path) in _STANDARD_NAMES:
        raise FileReadError(path, "the file is empty")
    if not isinstance(document, dict) or not ("names" in document or {"train", "nc"} <= document.keys()):
        return None
    names = document.get("names", [])
    names = {str(class_id): name for class_id, name in enumerate(names)} if isinstance(names, list) else names
    if not isinstance(names, dict) or not all(key.isdecimal() and isinstance(names[key], str) for key in names):
        raise FileReadError(path, "'names' must be a list, or map class numbers to names")
    splits = {
        split: [str(entry) for entry in (value if isinstance(value, list) else [value])]
        for key, split in _SPLIT_KEYS.items()
        if (value := document.get(key)) and not _is_null(value)
    }
    base = "" if _is_null(document.get("path", "")) else str(document["path"])
    names_by_id = {int(key): "" if _is_null(name) else name for key, name in names.items()}
    return DataYaml(path, names_by_id, splits, base, "kpt_shape" in document)


def _is_null(value: object) -> bool:
    return value in ("", "~", "null", "Null", "NULL")


def select_data_yamls(paths: list[str]) -> list[DataYaml]:
    """Return at most one of `paths` per directory. A standard name takes precedence; other candidates must agree."""
    by_directory = defaultdict(list)
    for data_yaml in filter(None, map(read_data_yaml, paths)):
        by_directory[get_directory(data_yaml.file)].append(data_yaml)
    standard_files = {
        directory: [data_yaml for data_yaml in matches if get_basename(data_yaml.file).lower() in _STANDARD_NAMES]
        for directory, matches in by_directory.items()
    }
    selected = []
    for directory, matches in by_directory.items():
        if not standard_files[directory] and any(standard_files.values()):
            continue  # an unrelated file, such as the coco.yaml of a checked-out training tool
        first, *others = standard_files[directory] or matches
        for other in others:
            if other != first:
                raise FileReadError(
                    first.file, f"it disagrees with {other.file}. Name the right one with data.root=FILE"
                )
        selected.append(first)
    return selected
