"""Run the discovery steps 1 to 4 on one root. No image is decoded."""

import os
from collections import defaultdict
from pathlib import Path

from anchordet.data.archives import ARCHIVE_SUFFIXES, is_archive
from anchordet.data.classes import get_spelling_key, is_background
from anchordet.data.discovery import class_lists, data_yaml
from anchordet.data.discovery.declared_splits import DeclaredSplits, list_declared_directories
from anchordet.data.discovery.file_index import FileIndex, walk_directory
from anchordet.data.discovery.label_reader import UNKNOWN_FORMAT, LabelReader
from anchordet.data.discovery.pairing import Pair, pair_annotations
from anchordet.data.discovery.prelabel_manifest import UNCORRECTED, find_uncorrected_files, get_image_stem
from anchordet.data.formats.registry import list_label_suffixes
from anchordet.data.images.decoding import IMAGE_SUFFIXES
from anchordet.data.paths import get_basename, get_directory, has_content_keyword, strip_image_suffix
from anchordet.data.record import Annotation, ClassList, Problem
from anchordet.data.text_files import normalise_class_name
from anchordet.system.console import format_count
from anchordet.system.errors import UserError

# YOLO's convention makes an image without a label file background. Above this fraction, the labelling
# is more likely unfinished.
MAX_BACKGROUND_FRACTION = 0.2
_YAML_SUFFIXES = (".yaml", ".yml")


class DatasetSource:
    """The pairs, splits and class lists of `root`. The other arguments are the `data.*` keys of the same names."""

    def __init__(self, root: Path, format: str | None, unlabelled: str, unlabelled_dir: str | None = None) -> None:
        is_yaml = root.is_file() and root.suffix.lower() in _YAML_SUFFIXES
        is_label_file = root.is_file() and not is_yaml
        if is_label_file and not root.name.lower().endswith(list_label_suffixes()):
            suffixes = ", ".join((*_YAML_SUFFIXES, *list_label_suffixes(), *ARCHIVE_SUFFIXES))
            raise UserError(f"data.root={root} is not a directory, nor a file that ends in {suffixes}.")
        self.files = files = FileIndex(_find_image_root(root) if is_label_file else root.parent if is_yaml else root)
        yaml_paths = [root.as_posix()] if is_yaml else files.find_by_suffix(*_YAML_SUFFIXES)
        yamls = [] if is_label_file else data_yaml.select_data_yamls(yaml_paths)
        if is_yaml and not yamls:
            raise UserError(f"data.root={root} has no 'names', so it does not describe a dataset.")
        search_root = None if is_yaml else files.root
        for item in yamls if format in (None, "yolo") else []:
            for directory in list_declared_directories(item, search_root, item.splits):
                files.add_directory(directory)

        all_paths = files.find_by_suffix(*list_label_suffixes(), *class_lists.CLASS_LIST_SUFFIXES)
        paths = [root.as_posix()] if is_label_file else all_paths
        if is_yaml:  # the user has chosen this class list
            paths = [path for path in paths if not (class_lists.is_class_list(path) and yamls[0].names)]
        reader = LabelReader(files, paths, yamls, format)
        self.formats = sorted({annotation.format for annotation in reader.annotations} - {""})
        if not reader.annotations:
            details = "".join(f"\n  {path}: {reason}" for path, reason in list(reader.excluded.items())[:5])
            if is_label_file:
                raise UserError(f"data.root={root} holds no {format + ' ' if format else ''}annotations.{details}")
            for archive in filter(is_archive, sorted(Path(files.root).iterdir())):
                details += f"\n  {archive}: an archive, which is read only when data.root names it"
            raise UserError(
                f"{root} holds {format_count(len(files.images), 'image')}, but no {format + ' ' if format else ''}"
                f"annotations that can be read. data.root should be the directory that holds both.{details}"
            )
        uncorrected_files = find_uncorrected_files(reader.annotations, files)
        self.pairs = pair_annotations(
            [item for item in reader.annotations if item.file not in uncorrected_files], files
        )
        self.class_lists = self._collect_class_lists(reader, yamls, set(map(get_directory, uncorrected_files)))
        self.problems: list[Problem] = []  # those that concern every split
        declared_directories = {
            directory for item in yamls for directory in list_declared_directories(item, search_root, ("train", "val"))
        }
        prelabelled = {get_image_stem(item) for item in reader.annotations if item.file in uncorrected_files}
        self.backgrounds = self._find_backgrounds(unlabelled, unlabelled_dir, declared_directories, prelabelled)
        self.pairs += self.backgrounds

        yamls = yamls if "yolo" in self.formats else []
        splits = DeclaredSplits(self.pairs, files, reader.other_text_files, yamls, search_root)
        self.splits = splits.indices_by_split
        self.split_problems = splits.problems
        self.notes = splits.notes
        self.list_files = splits.list_files | reader.class_lists.keys() | reader.interfaces.keys()
        self.excluded = dict.fromkeys(set(all_paths) - set(paths), "not the file that data.root names")
        self.excluded |= {path: UNKNOWN_FORMAT for path in reader.other_text_files if path not in self.list_files}
        self.excluded |= reader.excluded | files.excluded | dict.fromkeys(uncorrected_files, UNCORRECTED)

    def _collect_class_lists(
        self, reader: LabelReader, yamls: list[data_yaml.DataYaml], prelabel_dirs: set[str]
    ) -> list[ClassList]:
        """Return, in order of precedence, the lists that give the labels their ids, then other lists of their names."""
        annotations = [
            annotation for pair in self.pairs for annotation in (pair.annotation, *pair.duplicate_annotations)
        ]
        annotations.sort(key=lambda annotation: annotation.format != "yolo")
        own_lists = dict.fromkeys(annotation.class_list for annotation in annotations if annotation.class_list)
        names = {name for annotation in annotations for name in annotation.names}
        labelled = {get_spelling_key(normalise_class_name(name)) for name in names}
        # A list of other classes, such as the `coco.names` of a training tool, declares nothing about these labels.
        unlisted = names.difference(*(class_list.names for class_list in own_lists))
        other_lists = [[name for _, name in sorted(item.names.items())] for item in yamls]
        other_lists += [
            listed_names
            for path, listed_names in reader.class_lists.items()
            if get_directory(path) not in prelabel_dirs
        ]
        return [*own_lists] + [
            ClassList(tuple(name for name in listed_names if name and (name in names or not is_background(name))))
            for listed_names in other_lists
            if unlisted and any(get_spelling_key(normalise_class_name(name)) in labelled for name in listed_names)
        ]

    def find_indices_without_images(self) -> set[int]:
        """Return the pair indices of the test split if it has no images at all. It can still score result files."""
        indices = self.splits.get("test", [])
        pairs = [self.pairs[index] for index in indices]
        return set() if any(pair.image or pair.annotation.error for pair in pairs) else set(indices)

    def _find_backgrounds(
        self, policy: str, unlabelled_dir: str | None, declared_directories: set[str], prelabelled_stems: set[str]
    ) -> list[Pair]:
        """Return pairs for the images without labels that count as background. Those in `unlabelled_dir` never do."""
        if policy == "skip":
            return []
        labelled = {pair.image for pair in self.pairs}
        excluded_stems = {pair.id for pair in self.pairs if not pair.image}  # their labels exist, but matched no image
        excluded_stems |= prelabelled_stems  # unreviewed pre-labels do not show that an image is empty
        seed_images = [
            pair.image
            for pair in self.pairs
            if pair.image and (policy == "background" or pair.annotation.format == "yolo")
        ]
        directories = {*map(get_directory, seed_images), *declared_directories}
        by_split: dict[str | None, list[str]] = defaultdict(list)
        for image in self.files.images:
            if get_directory(image) in directories and not (unlabelled_dir and image.startswith(f"{unlabelled_dir}/")):
                by_split[self.files.get_split(image)].append(image)
        backgrounds = []
        for images in by_split.values():
            unlabelled_images = [
                image
                for image in images
                if image not in labelled and strip_image_suffix(get_basename(image)) not in excluded_stems
            ]
            if policy != "background" and len(unlabelled_images) > max(2, MAX_BACKGROUND_FRACTION * len(images)):
                cause = (
                    f"{len(unlabelled_images):,} of {len(images):,} images have no label file, "
                    f"such as {get_basename(unlabelled_images[0])}. "
                    "If they show no objects, set data.unlabelled=background. "
                    "If they are not labelled yet, set data.unlabelled=skip"
                )
                if unlabelled_dir:
                    cause += f". With either, name the teacher's directory as data.unlabelled_dir={unlabelled_dir}"
                self.problems.append(Problem(get_directory(unlabelled_images[0]), cause))
            else:
                backgrounds += [Pair(Annotation(image), image) for image in unlabelled_images]
        return backgrounds


def _find_image_root(file: Path) -> Path:
    """Return the directory of the annotation `file`, or its parent if the images are in a sibling, as in COCO."""
    has_images = any(
        name.lower().endswith(IMAGE_SUFFIXES) for _, _, names in walk_directory(file.parent) for name in names
    )
    is_label_directory = has_content_keyword(file.parent.name) or os.path.isdir(file.parent.parent / "images")
    return file.parent.parent if is_label_directory and not has_images else file.parent
