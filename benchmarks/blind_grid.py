"""The recall of proposals that ignore the image, as a lower bound for `rpn`'s.

    python -m benchmarks.blind_grid ROOT TRAIN_SPLIT SCORED_SPLIT

The proposals are `rpn`'s own anchor grid, clipped, ordered by greedy coverage of the training boxes.
"""

import sys
from pathlib import Path

import numpy as np
import torch

from anchordet.boxes.geometry import compute_iou
from anchordet.config.autoconfig.scale import collect_object_boxes
from anchordet.data.classes import PROPOSAL_CLASS, convert_to_proposals
from anchordet.data.discovery.dataset_index import DatasetIndex
from anchordet.metrics.recall import PROPOSAL_COUNTS, compute_proposal_recall
from anchordet.metrics.table import BoxTable
from benchmarks.setting import build_untrained_network


def main(root: str, train_split: str, scored_split: str) -> None:
    dataset_index = DatasetIndex(Path(root).resolve())
    grid = build_untrained_network("rpn", 1)[0].anchors[0].clamp(0, 1)
    coverage = (
        compute_iou(grid[:, None], collect_object_boxes(dataset_index.read_records(train_split))) >= 0.5
    ).float()
    selected = []
    uncovered = torch.ones(coverage.shape[1])
    for _ in range(PROPOSAL_COUNTS[-1]):
        selected.append(
            int((coverage @ uncovered).index_fill(0, torch.tensor(selected, dtype=torch.long), -1).argmax())
        )
        uncovered *= 1 - 0.9 * coverage[selected[-1]]

    records = convert_to_proposals(dataset_index.read_records(scored_split))
    boxes = np.concatenate([grid[selected].numpy() * ([r.width, r.height] * 2) for r in records])
    image = np.repeat(np.arange(len(records)), len(selected))
    proposals = BoxTable.from_detections(image, 0 * image, boxes, -np.arange(len(image)))
    print(
        compute_proposal_recall(proposals, BoxTable.from_records(records, range(len(records)), [PROPOSAL_CLASS]))[
            "recall"
        ]
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
