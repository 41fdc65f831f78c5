"""Step 3: match each annotation to its image. An ambiguous match is an error."""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from anchordet.data.discovery.file_index import FileIndex
from anchordet.data.discovery.prelabel_manifest import get_image_stem
from anchordet.data.images.decoding import read_image_metadata
from anchordet.data.paths import (
    find_split_keyword,
    get_basename,
    get_directory,
    get_location_key,
    get_stem,
    is_stop_word,
    normalise_file_name,
    parse_split_name,
    strip_image_suffix,
)
from anchordet.data.record import Annotation, FileReadError
from anchordet.data.text_files import normalise_class_name
from anchordet.system.console import format_count

# How an annotation was matched to its image, in decreasing order of confidence.
SAME_LOCATION, OTHER_LOCATION, FILENAME_TAG = range(3)
MISSING_IMAGE = "its image is missing"
# Label Studio puts eight hex digits before an uploaded file's name. Elsewhere, eight plain digits are a date.
_UPLOAD_PREFIX = re.compile(r"(?:.*/upload/(?:\d+/)?|(?:.*/)?(?!\d{8}))[0-9a-f]{8}(?:-|__)([^/]+)")
_FOREIGN_PATH = re.compile(r"[/\\~]|\.\.|\w+:")  # absolute, above the root, on a drive, or a URL
LocationKey = tuple[str, ...]


@dataclass(slots=True)
class Pair:
    annotation: Annotation
    image: str | None = None
    match_kind: int = SAME_LOCATION
    duplicate_annotations: Sequence[Annotation] = ()  # other annotations of the same image
    rejected_images: Sequence[str] = ()  # images with a matching name, in a conflicting location

    @property
    def id(self) -> str:
        """The id in result files: the image's stem, or the label's if the match was by a VOC <filename>."""
        return (
            strip_image_suffix(get_basename(self.image))
            if self.image and self.match_kind != FILENAME_TAG
            else self.label_stem
        )

    @property
    def label_stem(self) -> str:
        """The image's stem according to the annotation."""
        return get_image_stem(self.annotation)


@dataclass
class _ImageFinder:
    files: FileIndex
    # Locations that have both labels and their images. This restricts matches across locations.
    complete_locations: set[LocationKey] = field(default_factory=set)
    has_name_collisions: bool = False  # whether several directories use the same names for different images
    stated_locations: dict[str, set[LocationKey]] = field(default_factory=dict)  # of the paths in each multi-image file
    _indexes: dict[tuple[str, int], dict[object, list[str]]] = field(default_factory=dict)

    def get_location(self, path: str) -> LocationKey:
        return get_location_key(self.files.get_relative_path(get_directory(path)))

    def get_expected_location(self, annotation: Annotation) -> LocationKey:
        """Return the location key of the annotation's file, joined with that of its stated image path."""
        stated = get_directory(annotation.image.replace("\\", "/")) if annotation.is_multi_image else ""
        return tuple(dict.fromkeys(self.get_location(annotation.file) + get_location_key(stated)))

    def find_by_name(self, name: str) -> list[str]:
        images = self.files.find_images(name)
        if not images and (uploaded := _UPLOAD_PREFIX.fullmatch(name)):
            return self.files.find_uploaded_images(uploaded[1])
        return images

    def find_in_expected_location(self, annotation: Annotation, name: str) -> list[str]:
        images = self.find_by_name(name)
        if not images:
            return []
        index = self._build_index(images)
        directory = get_directory(annotation.file)
        stated = get_directory(name.replace("\\", "/"))
        expected_location = self.get_expected_location(annotation)
        keys: list[object] = [posixpath.normpath(posixpath.join(directory, stated))]
        if not annotation.is_multi_image and re.search("(?i)label|annot", get_basename(directory)):
            keys.clear()  # an image among the labels may be a mask or a preview, so it has no precedence
        if annotation.is_multi_image:
            keys += [posixpath.normpath(posixpath.join(self.files.root, stated))] if stated else []
            # `instances_val2017.json` selects `val2017/` when the name collides with one in `train2017/`.
            keys += [expected_location + get_location_key(annotation.subset or get_stem(annotation.file))]
        return next((index[key] for key in (*keys, expected_location) if key in index), [])

    def find_in_other_locations(self, annotation: Annotation, name: str) -> list[str]:
        """Return the nearest admissible images called `name` outside the expected location."""
        expected_location = self.get_expected_location(annotation)
        own_split = self.files.get_split(annotation.file)
        split = own_split or (
            find_split_keyword(annotation.subset or get_stem(annotation.file)) if annotation.is_multi_image else None
        )
        distances = {}
        for image in self.find_by_name(name):
            location = self.get_location(image)
            image_split = self.files.get_split(image)
            is_nested = set(expected_location) <= set(location) or set(location) <= set(expected_location)
            complete_count = (expected_location in self.complete_locations) + (location in self.complete_locations)
            is_allowed = complete_count < 2 if is_nested else complete_count == 0
            # A root-level file that states only base names may match in any split's directory, if they are unique.
            is_allowed |= annotation.is_multi_image and not expected_location
            is_allowed &= not (annotation.is_multi_image and self.contradicts_path(annotation, image))
            if is_allowed and (image_split in (None, split) or not (own_split or (split and self.has_name_collisions))):
                distances[image] = (image_split != split, -len(set(expected_location) & set(location)))
        min_distance = min(distances.values(), default=None)
        return [image for image, distance in distances.items() if distance == min_distance]

    def contradicts_path(self, annotation: Annotation, image: str) -> bool:
        """Whether the stated path and `image` each have a directory that the other lacks, as cam2/a and cam1/a do."""
        stated = _get_stated_location(annotation)
        file_location = self.get_location(annotation.file)
        actual = self.get_location(image)
        stated_only = [part for part in stated if part not in actual and not is_stop_word(part)]
        actual_only = [
            part for part in actual if part not in stated and part not in file_location and not is_stop_word(part)
        ]
        if not any(map(find_split_keyword, stated_only)):  # images are often sorted into splits after the export
            actual_only = [part for part in actual_only if not parse_split_name(part) and part != "default"]
        if not stated_only or not actual_only:
            return False
        if not _FOREIGN_PATH.match(annotation.image):
            return True
        # Another machine's directories may have been renamed. They count if the file itself tells them apart,
        # or if they differ from this machine's only by a number.
        is_numbered = re.sub(r"\d+", "0", stated_only[-1]) in {re.sub(r"\d+", "0", part) for part in actual_only}
        return is_numbered or any(
            set(actual_only) & set(location) for location in self.stated_locations[annotation.file]
        )

    def _build_index(self, images: list[str]) -> dict[object, list[str]]:
        """Group `images`, which share a stem, by directory and by location key. Large groups are cached."""
        if (index := self._indexes.get((images[0], len(images)))) is None:
            index = {}
            for image in images:
                for key in (get_directory(image), self.get_location(image)):
                    index.setdefault(key, []).append(image)
            if len(images) > 4:
                self._indexes[images[0], len(images)] = index
        return index


def _get_stated_location(annotation: Annotation) -> LocationKey:
    """The directories of Label Studio's uploads are the server's own, so they are ignored."""
    path = annotation.image.replace("\\", "/")
    return () if _UPLOAD_PREFIX.fullmatch(path) else get_location_key(get_directory(path))


def pair_annotations(annotations: Sequence[Annotation], files: FileIndex) -> list[Pair]:
    """Return one pair for each labelled image, and one for each annotation that has no image."""
    finder = _ImageFinder(files)
    pairs = [Pair(annotation) for annotation in annotations]
    for annotation in annotations:
        if annotation.is_multi_image:
            finder.stated_locations.setdefault(annotation.file, set()).add(_get_stated_location(annotation))

    def get_image_name(annotation: Annotation) -> str:
        return annotation.image if annotation.is_multi_image else get_stem(annotation.file)

    unmatched_pairs = []
    for pair in pairs:
        if images := finder.find_in_expected_location(pair.annotation, get_image_name(pair.annotation)):
            _assign_image(pair, images, SAME_LOCATION, files)
            finder.has_name_collisions |= len(finder.find_by_name(get_image_name(pair.annotation))) > len(images)
            finder.complete_locations.update(
                (finder.get_expected_location(pair.annotation), finder.get_location(images[0]))
            )
        else:
            unmatched_pairs.append(pair)
    for pair in unmatched_pairs:
        annotation = pair.annotation
        tag = "" if annotation.is_multi_image else annotation.image
        if images := finder.find_in_other_locations(annotation, get_image_name(annotation)):
            _assign_image(pair, images, OTHER_LOCATION, files)
        elif tag and (
            images := finder.find_in_expected_location(annotation, tag)
            or finder.find_in_other_locations(annotation, tag)
        ):
            _assign_image(pair, images, FILENAME_TAG, files)
        else:
            pair.rejected_images = finder.find_by_name(get_image_name(annotation))[:1]
    return _merge_duplicate_pairs(pairs, files)


def _assign_image(pair: Pair, images: list[str], match_kind: int, files: FileIndex) -> None:
    annotation = pair.annotation
    if len(images) > 1:  # the stated suffix may tell a.jpg from a.png
        stated = {normalise_file_name(get_basename(annotation.image)), normalise_file_name(get_stem(annotation.file))}
        images = [image for image in images if normalise_file_name(get_basename(image)) in stated] or images
    if len(images) > 1:
        candidates = ", ".join(map(files.get_relative_path, images[:5]))
        annotation.error = annotation.error or f"several images could be meant: {candidates}"
    else:
        pair.image = images[0]
        pair.match_kind = match_kind


def _merge_duplicate_pairs(pairs: list[Pair], files: FileIndex) -> list[Pair]:
    """Annotations that repeat each other are merged. Where they disagree, neither is used."""
    pairs_by_image = defaultdict(list)
    for pair in pairs:
        if pair.image:
            pairs_by_image[pair.image].append(pair)
    merged_ids: set[int] = set()
    conflicts: dict[tuple[str, str], list[Annotation]] = defaultdict(list)
    for image, image_pairs in pairs_by_image.items():
        if len(image_pairs) == 1:
            continue
        first, *others = sorted(image_pairs, key=lambda pair: (pair.match_kind, pair.annotation.format != "voc"))
        for other in others:
            annotation, duplicate = first.annotation, other.annotation
            is_same_format = annotation.format == duplicate.format and not duplicate.is_multi_image
            if other.match_kind > first.match_kind and (is_same_format or other.match_kind == FILENAME_TAG):
                owner = files.get_relative_path(annotation.file)
                duplicate.error = (
                    duplicate.error or f"the only image that fits, {files.get_relative_path(image)}, belongs to {owner}"
                )
                other.image = None
            elif duplicate.error:
                other.image = None
            else:
                merged_ids.add(id(other))
                first.duplicate_annotations = [*first.duplicate_annotations, duplicate]
                if not annotation.error and (
                    _are_file_versions(annotation, duplicate, files)
                    or not _have_same_boxes(annotation, duplicate, image)
                ):
                    conflicts[annotation.file, duplicate.file].append(annotation)
                    annotation.error = _describe_conflict(annotation, duplicate, files)
    for annotations in conflicts.values():
        if len(annotations) > 1:  # one message for the two files, rather than one for each image
            cause = annotations[0].error.replace("this image", format_count(len(annotations), "image"), 1)
            for annotation in annotations:
                annotation.error = cause
                annotation.image = ""
    return [pair for pair in pairs if id(pair) not in merged_ids]


def _describe_conflict(annotation: Annotation, duplicate: Annotation, files: FileIndex) -> str:
    other = files.get_relative_path(duplicate.file)
    if annotation.file == duplicate.file:
        return "it has two different annotations of this image; keep one"
    if annotation.format != duplicate.format:
        return (
            f"it ({annotation.format}) and {other} ({duplicate.format}) disagree about this image. "
            f"Choose with data.format={annotation.format} or data.format={duplicate.format}"
        )
    remedy = "Name the right one with data.root=FILE" if annotation.is_multi_image else "Remove one"
    return f"it and {other} both label this image. {remedy}"


def _are_file_versions(first: Annotation, other: Annotation, files: FileIndex) -> bool:
    """Whether two files describe the same split in the same format, as a file and its backup do."""
    if not first.is_multi_image or first.format != other.format or first.file == other.file:
        return False
    return len({find_split_keyword(get_stem(item.file)) or files.get_split(item.file) for item in (first, other)}) == 1


def _have_same_boxes(first: Annotation, other: Annotation, image: str) -> bool:
    """Formats round differently and count from 0 or 1, so corners may differ by two pixels."""
    if Counter(map(normalise_class_name, first.names)) != Counter(map(normalise_class_name, other.names)):
        return False
    if not first.names or (first.names, first.boxes) == (other.names, other.boxes):
        return True
    try:
        size = np.array((first.size or other.size or read_image_metadata(image).size) * 2)
    except FileReadError:
        return True  # the image's own problem is reported later
    first_boxes, other_boxes = (
        np.clip(np.array(item.boxes) * (size if item.is_normalised else 1), 0, size) for item in (first, other)
    )
    names = np.array([normalise_class_name(name) for name in other.names])
    return all(
        (np.abs(other_boxes[names == normalise_class_name(name)] - box).max(1) <= 2).any()
        for name, box in zip(first.names, first_boxes, strict=True)
    )
