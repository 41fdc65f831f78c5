"""Read the roots of a dataset into records. Nothing is cached on disk."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from anchordet.data.archives import extract_archive, is_archive
from anchordet.data.discovery.annotation_validation import get_coordinate_size, make_record
from anchordet.data.discovery.box_plausibility import apply_box_format, diagnose_alignment, diagnose_boxes
from anchordet.data.discovery.dataset_source import DatasetSource
from anchordet.data.discovery.pairing import MISSING_IMAGE, Pair
from anchordet.data.images.decoding import ImageMetadata, read_image_metadata
from anchordet.data.label_map import LabelMap
from anchordet.data.paths import get_directory, parse_split_name
from anchordet.data.record import ANY_CLASS, Annotation, FileReadError, Problem, Record
from anchordet.system.console import show_progress
from anchordet.system.errors import UserError, make_choice_error

ALL_SPLITS = "all"
_CHUNK_SIZE = 256
_MAX_GROUPS_CHECKED_BY_PIXELS = 4  # the largest of each read, which bounds the images that are decoded again
PairKey = tuple[str, int]  # a source's name, and an index into its pairs
Group = tuple[str, str]  # a label file or a directory of them, and a format: boxes that share a convention


class DatasetIndex:
    """The annotated images under one or more roots. The arguments are the `data.*` keys of the same names.

    Reading collects `problems`, which exclude their image, and `notes`, which are warnings.
    """

    def __init__(
        self,
        root: Path | Sequence[Path],
        format: str | None = None,
        years: Sequence[int] = (),
        wrong_size: str = "stop",
        unlabelled: str = "auto",
        unlabelled_dir: str | None = None,
        box_format: str | None = None,
    ) -> None:
        roots = [root] if isinstance(root, Path) else list(root)
        self.root = ", ".join(map(str, roots))
        self.wrong_size = wrong_size
        self.sources: dict[str, DatasetSource] = {}
        for name, path in _name_roots(roots, years).items():
            try:
                self.sources[name] = source = DatasetSource(path, format, unlabelled, unlabelled_dir)
            except FileReadError as error:
                raise UserError(str(error)) from error
            if len(roots) > 1 and not source.splits and (split := parse_split_name(path.name)):
                source.splits = {"val" if split == "eval" else split: list(range(len(source.pairs)))}
        sources = self.sources.values()
        self.format = "+".join(sorted({format for source in sources for format in source.formats}))
        self._named_format = _find_named_format(sources)
        self.label_map = LabelMap.from_class_lists(
            class_list
            for source in sources
            for class_list in source.class_lists
            if not (class_list.is_nameless and self._named_format)
        )
        self.declared_classes = self.label_map.get_names()
        self.box_format = box_format
        self.splits = sorted({split for source in sources for split in source.splits})
        self.notes = [note for source in sources for note in source.notes]
        self._problems = dict.fromkeys(problem for source in sources for problem in source.problems)
        self.loaded: dict[PairKey, Record | Problem] = {}
        self._group_sizes: dict[Group, dict[PairKey, tuple[int, int]]] = defaultdict(dict)

    @property
    def problems(self) -> list[Problem]:
        return list(self._problems)

    def has_split(self, split: str) -> bool:
        """Whether a split exists and lists anything."""
        split = split.rpartition("/")[2]
        return any(source.splits.get(split) or source.split_problems.get(split) for source in self.sources.values())

    def get_pair(self, key: PairKey) -> Pair:
        return self.sources[key[0]].pairs[key[1]]

    def list_keys(self, splits: str, report_problems: bool = True) -> list[PairKey]:
        """Return the keys of `splits`: a name, a union such as `train+val`, or one source's, such as `VOC2007/test`."""
        keys: list[PairKey] = []
        for split in splits.split("+"):
            source_name, _, name = split.rpartition("/")
            if name not in self.splits and (canonical_name := parse_split_name(name)):
                name = canonical_name if canonical_name != "eval" else "test" if self.has_split("test") else "val"
            sources = {key: source for key, source in self.sources.items() if not source_name or key == source_name}
            if not any(name == ALL_SPLITS or name in source.splits for source in sources.values()):
                raise make_choice_error("split", split, {*self.splits, "val", ALL_SPLITS})
            for key, source in sources.items():
                keys += [
                    (key, index)
                    for index in (range(len(source.pairs)) if name == ALL_SPLITS else source.splits.get(name, []))
                ]
                for problem_split, problems in source.split_problems.items():
                    if report_problems and name in (ALL_SPLITS, problem_split):
                        self._problems |= dict.fromkeys(problems)
        return list(dict.fromkeys(keys))

    def read_records(
        self, splits: str | list[PairKey], require_images: bool = True, report_problems: bool = True
    ) -> list[Record]:
        """Return the valid records of `splits`, given as for `list_keys` or as keys.

        `require_images` makes a missing image a problem. `report_problems` adds the invalid records to `problems`.
        """
        keys = self.list_keys(splits, report_problems) if isinstance(splits, str) else splits
        self._load_records([key for key in keys if key not in self.loaded], require_images)
        records = {key: result for key in keys if isinstance(result := self.loaded[key], Record)}
        if report_problems:
            self._problems |= {result: None for key in keys if isinstance(result := self.loaded[key], Problem)}
        id_counts = Counter(record.id for record in records.values())
        return [
            record if id_counts[record.id] == 1 else replace(record, id=self._get_qualified_id(key))
            for key, record in records.items()
        ]

    def _get_qualified_id(self, key: PairKey) -> str:
        """Return an id that includes the path, for an image whose stem is not unique."""
        pair = self.get_pair(key)
        files = self.sources[key[0]].files
        path = pair.annotation.file
        if pair.annotation.is_multi_image:
            path = pair.image or f"{get_directory(path)}/{pair.annotation.image}"
        return f"{key[0]}/{files.get_relative_path(path)}" if len(self.sources) > 1 else files.get_relative_path(path)

    def _load_records(self, keys: list[PairKey], require_images: bool) -> None:
        if not keys:
            return
        notes: dict[PairKey, str | None] = {}
        changed_groups = set()
        # Decoders release the GIL, so threads check images on every core.
        with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool, show_progress("Reading", len(keys)) as advance:
            for start in range(0, len(keys), _CHUNK_SIZE):
                chunk = keys[start : start + _CHUNK_SIZE]
                for key, metadata in zip(
                    chunk, list(pool.map(_read_pair_metadata, map(self.get_pair, chunk))), strict=True
                ):
                    pair = self.get_pair(key)
                    try:
                        valid_metadata = self._validate_pair(key, metadata, require_images)
                        changed_groups.add(self._add_to_group(key, valid_metadata))
                        self.loaded[key], notes[key] = make_record(
                            pair.id,
                            apply_box_format(pair.annotation, self.box_format),
                            pair.image,
                            valid_metadata,
                            self.wrong_size,
                        )
                    except FileReadError as error:
                        self.loaded[key] = error.problem
                advance(len(chunk))
        for rank, group in enumerate(sorted(changed_groups, key=lambda key: (-len(self._group_sizes[key]), key))):
            self._check_group(group, use_pixels=rank < _MAX_GROUPS_CHECKED_BY_PIXELS and self.box_format is None)
        self.notes += [
            Problem(self.get_pair(key).annotation.location, note)
            for key, note in notes.items()
            if note and isinstance(self.loaded[key], Record)
        ]

    def _validate_pair(
        self, key: PairKey, metadata: ImageMetadata | FileReadError | None, require_image: bool
    ) -> ImageMetadata | None:
        pair = self.get_pair(key)
        annotation = pair.annotation
        if annotation.error:
            raise FileReadError(annotation.location, annotation.error)
        if isinstance(metadata, FileReadError):
            raise metadata
        if metadata is None and require_image:
            files = self.sources[key[0]].files
            hint = "".join(
                f"; {files.get_relative_path(image)} has the same name, but is in a different directory"
                for image in pair.rejected_images
            )
            raise FileReadError(annotation.location, MISSING_IMAGE + hint)
        if self._named_format and annotation.class_list and annotation.class_list.is_nameless:
            raise FileReadError(
                _get_group(annotation)[0],
                f"these {annotation.format} labels have class ids without names, so they cannot be matched to the "
                f"classes of the {self._named_format} labels. Choose one with data.format={self._named_format} or "
                f"data.format={annotation.format}, or name the ids in a classes.txt",
            )
        return metadata

    def _add_to_group(self, key: PairKey, metadata: ImageMetadata | None) -> Group:
        annotation = self.get_pair(key).annotation
        group = _get_group(annotation)
        if annotation.boxes and (size := get_coordinate_size(annotation, metadata, self.wrong_size)):
            self._group_sizes[group][key] = size
        return group

    def _check_group(self, group: Group, use_pixels: bool) -> None:
        """If the boxes of `group` are implausible, one problem replaces all its records."""
        sizes = self._group_sizes[group]
        annotations = [self.get_pair(key).annotation for key in sizes]
        cause = diagnose_boxes(annotations, list(sizes.values()), self.box_format)
        if cause is None and use_pixels:
            images = {key: item.image for key in sizes if isinstance(item := self.loaded[key], Record) and item.image}
            with_images = [self.get_pair(key).annotation for key in images]
            cause = diagnose_alignment(with_images, [sizes[key] for key in images], list(images.values()))
        if cause:
            problem = Problem(annotations[0].file if len(annotations) == 1 else group[0], cause)
            self.loaded |= dict.fromkeys(sizes, problem)


def _get_group(annotation: Annotation) -> Group:
    return annotation.file if annotation.is_multi_image else get_directory(annotation.file), annotation.format


def _find_named_format(sources: Iterable[DatasetSource]) -> str | None:
    """Return the format of the first annotation with a class name that is not a number."""
    annotations = (pair.annotation for source in sources for pair in source.pairs)
    return next((item.format for item in annotations if not all(map(str.isdecimal, {*item.names} - {ANY_CLASS}))), None)


def _read_pair_metadata(pair: Pair) -> ImageMetadata | FileReadError | None:
    try:
        return read_image_metadata(pair.image) if pair.image and not pair.annotation.error else None
    except FileReadError as error:
        return error


def _name_roots(roots: list[Path], years: Sequence[int]) -> dict[str, Path]:
    sources: dict[str, Path] = {}
    for root in dict.fromkeys(roots):
        if not root.exists():
            raise UserError(f"data.root={root} is not a directory or a file.")
        for path in _find_year_directories(extract_archive(root) if is_archive(root) else root, years):
            sources[path.name if path.name not in sources else f"{path.name}-{len(sources) + 1}"] = path
    return sources


def _find_year_directories(root: Path, years: Sequence[int]) -> list[Path]:
    """Return the directories of `years` in a VOCdevkit, or `root` if it is not a devkit."""
    devkit = root / "VOCdevkit" if (root / "VOCdevkit").is_dir() else root
    directories = {path.name: path for path in sorted(devkit.glob("VOC*/")) if re.fullmatch(r"VOC\d{4}", path.name)}
    if not directories and len(years) < 2:
        return [root]
    if missing := [f"VOC{year}" for year in years if f"VOC{year}" not in directories]:
        raise UserError(f"data.root={root} has no {' or '.join(missing)}; it should be the VOCdevkit directory.")
    return [directories[f"VOC{year}"] for year in years] or list(directories.values())
