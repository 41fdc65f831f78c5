"""Step 1: list the files under a root, and exclude those that are not data."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

from anchordet.data.formats.registry import list_label_suffixes
from anchordet.data.images.decoding import IMAGE_SUFFIXES
from anchordet.data.paths import (
    get_basename,
    get_directory,
    has_content_keyword,
    infer_sibling_splits,
    normalise_file_name,
    sanitise_upload_name,
    strip_image_suffix,
)
from anchordet.data.record import FileReadError
from anchordet.data.text_files import read_prefix

OWN_OUTPUT = "written by anchordet"
PRELABEL_MANIFEST = "prelabels.jsonl"
_MASK_DIRECTORY_PATTERN = re.compile(r"Segmentation(Class|Object).*")
_OUTPUT_FILE_PATTERN = re.compile(
    r"(predictions(-stopped.*)?|metrics|summary|counts|label_next|.*\.onnx\.data)\.json|prelabels\.jsonl"
)


def walk_directory(top: Path | str) -> Iterator[tuple[str, list[str], list[str]]]:
    """Like `os.walk`, but sorted, following symbolic links, and skipping hidden files."""
    ancestors_by_path: dict[str, frozenset[str]] = {}
    for directory, subdirectories, names in os.walk(top, followlinks=True, onerror=_raise_listing_error):
        # Skip links to an ancestor, which would form a cycle.
        real_path = os.path.realpath(directory)
        ancestors = ancestors_by_path.pop(directory, frozenset()) | {real_path}
        subdirectories[:] = sorted(
            name
            for name in subdirectories
            if not name.startswith(".")
            and name != "__MACOSX"
            and (target := os.path.realpath(os.path.join(directory, name))) not in ancestors
            and not real_path.startswith(os.path.join(target, ""))
        )
        ancestors_by_path.update((os.path.join(directory, name), ancestors) for name in subdirectories)
        yield directory, subdirectories, sorted(name for name in names if not name.startswith("."))


def has_predictions(directory: str, names: list[str]) -> bool:
    """Whether `anchordet predict` has written to `directory`, whose files are `names`."""
    if "predictions.json" not in names:
        return PRELABEL_MANIFEST in names
    return re.match(rb'\[\s*(\]|\{\s*"image":)', read_prefix(os.path.join(directory, "predictions.json"))) is not None


class FileIndex:
    """The files under `root`. Every path is absolute, with forward slashes."""

    def __init__(self, root: Path) -> None:
        self.root = root.as_posix().rstrip("/")
        self.excluded: dict[str, str] = {}  # the reason, by path
        self.prediction_directories: list[str] = []
        self._by_suffix: dict[str, list[str]] = defaultdict(list)
        self._walked: set[str] = set()
        self._splits: dict[str, str | None] = {}
        self.add_directory(root.as_posix())

    def add_directory(self, top: str) -> None:
        """Index the files under `top`, which a data.yaml may locate outside the root."""
        data_suffixes = (*IMAGE_SUFFIXES, *list_label_suffixes())
        reasons: dict[str, str] = {}
        for native_path, subdirectories, names in walk_directory(top):
            directory = Path(native_path).as_posix().rstrip("/")
            if directory in self._walked:
                subdirectories.clear()
                continue
            self._walked.add(directory)
            reason = reasons.get(directory) or reasons.get(get_directory(directory))
            if not reason and directory != self.root and _is_output_directory(directory, subdirectories, names):
                reason = OWN_OUTPUT
            if reason:
                reasons[directory] = reason
            else:
                reasons |= {
                    f"{directory}/{name}": cause
                    for name, cause in _find_excluded_directories(directory, subdirectories, names).items()
                }
                self._assign_splits(directory, subdirectories)
                self.prediction_directories += [directory] * (
                    PRELABEL_MANIFEST in names or has_predictions(directory, names)
                )
            for name in names:
                path = f"{directory}/{name}"
                suffix = name[name.rfind(".") :].lower()
                if not reason and not _OUTPUT_FILE_PATTERN.fullmatch(name):
                    self._by_suffix[suffix].append(path)
                elif suffix in data_suffixes:
                    self.excluded[path] = reason or OWN_OUTPUT
        self.images = self.find_by_suffix(*IMAGE_SUFFIXES)
        self._stem_indexes: dict[Callable[[str], str], dict[str, list[str]]] = {}

    def find_by_suffix(self, *suffixes: str) -> list[str]:
        return [file for suffix in suffixes for file in self._by_suffix.get(suffix, [])]

    def find_images(self, name: str) -> list[str]:
        """Return the images with the stem of `name`, in any directory and with any suffix."""
        return self._find_by_stem(name, str) or self._find_by_stem(name, normalise_file_name)

    def find_uploaded_images(self, name: str) -> list[str]:
        """Return the images that Label Studio would store under `name`, which has no upload prefix."""
        return self._find_by_stem(name, sanitise_upload_name)

    def get_relative_path(self, path: str) -> str:
        return f"{path}/".removeprefix(f"{self.root}/")[:-1]

    def get_split(self, path: str) -> str | None:
        """Return the split that the directory names in `path` denote."""
        return self._splits.get(get_directory(path))

    def _assign_splits(self, directory: str, subdirectories: list[str]) -> None:
        named_splits = infer_sibling_splits(subdirectories)
        parent_split = self._splits.get(directory)
        # In train_data/images/{train,val} the inner names are splits. In test/{car,train} they are classes.
        overrides_parent = parent_split is None or len(set(named_splits.values())) > 1
        for name in subdirectories:
            split = named_splits.get(name) if overrides_parent or parent_split == "train" else None
            self._splits[f"{directory}/{name}"] = split or parent_split

    def _find_by_stem(self, name: str, normalise_stem: Callable[[str], str]) -> list[str]:
        """Return the images whose stem equals that of `name` after `normalise_stem`. The index is built on demand."""
        if (index := self._stem_indexes.get(normalise_stem)) is None:
            index = self._stem_indexes[normalise_stem] = defaultdict(list)
            for image in self.images:
                index[normalise_stem(strip_image_suffix(get_basename(image)))].append(image)
        return index.get(normalise_stem(strip_image_suffix(get_basename(name))), [])


def _is_output_directory(directory: str, subdirectories: list[str], names: list[str]) -> bool:
    """Whether `directory` is a training run's output, or holds predictions for images in other directories."""
    if "config.yaml" in names and os.path.isfile(f"{directory}/checkpoints/last.ckpt"):
        return not any(map(has_content_keyword, subdirectories))  # `output_dir` may have been the dataset root
    if not has_predictions(directory, names):
        return False
    # Pre-labels beside their own images are a batch that the user set up for correcting.
    for path, children, files in walk_directory(directory):
        if path == directory and "drawn" in children:
            children.remove("drawn")
        if any(name.lower().endswith(IMAGE_SUFFIXES) for name in files):
            return False
    return True


def _find_excluded_directories(directory: str, subdirectories: list[str], names: list[str]) -> dict[str, str]:
    reasons = {name: "a segmentation mask" for name in subdirectories if _MASK_DIRECTORY_PATTERN.fullmatch(name)}
    if "drawn" in subdirectories and has_predictions(directory, names):
        reasons["drawn"] = OWN_OUTPUT
    if "detections" in subdirectories and "metrics.json" in names:
        reasons["detections"] = OWN_OUTPUT
    return reasons


def _raise_listing_error(error: OSError) -> None:
    raise FileReadError(error.filename, error.strerror)
