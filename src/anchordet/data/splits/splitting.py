"""Assign images to training, validation and test, so that no image or duplicate of it is in two splits."""

from dataclasses import dataclass
from itertools import compress

from anchordet.data.discovery.dataset_index import ALL_SPLITS, DatasetIndex, PairKey
from anchordet.data.paths import parse_split_name
from anchordet.data.record import Record
from anchordet.data.settings import DataSettings
from anchordet.data.splits.deduplication import find_originals
from anchordet.data.splits.duplicate_groups import find_duplicate_groups
from anchordet.data.splits.fingerprints import (
    BY_WHOLE_SCENES,
    TRAINED,
    Fingerprints,
    match_fingerprints,
    unseal_fingerprints,
)
from anchordet.data.splits.format_1 import is_format_1, select_format_1_hold_out
from anchordet.data.splits.hold_out import select_hold_out

TRAINING_SPLITS = ("train", "trainval", "default")


@dataclass
class Split:
    train: list[Record]
    val: list[Record]
    test: list[Record]
    is_held_out: bool  # whether `val` was selected from the training pool, since the dataset has no validation split
    duplicates: list[tuple[Record, Record]]  # each excluded training image, with its validation or test original
    previously_trained: list[Record]  # excluded from `val`, since the source checkpoint trained on them
    records: list[Record]  # the training pool, then the declared validation and test images
    candidate_ids: list[int]  # for each of `records`; possible duplicates share one. See `assign_duplicate_ids`
    fingerprints: Fingerprints | None  # the source checkpoint's, unsealed if possible


def needs_hold_out(dataset: DatasetIndex, split: str) -> bool:
    return split == "val" and not dataset.has_split("val")


def list_training_keys(dataset: DatasetIndex, settings: DataSettings) -> list[PairKey]:
    """Return the keys of the training pool. It includes test images only if `settings.train_split` names `test`."""
    if settings.train_split is not None:
        keys = dataset.list_keys(str(settings.train_split))
    else:
        keys = []
        for name, source in dataset.sources.items():
            declared = (
                split for split in TRAINING_SPLITS if source.splits.get(split) or source.split_problems.get(split)
            )
            split = next(declared, ALL_SPLITS)
            val_indices = set(source.splits.get("val", [])) if split == ALL_SPLITS else set()
            keys += [key for key in dataset.list_keys(f"{name}/{split}") if key[1] not in val_indices]
    test_keys = set(_list_test_keys(dataset, settings))
    return [key for key in keys if key not in test_keys]


def _list_test_keys(dataset: DatasetIndex, settings: DataSettings) -> list[PairKey]:
    if not dataset.has_split("test"):
        return []
    names = [
        name for name in str(settings.train_split).split("+") if parse_split_name(name.rpartition("/")[2]) == "test"
    ]
    trained_keys = set(dataset.list_keys("+".join(names))) if names else set()
    return [key for key in dataset.list_keys("test", report_problems=False) if key not in trained_keys]


def make_split(
    dataset: DatasetIndex, settings: DataSettings, fingerprints: Fingerprints | None = None, require_images: bool = True
) -> Split:
    """Read and deduplicate the splits that `settings` name, and select a hold-out if there is no validation split.

    Args:
        dataset: The dataset's index.
        settings: Supplies `train_split` and `val_split`.
        fingerprints: A source checkpoint's. Its training images never validate, and its hold-out is kept.
        require_images: Whether an annotation without an image file is a problem.
    """
    val_split = str(settings.val_split or "val")
    is_held_out = needs_hold_out(dataset, val_split)
    pool = dataset.read_records(list_training_keys(dataset, settings), require_images)
    val = [] if is_held_out else dataset.read_records(val_split, require_images)
    test = dataset.read_records(_list_test_keys(dataset, settings), require_images, report_problems=False)

    records = pool + val + test
    fingerprints = unseal_fingerprints(fingerprints, records) or fingerprints
    groups = find_duplicate_groups(records, with_frames=is_held_out)
    originals = find_originals(records, groups.duplicate_ids, range(len(pool)), range(len(pool), len(records)))
    indices = [index for index in range(len(pool)) if index not in originals]
    is_trained = match_fingerprints(val, fingerprints) == TRAINED
    previously_trained = list(compress(val, is_trained))
    val = list(compress(val, ~is_trained))

    if is_held_out:
        if is_format_1(fingerprints):
            held_out = select_format_1_hold_out(pool, indices)
        else:
            cut_backgrounds = (fingerprints or {}).get("hold_out_rule") != BY_WHOLE_SCENES
            partitions = match_fingerprints(pool, fingerprints).tolist()
            held_out = select_hold_out(pool, indices, groups, partitions, cut_backgrounds)
        val = [pool[index] for index in sorted(held_out)]
        indices = [index for index in indices if index not in held_out]
        # A scene that was cut, or a source checkpoint's hold-out, can leave duplicates in both splits.
        originals |= find_originals(pool, groups.duplicate_ids, indices, sorted(held_out))

    train = [pool[index] for index in indices if index not in originals]
    duplicates = [(records[index], records[original]) for index, original in originals.items()]
    return Split(
        train, val, test, is_held_out, duplicates, previously_trained, records, groups.duplicate_ids, fingerprints
    )
