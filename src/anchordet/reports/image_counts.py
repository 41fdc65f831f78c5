"""Write `images.csv`: the outcome counts of each image."""

import csv
import io
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from anchordet.data.record import Record
from anchordet.metrics.outcomes import OUTCOME_KINDS, TRUE_POSITIVE, Outcomes
from anchordet.system.files import encode_utf8, open_atomic


def count_outcomes(outcomes: Outcomes, threshold: float, image_count: int) -> dict[str, NDArray[np.int64]]:
    """Return the (`image_count`,) counts of `outcomes` at the score `threshold`, by column name."""
    outcomes = outcomes[outcomes.select_at_threshold(threshold)]
    masks = {
        "objects": outcomes.target_label >= 0,
        "found": outcomes.is_true_positive,
        "missed": outcomes.is_false_negative,
        "false": outcomes.is_false_positive,
    } | {
        f"{kind.replace(' ', '_')}_errors": outcomes.kind == index
        for index, kind in enumerate(OUTCOME_KINDS)
        if index != TRUE_POSITIVE
    }
    return {name: np.bincount(outcomes.image[mask], minlength=image_count) for name, mask in masks.items()}


def write_csv(path: Path, records: Sequence[Record], counts: dict[str, NDArray[np.int64]]) -> None:
    """Write a row for each of `records`, with the `counts` of `count_outcomes`."""
    # A spreadsheet can parse a bare id as a formula or a number. An absolute path or a leading ' keeps it text.
    names = [record.image if record.image and os.path.isabs(record.image) else f"'{record.id}" for record in records]
    rows = zip(names, *(column.tolist() for column in counts.values()), strict=True)
    csv.writer(buffer := io.StringIO(), quoting=csv.QUOTE_NONNUMERIC).writerows([["image", *counts], *rows])
    with open_atomic(path) as file:
        file.write(encode_utf8("\ufeff" + buffer.getvalue()))  # Excel needs the byte order mark to detect UTF-8
