"""Step 4: the splits that a dataset declares, by data.yaml, by lists, or by the names of files and directories."""

import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Sequence

from anchordet.data.discovery.data_yaml import DataYaml
from anchordet.data.discovery.file_index import FileIndex
from anchordet.data.discovery.pairing import Pair
from anchordet.data.paths import (
    find_split_keyword,
    get_basename,
    get_directory,
    get_location_key,
    get_stem,
    infer_sibling_splits,
    normalise_file_name,
    parse_split_name,
    strip_image_suffix,
)
from anchordet.data.record import FileReadError, Problem
from anchordet.data.text_files import read_lines

# A line of a per-class list: the image, and a flag for whether it contains the class.
_FLAGGED_LINE_PATTERN = re.compile(r"(.*\S)\s+(?:-1|0|1)")


def list_declared_directories(data_yaml: DataYaml, root: str | None, splits: Collection[str]) -> list[str]:
    """Return the image directories that `data_yaml` declares for `splits`, and their label directories."""
    directories: dict[str, None] = {}
    for entry in (entry for split in splits for entry in data_yaml.splits.get(split, [])):
        if (path := data_yaml.resolve_entry(entry, root)) and os.path.isdir(path):
            directories[path] = None
        elif path:
            stated = {get_directory(line.replace("\\", "/")) for line in read_lines(path) if line}
            listed = (
                posixpath.normpath(posixpath.join(get_directory(path), directory)) for directory in sorted(stated)
            )
            directories |= dict.fromkeys(
                directory for directory in listed if root is None or not _has_suffix_under_root(directory, root)
            )
    labels = map(_get_label_directory, directories)
    return [directory for directory in (*directories, *labels) if os.path.isdir(directory)]


def _get_label_directory(image_directory: str) -> str:
    """Replace the last `images` in the path with `labels`, by YOLO's convention."""
    return "/labels/".join(f"{image_directory}/".rsplit("/images/", 1)).rstrip("/")


def _has_suffix_under_root(directory: str, root: str) -> bool:
    """Whether a suffix of `directory` exists under `root`, as when a dataset was copied with its lists."""
    parts = directory.split("/")
    return any(os.path.isdir("/".join([root, *parts[i:]])) for i in range(1, len(parts)))


class DeclaredSplits:
    """`indices_by_split` maps each split to indices into `pairs`. `text_files` are the candidate list files."""

    def __init__(
        self,
        pairs: Sequence[Pair],
        files: FileIndex,
        text_files: Sequence[str],
        yamls: Sequence[DataYaml],
        root: str | None,
    ) -> None:
        self.problems: dict[str, list[Problem]] = defaultdict(list)  # by split
        self.notes: list[Problem] = []
        self.list_files: set[str] = set()  # the files that were read as lists
        self._pairs = pairs
        self._files = files
        self._by_stem: dict[str, list[int]] = defaultdict(list)
        self._by_path: dict[str, int] = {}
        if text_files or yamls:
            for index, pair in enumerate(pairs):
                for stem in {
                    normalise_file_name(pair.label_stem),
                    normalise_file_name(strip_image_suffix(get_basename(pair.image or pair.id))),
                }:
                    self._by_stem[stem].append(index)
                self._by_path[pair.image or pair.annotation.file] = index

        yaml_splits = self._read_yaml_splits(yamls, root)
        yaml_indices = {index for indices in yaml_splits.values() for index in indices}
        listed = self._read_list_splits(
            [text for text in text_files if text not in self.list_files], skipped_splits=set(yaml_splits)
        )
        listed_indices = {index for indices in listed.values() for index in indices}
        splits: dict[str, list[int]] = defaultdict(list)
        for split, indices in self._infer_from_names().items():
            # A data.yaml or a list overrides directory names, but unlisted images in a test directory stay test.
            if split == "test" or (split not in yaml_splits and split not in listed):
                splits[split] = [
                    index for index in indices if index not in yaml_indices and index not in listed_indices
                ]
        for source in (listed, yaml_splits):
            for split, indices in source.items():
                splits[split] = indices + splits[split]
        for split in ("val", "test"):
            # YOLO requires a `val` entry, so datasets without a validation split repeat `train`.
            if (
                split in yaml_splits
                and yaml_splits[split]
                and set(yaml_splits[split]) == set(yaml_splits.get("train", []))
            ):
                del splits[split]
        if "eval" in splits:
            other = "test" if splits.get("val") else "val"
            splits[other] += splits.pop("eval")
            self.problems[other] += self.problems.pop("eval", [])
        self.indices_by_split = {
            split: list(dict.fromkeys(indices))
            for split, indices in splits.items()
            if indices or split in listed or split in yaml_splits
        }

    def _infer_from_names(self) -> dict[str, list[int]]:
        splits = defaultdict(list)
        for index, pair in enumerate(self._pairs):
            for annotation in (pair.annotation, *pair.duplicate_annotations):
                split = find_split_keyword(annotation.subset) if annotation.subset else None
                split = split or (find_split_keyword(get_stem(annotation.file)) if annotation.is_multi_image else None)
                if split := split or self._files.get_split(annotation.file) or self._files.get_split(pair.image or ""):
                    splits[split].append(index)
        return splits

    def _read_yaml_splits(self, yamls: Sequence[DataYaml], root: str | None) -> dict[str, list[int]]:
        splits: dict[str, list[int]] = defaultdict(list)
        for data_yaml in yamls:
            for split, entries in data_yaml.splits.items():
                for entry in entries:
                    path = data_yaml.resolve_entry(entry, root)
                    indices = []
                    if path and os.path.isdir(path):
                        directories = (f"{path}/", f"{_get_label_directory(path)}/")
                        indices = [index for file, index in self._by_path.items() if file.startswith(directories)]
                    elif path:
                        indices = self._read_list(path, split)
                    if indices or split != "test":
                        splits[split] += indices
                    if not indices:
                        cause = f"'{split}: {entry}' {'has no labelled image' if path else 'does not exist'}"
                        # Exports name a test directory even when there is none.
                        (self.notes if split == "test" else self.problems[split]).append(Problem(data_yaml.file, cause))
        return splits

    def _read_list_splits(self, text_files: Sequence[str], skipped_splits: set[str]) -> dict[str, list[int]]:
        by_directory = defaultdict(list)
        for path in text_files:
            by_directory[get_directory(path)].append(path)
        splits: dict[str, list[int]] = defaultdict(list)
        for directory, paths in by_directory.items():
            relative_directory = f"/{self._files.get_relative_path(directory)}".lower()
            is_devkit = re.search(r"/imagesets(/main)?$", relative_directory) is not None
            if "/imagesets" in relative_directory and not is_devkit:
                continue  # the devkit's other tasks: Layout, Segmentation, Action
            names = {path: get_stem(path) for path in paths}
            plain_splits = set(map(parse_split_name, names.values()))
            sibling_splits = infer_sibling_splits(names.values())
            for path, name in names.items():
                split = parse_split_name(name)
                if not split and is_devkit:
                    suffix_split = parse_split_name(name.rpartition("_")[2])
                    split = suffix_split if suffix_split and self._has_flags(path) else name
                    if split == suffix_split and split in plain_splits:
                        self.list_files.add(path)
                        continue  # the devkit's lists by class repeat the split's own list
                elif not split and name in sibling_splits and self._files.find_images(self._read_first_line(path)):
                    split = sibling_splits[name]
                split = split or (name if name == "default" else None)
                if split and split not in skipped_splits:
                    splits[split] += self._read_list(path, split)
        return splits

    def _read_first_line(self, path: str) -> str:
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            return next((line.strip() for line in file if line.strip()), "")

    def _has_flags(self, path: str) -> bool:
        first_line = self._read_first_line(path)
        return not first_line or _FLAGGED_LINE_PATTERN.fullmatch(first_line) is not None

    def _read_list(self, path: str, split: str) -> list[int]:
        self.list_files.add(path)
        try:
            lines = read_lines(path)
        except FileReadError as error:
            self.problems[split].append(error.problem)
            return []
        if not any(lines):
            self.notes.append(Problem(path, f"this list is empty, so it adds no image to '{split}'"))
        indices = []
        for line_number, line in enumerate(lines, 1):
            if not line or (line.startswith("#") and not self._find_pair_indices(line, path)):
                continue
            flagged = _FLAGGED_LINE_PATTERN.fullmatch(line)
            matches = self._find_pair_indices(line, path) or (
                self._find_pair_indices(flagged[1], path) if flagged else []
            )
            if self._is_unlabelled_entry(line, split, matches):
                continue
            if len(matches) == 1:
                indices += matches
            elif matches:
                files = " or ".join(
                    self._files.get_relative_path(self._pairs[index].annotation.location) for index in matches[:5]
                )
                self.problems[split].append(Problem(path, f"line {line_number}: '{line}' could be {files}"))
            else:
                self.problems[split].append(Problem(path, f"line {line_number}: '{line}' has no annotation file"))
        return indices

    def _is_unlabelled_entry(self, line: str, split: str, indices: list[int]) -> bool:
        """Whether `line` names an image without labels, which test lists and YOLO lists allow."""
        images = self._files.find_images(line)
        if not indices:
            is_yolo = bool(self._pairs) and self._pairs[0].annotation.format == "yolo"
            return bool(images) and (split == "test" or is_yolo)
        # KITTI's test list names images in testing/, whose names collide with labelled images in training/.
        labelled = {self._files.get_split(self._pairs[index].image or "") for index in indices}
        return split == "test" and "test" not in labelled and "test" in map(self._files.get_split, images)

    def _find_pair_indices(self, line: str, path: str) -> list[int]:
        line = re.sub(r"(?i)\.(xml|txt|json)$", "", line.replace("\\", "/").strip('"'))
        if (exact := self._by_path.get(posixpath.normpath(posixpath.join(get_directory(path), line)))) is not None:
            return [exact]
        indices = self._by_stem.get(normalise_file_name(strip_image_suffix(get_basename(line))), [])
        if len(indices) < 2:
            return indices
        origin = re.sub(r"(?i)imagesets(/main)?", "", self._files.get_relative_path(get_directory(path)))
        expected_location = {*get_location_key(origin), *get_location_key(get_directory(line))}

        def compute_distance(index: int) -> tuple[bool, int, bool]:
            pair = self._pairs[index]
            file = pair.image or pair.annotation.file
            location = set(get_location_key(self._files.get_relative_path(get_directory(file))))
            is_other_split = self._files.get_split(file) != parse_split_name(get_stem(path))
            return pair.id != strip_image_suffix(get_basename(line)), len(expected_location ^ location), is_other_split

        min_distance = min(map(compute_distance, indices))
        return [index for index in indices if compute_distance(index) == min_distance]
