"""Recall of the top-scoring proposals of each image."""

import numpy as np
from numpy.typing import NDArray

from anchordet.metrics.overlaps import compute_pair_ious
from anchordet.metrics.table import BoxTable
from anchordet.metrics.voc import IOUS_50_TO_95, MATCH_IOU

PROPOSAL_COUNTS = (10, 50, 100, 300, 1000)


def rank_within_groups(groups: NDArray, *sort_keys: NDArray) -> NDArray[np.int64]:
    """Return each element's zero-based rank among those with its id in the (N,) `groups`.

    The (N,) `sort_keys` ascend, and the last is the primary key, as in `np.lexsort`.
    """
    order = np.lexsort((*sort_keys, groups))
    ranks = np.empty(len(groups), np.int64)
    ranks[order] = np.arange(len(groups)) - np.searchsorted(groups[order], groups[order])
    return ranks


def compute_proposal_recall(proposals: BoxTable, targets: BoxTable) -> dict[str, dict[str, float]]:
    """Return `recall` at IoU 0.5 and `average_recall` over IoU 0.5 to 0.95, for each of `PROPOSAL_COUNTS`.

    Classes and difficult `targets` are ignored.
    """
    targets = targets[~targets.difficult]
    count_indices = np.searchsorted(PROPOSAL_COUNTS, rank_within_groups(proposals.image, -proposals.score), "right")
    best_ious = np.zeros((len(PROPOSAL_COUNTS) + 1, len(targets)))  # the last row takes ranks above every count
    for proposal_indices, target_indices, ious in compute_pair_ious(proposals, proposals.image, targets, targets.image):
        matched = ious >= MATCH_IOU
        np.maximum.at(best_ious, (count_indices[proposal_indices[matched]], target_indices[matched]), ious[matched])
    recalls = (np.maximum.accumulate(best_ious[:-1])[..., None] >= IOUS_50_TO_95).sum(1) / max(len(targets), 1)
    return {
        name: dict(zip(map(str, PROPOSAL_COUNTS), values.tolist(), strict=True))
        for name, values in (("recall", recalls[:, 0]), ("average_recall", recalls.mean(1)))
    }
