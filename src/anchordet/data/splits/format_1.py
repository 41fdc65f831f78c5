"""The hold-out of format 1 (anchordet 0.1), which stored no fingerprints and selected images by their file bytes.

Only a model with `FORMAT_1_FINGERPRINTS`, or the result files of that version, reach this code.
"""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from anchordet.data.discovery.dataset_index import DatasetIndex, PairKey
from anchordet.data.record import Record
from anchordet.data.settings import DataSettings

FORMAT_1_FINGERPRINTS: dict[str, Any] = {"version": 0, "hold_out_rule": "file_bytes"}
_HOLD_OUT_DIVISOR = 5


def is_format_1(fingerprints: Mapping[str, Any] | None) -> bool:
    return fingerprints is not None and fingerprints.get("hold_out_rule") == FORMAT_1_FINGERPRINTS["hold_out_rule"]


def select_format_1_hold_out(records: Sequence[Record], indices: Iterable[int]) -> set[int]:
    """Return the subset of `indices` into `records` that format 1 validated on."""
    digests = {index: _compute_file_digest(records[index]) for index in indices}
    held_out = {index for index, digest in digests.items() if int.from_bytes(digest) % _HOLD_OUT_DIVISOR == 0}
    if not any(records[index].names for index in held_out):
        lowest_digest = min((digest for index, digest in digests.items() if records[index].names), default=None)
        held_out |= {index for index, digest in digests.items() if digest == lowest_digest}
    return held_out


def read_format_1_split(
    dataset: DatasetIndex, settings: DataSettings, default_keys: list[PairKey]
) -> tuple[list[Record], list[Record]]:
    """Reconstruct a format 1 run's training and validation records from its `dataset` as it is now.

    `default_keys` are the training pool if `settings.train_split` is unset. In format 1, `all` included test images.
    """
    pool = dataset.read_records(str(settings.train_split or "") or default_keys, report_problems=False)
    val_split = str(settings.val_split or "val")
    if val_split == "val" and not dataset.has_split("val"):
        val = [pool[index] for index in sorted(select_format_1_hold_out(pool, range(len(pool))))]
    else:
        val = dataset.read_records(val_split, report_problems=False)
    val_digests = {record.digest for record in val}
    return [record for record in pool if record.digest not in val_digests], val


def list_format_1_trained_duplicates(duplicates: Iterable[tuple[Record, Record]]) -> list[Record]:
    """Of (duplicate, original) pairs, return the duplicates that format 1 trained on: those with different pixels."""
    return [duplicate for duplicate, original in duplicates if duplicate.digest != original.digest]


def _compute_file_digest(record: Record) -> bytes:
    if record.image is None:
        return hashlib.sha256(record.id.encode()).digest()
    with open(record.image, "rb") as file:
        return hashlib.file_digest(file, "sha256").digest()[:16]
