"""Read the class lists of LabelImg, CVAT, VoTT and Darknet, and select those that apply to a directory."""

import re
from collections.abc import Sequence

from anchordet.data.discovery.data_yaml import DataYaml
from anchordet.data.paths import find_nearest_paths, get_basename, get_directory
from anchordet.data.record import FileReadError
from anchordet.data.text_files import normalise_class_name, read_lines

CLASS_LIST_SUFFIXES = (".names", ".labels", ".pbtxt")
_STANDARD_NAMES = ("classes.txt", "obj.names", "classes.names", "_darknet.labels")
_OTHER_NAMES = ("labels.txt", "predefined_classes.txt", "class_names.txt", "labelmap.txt", "_classes.txt")


def is_class_list(path: str) -> bool:
    return get_basename(path).lower() in (*_STANDARD_NAMES, *_OTHER_NAMES) or path.lower().endswith(CLASS_LIST_SUFFIXES)


def read_class_list(path: str) -> list[str]:
    """Return the names in `path`, indexed by class id. A blank line between names gives an empty name."""
    text = "\n".join(read_lines(path)).rstrip()
    if path.endswith(".pbtxt"):
        return _parse_pbtxt(text)
    if path.endswith("labelmap.txt"):
        return [line.split(":")[0] for line in text.splitlines() if line and not line.startswith("#")]
    return text.splitlines()


def _parse_pbtxt(text: str) -> list[str]:
    """Return the names of a TensorFlow label map, ordered by id."""
    items = []
    for item in re.split(r"\bitem\s*:?\s*\{", text):
        if name := re.search(r"""\bname:\s*(['"])(.*?)(?<!\\)\1""", item):
            class_id = re.search(r"\bid:\s*(\d+)", item)
            items.append((int(class_id[1]) if class_id else 0, name[2]))
    return [name for _, name in sorted(items, key=lambda item: item[0])]


def resolve_class_names(directory: str, lists: dict[str, list[str]], yamls: Sequence[DataYaml]) -> dict[int, str]:
    """Return the name of each class id in `directory`. Raise FileReadError if applicable `lists` or `yamls` differ."""
    yaml_names = {data_yaml.file: data_yaml.names for data_yaml in yamls if data_yaml.names}
    standard_paths = [path for path in lists if get_basename(path).lower() in _STANDARD_NAMES]
    candidates = {path: yaml_names[path] for path in find_nearest_paths(directory, list(yaml_names))}
    list_paths = find_nearest_paths(directory, standard_paths if standard_paths or candidates else list(lists))
    # Lists in `directory` or an ancestor take precedence over lists in other directories.
    ancestor_paths = [
        path for path in (*candidates, *list_paths) if f"{directory}/".startswith(f"{get_directory(path)}/")
    ]
    candidates |= {path: dict(enumerate(lists[path])) for path in list_paths}
    names: dict[int, tuple[str, str]] = {}
    for path in ancestor_paths or candidates:
        if path in standard_paths and not lists[path]:
            raise FileReadError(path, "the class list is empty")
        if path in lists and "" in lists[path]:
            line = lists[path].index("") + 1
            raise FileReadError(path, f"line {line} is empty, so the ids of the following classes are ambiguous")
        for class_id, name in candidates[path].items():
            first_name, source = names.setdefault(class_id, (name, path))
            if normalise_class_name(first_name) != normalise_class_name(name):
                cause = f"it calls class {class_id} '{first_name}', but {path} calls it '{name}'. Correct or remove one"
                raise FileReadError(source, cause)
    return {class_id: name for class_id, (name, _) in names.items()}
