from dataclasses import replace

import numpy as np
import pytest

from anchordet.metrics.recall import compute_proposal_recall
from tests.metrics.helpers import compute_reference_iou, sample_scene


@pytest.mark.parametrize("proposal_count", [10, 50])
def test_recall_equals_reference_loop(proposal_count):
    proposals, targets = sample_scene(5, detection_count=300)
    proposals = replace(proposals, boxes=proposals.boxes + np.random.default_rng(0).normal(0, 5, (300, 1)))
    scores = compute_proposal_recall(proposals, targets)
    best_ious = []
    for image, box in zip(targets.image[~targets.difficult], targets.boxes[~targets.difficult], strict=True):
        candidates = proposals[proposals.image == image]
        top_boxes = candidates.boxes[np.argsort(-candidates.score)[:proposal_count]]
        best_ious.append(max(compute_reference_iou(box, proposal) for proposal in top_boxes))
    expected = [np.mean(np.array(best_ious) >= level / 20) for level in range(10, 20)]
    assert scores["recall"][str(proposal_count)] == pytest.approx(expected[0])
    assert scores["average_recall"][str(proposal_count)] == pytest.approx(np.mean(expected))
