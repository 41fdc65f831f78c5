"""Load the records that `evaluate` scores: a split, without the images that the model trained on."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from anchordet.data.classes import expand_ignored_regions
from anchordet.data.dataset import TrainingData, build_dataset_index, check_problems, fetch_roots, select_classes
from anchordet.data.discovery.dataset_index import ALL_SPLITS, DatasetIndex
from anchordet.data.paths import parse_split_name
from anchordet.data.record import Record
from anchordet.data.settings import DataSettings
from anchordet.data.splits.fingerprints import (
    HELD_OUT,
    TRAINED,
    Fingerprints,
    build_fingerprints,
    can_unseal_fingerprints,
    complete_fingerprints,
    get_held_out_digests,
    is_sealed,
    is_sealed_validation_split,
    is_unrecorded,
    match_fingerprints,
    match_with_unverified,
    unseal_fingerprints,
)
from anchordet.data.splits.format_1 import is_format_1, read_format_1_split
from anchordet.data.splits.splitting import TRAINING_SPLITS, list_training_keys, make_split, needs_hold_out
from anchordet.system.console import format_count, log_info
from anchordet.system.errors import UserError


@dataclass
class EvaluationData:
    dataset_index: DatasetIndex
    split: str
    records: list[Record]  # a region that is ignored for every class still has the name ANY_CLASS
    classes: list[str]
    trained_count: int | None = 0  # of `records`; None if the model's training images are unknown
    excluded_count: int = 0  # images of the split that were removed, since a model trained on them

    def exclude_trained_images(self, model_name: str, is_trained: NDArray[np.bool_] | None, keep: bool) -> int | None:
        """Remove the records that `is_trained` marks, unless `keep` is set. Return how many of them remain.

        An `is_trained` of None means that the model's training images are unknown, and is returned as None.
        """
        if is_trained is None:
            log_info(
                f"{model_name} does not identify its training images in this data. "
                "If any are scored, mAP is biased upward."
            )
            return None
        if not (count := int(is_trained.sum())):
            return 0
        description = f"{model_name} trained on {count:,} of these {format_count(len(is_trained), 'image')}"
        advice = "count_trained=true scores them too."
        if keep:
            log_info(f"{description}, so mAP is biased upward.")
            return count
        if is_trained.all():
            root = self.dataset_index.root
            raise UserError(f"{model_name} trained on every image left in the split '{self.split}' of {root}. {advice}")
        log_info(f"{description}, which are not scored. {advice}")
        self.records = list(compress(self.records, ~is_trained))
        self.excluded_count += count
        return 0


def load_evaluation_data(
    settings: DataSettings,
    split: str | None,
    known_classes: Collection[str],
    run_settings: DataSettings | None = None,
    fingerprints: Fingerprints | None = None,
    count_trained: bool = False,
) -> EvaluationData:
    """Load a split on which to score a model.

    Args:
        settings: The data to score.
        split: The split's name. None selects the validation split, or the test split if there is no other.
        known_classes: The model's classes.
        run_settings: The data settings of the run that trained the model.
        fingerprints: The model's stored fingerprints.
        count_trained: Whether to keep the images that the model trained on.
    """
    dataset = build_dataset_index(settings)
    # The dataset may be the run's own at another path, so the run's split names apply where they exist.
    for key in ("train_split", "val_split"):
        run_split = getattr(run_settings, key, None)
        if getattr(settings, key) is None and run_split and all(map(dataset.has_split, str(run_split).split("+"))):
            settings = replace(settings, **{key: run_split})
    split = split or settings.val_split
    if split is None and dataset.splits == ["test"] and not list_training_keys(dataset, settings):
        split = "test"
    split = str(split or "val")

    fingerprints = complete_fingerprints(fingerprints, run_settings.roots if run_settings else [])
    if needs_hold_out(dataset, split):
        fingerprints = _unseal_with_dataset(dataset, settings, fingerprints)
        records = _load_held_out_records(dataset, settings, fingerprints)
    else:
        records = dataset.read_records(split)
    check_problems(dataset, settings)
    data = EvaluationData(dataset, split, records, [])
    if not is_sealed_validation_split(fingerprints, records):
        is_trained = find_trained_images(data, settings, run_settings, fingerprints)
        # Naming the run's training split requests its images. Another dataset's `train` does not.
        training_splits = {*TRAINING_SPLITS, *str(run_settings.train_split if run_settings else "").split("+")}
        names = {parse_split_name(name) or name for name in split.split("+")}
        is_training_split = names <= training_splits - {ALL_SPLITS, "test", "val"}
        keep = count_trained or (is_training_split and is_trained is not None and is_trained.sum() > len(records) / 2)
        data.trained_count = data.exclude_trained_images("The model", is_trained, bool(keep))
    return _finalise_data(data, settings, known_classes)


def find_trained_images(
    data: EvaluationData, settings: DataSettings, run_settings: DataSettings | None, fingerprints: Fingerprints
) -> NDArray[np.bool_] | None:
    """Return a mask of the `data.records` that a model trained on, or None if its training images are unknown.

    `settings` describe `data`. `run_settings` and `fingerprints` are the model's.
    """
    if is_format_1(fingerprints) and run_settings and run_settings.roots:
        with suppress(UserError):  # the run's data has been moved or has become invalid
            if all(Path(root).exists() for root in run_settings.roots):
                is_same_data = fetch_roots(run_settings) == fetch_roots(settings)
                dataset = data.dataset_index if is_same_data else build_dataset_index(run_settings)
                default_keys = list_training_keys(dataset, run_settings)
                fingerprints = build_fingerprints(*read_format_1_split(dataset, run_settings, default_keys))
    if is_unrecorded(fingerprints := _unseal_with_dataset(data.dataset_index, settings, fingerprints)):
        return None
    partitions, is_unverified = match_with_unverified(data.records, fingerprints)
    if is_unverified.any():
        log_info(
            f"Scored as new: {format_count(int(is_unverified.sum()), 'image')} that cannot be compared with similar "
            "training images, whose files are missing."
        )
    return partitions == TRAINED


def load_test_records(data: TrainingData, fingerprints: Fingerprints | None) -> list[Record]:
    """Return the test split without the training images of `fingerprints`, or `data.val` if there is no test split."""
    if not build_dataset_index(data.settings).has_split("test"):
        log_info("The data has no test split, so its validation images are used.")
        return data.val
    test = load_evaluation_data(data.settings, "test", data.classes, fingerprints=fingerprints or data.fingerprints)
    return [expand_ignored_regions(record, data.classes) for record in test.records]


def load_result_file_data(
    settings: DataSettings,
    split: str,
    known_classes: Collection[str],
    image_ids: Collection[str] | None,
    fingerprints: Fingerprints | None,
) -> EvaluationData:
    """Load the annotations against which result files are scored. Image files are not required.

    Args:
        settings: The data to score.
        split: The split's name.
        known_classes: The classes of the result files.
        image_ids: The images that the result files cover, if their manifest lists them.
        fingerprints: Selects the hold-out rule, for data without a validation split and no `image_ids`.
    """
    dataset = build_dataset_index(settings)
    if not needs_hold_out(dataset, split):
        records = dataset.read_records(split, require_images=False)
    elif image_ids is not None:
        records = dataset.read_records(ALL_SPLITS, require_images=False, report_problems=False)
        if not set(image_ids) <= {record.id for record in records}:
            records = dataset.read_records(list_training_keys(dataset, settings), require_images=False)
    else:
        records = make_split(dataset, settings, fingerprints, require_images=False).val
    check_problems(dataset, settings)
    if image_ids is not None:
        image_ids = set(image_ids)
        records = [record for record in records if record.id in image_ids]
    return _finalise_data(EvaluationData(dataset, split, records, []), settings, known_classes)


def _unseal_with_dataset(dataset: DatasetIndex, settings: DataSettings, fingerprints: Fingerprints) -> Fingerprints:
    """Return `fingerprints` unsealed if `dataset` holds exactly their run's images, and otherwise unchanged."""
    if not is_sealed(fingerprints):
        return fingerprints
    # A shareable file omits `data.train_split` and `data.val_split`, so each plausible choice is tried.
    split_keys = {name: dataset.list_keys(name, report_problems=False) for name in (*dataset.splits, ALL_SPLITS)}
    scored_keys = [
        key
        for name in filter(dataset.has_split, ("val", "test"))
        for key in dataset.list_keys(name, report_problems=False)
    ]
    for pool in (list_training_keys(dataset, settings), *split_keys.values()):
        keys = list(dict.fromkeys(pool + scored_keys))
        if can_unseal_fingerprints(fingerprints, len(keys)) and (
            unsealed := unseal_fingerprints(fingerprints, dataset.read_records(keys, report_problems=False))
        ):
            return unsealed
    return fingerprints


def _load_held_out_records(dataset: DatasetIndex, settings: DataSettings, fingerprints: Fingerprints) -> list[Record]:
    """Return the run's hold-out if `dataset` has over half of it, and otherwise the one that training would select."""
    if not is_unrecorded(fingerprints):
        records = dataset.read_records(ALL_SPLITS, report_problems=False)
        digests = get_held_out_digests(fingerprints)
        held_out = [record for record in records if record.digest in digests]
        if len({record.digest for record in held_out}) < len(digests):  # some were re-encoded or deleted
            held_out = list(compress(records, match_fingerprints(records, fingerprints) == HELD_OUT))
        if len(held_out) > len(digests) / 2:
            dataset.read_records(list_training_keys(dataset, settings))  # reports their problems
            log_info("No validation split, so this scores the images that the run held out.")
            return held_out
    held_out = make_split(dataset, settings, fingerprints).val
    log_info(f"No validation split, so this scores the images that training holds out. split={ALL_SPLITS} scores all.")
    is_shareable = is_unrecorded(fingerprints) and not is_format_1(fingerprints)
    if is_shareable and not is_sealed_validation_split(fingerprints, held_out):
        log_info("They cannot be confirmed as this run's own hold-out.")
    return held_out


def _finalise_data(data: EvaluationData, settings: DataSettings, known_classes: Collection[str]) -> EvaluationData:
    if not data.records:
        raise UserError(f"The split '{data.split}' of {data.dataset_index.root} has no images.")
    data.records, data.classes = select_classes(data.records, data.dataset_index, settings, known_classes)
    return data
