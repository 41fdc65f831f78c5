"""Step 2: detect the format of each label file, and parse it."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache

from anchordet.data.discovery.class_lists import is_class_list, read_class_list, resolve_class_names
from anchordet.data.discovery.data_yaml import DataYaml
from anchordet.data.discovery.file_index import FileIndex
from anchordet.data.discovery.prelabel_manifest import PRELABEL_PATHS
from anchordet.data.discovery.yolo_pose import find_pose_directories
from anchordet.data.formats.label_file import ClassIdMap, DatasetContext, ExcludedFileError, LabelFile
from anchordet.data.formats.label_studio import read_interfaces
from anchordet.data.formats.registry import import_formats, list_label_suffixes
from anchordet.data.paths import find_split_keyword, get_basename, get_stem, has_content_keyword
from anchordet.data.record import Annotation, FileReadError

UNKNOWN_FORMAT = "in no known label format"


class LabelReader:
    """Parses `paths` into `annotations`. An invalid label file gives one annotation, with `error` set.

    `selected_format` is `data.format`. Files in other formats are listed in `excluded`.
    """

    def __init__(
        self, files: FileIndex, paths: Sequence[str], yamls: Sequence[DataYaml], selected_format: str | None
    ) -> None:
        self.annotations: list[Annotation] = []
        self.excluded: dict[str, str] = {}  # the reason, by path
        self.other_text_files: list[str] = []  # candidates for split lists
        self._files = files
        self._yamls = yamls
        self._selected_format = selected_format
        self._formats = import_formats()
        self.class_lists = {
            path: read_class_list(path) for path in paths if is_class_list(path) and not self._has_image(path)
        }
        self.interfaces = read_interfaces(path for path in files.find_by_suffix(".xml") if not self._has_image(path))
        json_file_count = len(files.find_by_suffix(".json"))
        context = DatasetContext(files.root, files.images, json_file_count, self.interfaces, cache(self._map_class_ids))
        suffixes = list_label_suffixes()
        text_files = []
        for path in paths:
            if path in self.class_lists or path in self.interfaces or not path.lower().endswith(suffixes):
                continue
            file = LabelFile(path, context, self._has_image(path))
            if selected_format and not path.lower().endswith(self._formats[selected_format].SUFFIXES):
                self.excluded[path] = f"left out by data.format={selected_format}"
            elif path.lower().endswith(".txt"):
                text_files.append(file)
            else:
                self._read_file(file)
        self._read_text_files(text_files)
        self._extend_nameless_lists()

    def _has_image(self, path: str) -> bool:
        return bool(self._files.find_images(get_stem(path)))

    def _map_class_ids(self, directory: str) -> ClassIdMap:
        """Return the class names for `directory`. A pre-label class list applies only within its output directory."""
        foreign_lists = {
            f"{output}/{PRELABEL_PATHS['yolo']}/classes.txt"
            for output in self._files.prediction_directories
            if not f"{directory}/".startswith(f"{output}/")
        }
        lists = {path: names for path, names in self.class_lists.items() if path not in foreign_lists}
        return ClassIdMap(resolve_class_names(directory, lists, self._yamls))

    def _detect_format(self, file: LabelFile) -> str:
        """Return the name of the first format that matches `file`. Raise ExcludedFileError if none does."""
        if not file.path.lower().endswith(".aux.xml"):  # GDAL's image metadata
            for name, module in self._formats.items():
                if file.path.lower().endswith(module.SUFFIXES) and module.matches_format(file):
                    return name
        raise ExcludedFileError(UNKNOWN_FORMAT)

    def _parse_file(self, file: LabelFile, format: str) -> list[Annotation]:
        if self._selected_format not in (None, format):
            raise ExcludedFileError(f"left out by data.format={self._selected_format}")
        try:
            annotations = self._formats[format].read_annotations(file)
        except (LookupError, TypeError, AttributeError, ValueError) as error:
            raise FileReadError(file.path, f"a {format} field is missing or of the wrong type: {error}") from error
        for annotation in annotations:
            annotation.format = format
        return annotations or [Annotation(file.path, is_multi_image=True, error="it has no labelled image")]

    def _read_file(self, file: LabelFile, format: str = "") -> None:
        """Add `file` to `annotations` or to `excluded`. An empty `format` is detected from the content."""
        try:
            self.annotations += self._parse_file(file, format or self._detect_format(file))
        except ExcludedFileError as error:
            self.excluded[file.path] = str(error)
        except FileReadError as error:
            if error.problem.file != file.path:  # an invalid class list stops the command
                raise
            is_multi_image = not file.has_image and not file.path.lower().endswith((".xml", ".txt"))
            self.annotations.append(
                Annotation(file.path, is_multi_image=is_multi_image, error=error.problem.cause, format=format)
            )

    def _detect_text_formats(self, files: list[LabelFile]) -> dict[LabelFile, str]:
        """Return the format of each of `files` that matches one, and set the flags that depend on its directory."""
        directories_with_images = {file.directory for file in files if file.has_image}
        formats = {}
        yolo_lines: dict[str, list[str]] = defaultdict(list)
        for file in files:
            directory = self._files.get_relative_path(file.directory)
            file.is_in_label_directory = "/imagesets/" not in f"/{directory}/".lower() and (
                file.directory in directories_with_images or has_content_keyword(directory)
            )
            with suppress(FileReadError, ExcludedFileError):
                formats[file] = self._detect_format(file)
                yolo_lines[file.directory] += file.lines if formats[file] == "yolo" else []
        pose_directories = find_pose_directories(yolo_lines)
        declares_keypoints = any(data_yaml.has_keypoints for data_yaml in self._yamls)
        for file in files:
            file.has_keypoints = declares_keypoints or file.directory in pose_directories
        return formats

    def _read_text_files(self, files: list[LabelFile]) -> None:
        """An empty or corrupt text file matches no format, so it is read in the format of its directory."""
        has_only_text = not self.annotations
        formats = self._detect_text_formats(files)
        for file, format in formats.items():
            self._read_file(file, format)
        directory_formats = {file.directory: format for file, format in formats.items()}
        default_format = next(iter(directory_formats.values()), self._selected_format or "yolo")
        for file in (file for file in files if file not in formats):
            is_empty = file.is_in_label_directory and _is_empty(file)
            is_label_expected = (
                file.directory in directory_formats
                or (has_content_keyword(get_basename(file.directory)) and (has_only_text or directory_formats))
                or (has_only_text and (is_empty or not directory_formats))
            )
            if file.is_in_label_directory and file.has_image and is_label_expected:
                self._read_file(file, directory_formats.get(file.directory, default_format))
            elif is_empty and file.directory in directory_formats and not find_split_keyword(get_stem(file.path)):
                self.excluded[file.path] = "empty and without an image"
            else:
                self.other_text_files.append(file.path)

    def _extend_nameless_lists(self) -> None:
        """Give the annotations whose class ids have no names one list, from 0 to the largest id in use."""
        annotations = [item for item in self.annotations if item.class_list and item.class_list.is_nameless]
        names = {int(name): name for annotation in annotations for name in annotation.names if name.isdecimal()}
        class_list = replace(ClassIdMap(names).class_list, is_nameless=True)
        for annotation in annotations:
            annotation.class_list = class_list


def _is_empty(file: LabelFile) -> bool:
    with suppress(FileReadError):
        return not any(file.lines)
    return False
