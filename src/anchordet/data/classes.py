"""Merge, filter and rename the classes of records."""

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import groupby

from anchordet.data.record import ANY_CLASS, Record

PROPOSAL_CLASS = "object"
_BACKGROUND_NAMES = ("background", "ignore")  # compared in lower case, without surrounding underscores


def is_background(name: str) -> bool:
    """Whether `name` is the placeholder that CVAT, labelme and their converters declare before the first class."""
    return name.strip("_").lower() in _BACKGROUND_NAMES


def get_spelling_key(name: str) -> str:
    """Return `name` in NFKC form and case-folded, except for single letters: `A` and `a` may be two classes."""
    runs = ("".join(run) for _, run in groupby(unicodedata.normalize("NFKC", name), str.isalpha))
    return "".join(run.casefold() if len(run) > 1 else run for run in runs)


def find_spelling_merges(records: Iterable[Record], declared: Collection[str]) -> dict[str, str]:
    """Map each undeclared spelling variant to its canonical name: a `declared` one, else the most frequent."""
    counts = Counter(name for record in records for name in record.names)
    spellings = defaultdict(list)
    for name in sorted({*counts, *declared}, reverse=True):  # on a tie, lower case wins
        spellings[get_spelling_key(name)].append(name)
    return {
        name: canonical
        for group in spellings.values()
        for canonical in [max(group, key=lambda name: (name in declared, counts[name]))]
        for name in group
        if name != canonical and name not in declared
    }


def rename_classes(record: Record, names: Mapping[str, str]) -> Record:
    """Return `record` with each class that is a key of `names` replaced by its value."""
    if names.keys().isdisjoint(record.names):
        return record
    return replace(record, names=tuple(names.get(name, name) for name in record.names))


def filter_classes(record: Record, classes: Collection[str]) -> Record:
    """Return `record` with only the objects of `classes` and the `ANY_CLASS` regions."""
    indices = [index for index, name in enumerate(record.names) if name in classes or name == ANY_CLASS]
    if len(indices) == len(record.names):
        return record
    names = tuple(record.names[index] for index in indices)
    return replace(record, names=names, boxes=record.boxes[indices], kinds=record.kinds[indices])


def collect_class_names(records: Iterable[Record]) -> list[str]:
    return sorted({name for record in records for name in record.names} - {ANY_CLASS})


def convert_to_proposals(records: list[Record]) -> list[Record]:
    return [replace(record, names=(PROPOSAL_CLASS,) * len(record.names)) for record in records]


def expand_ignored_regions(record: Record, classes: Sequence[str]) -> Record:
    """Replace each `ANY_CLASS` region of `record` with one crowd region for each of `classes`."""
    if ANY_CLASS not in record.names:
        return record
    pairs = [
        (index, new_name)
        for index, name in enumerate(record.names)
        for new_name in (classes if name == ANY_CLASS else [name])
    ]
    indices = [index for index, _ in pairs]
    return replace(
        record, names=tuple(name for _, name in pairs), boxes=record.boxes[indices], kinds=record.kinds[indices]
    )
