"""After NMS: average each box with those that it suppressed, and lower the scores of boxes that overlap."""

import torch
from torch import Tensor

from anchordet.boxes.geometry import EPSILON, compute_area, compute_intersection, compute_iou
from anchordet.boxes.structures import Detections, gather_rows

VOTING_IOU = 0.5
_VOTING_AREA_FRACTION = VOTING_IOU / (1 + VOTING_IOU)  # at that IoU, the overlap of two boxes over their summed areas
DECAY_SIGMA = 0.5
CHUNK_SIZE = 256  # bounds the IoU matrices when crowded data keeps thousands of detections


def refine_detections(detections: Detections, boxes: Tensor, scores: Tensor, threshold: float) -> Detections:
    """`boxes` (N, A, 4) and `scores` (N, A, C) are what NMS chose `detections` from."""
    chunks = [slice(start, start + CHUNK_SIZE) for start in range(0, detections.scores.shape[1], CHUNK_SIZE)]
    detections = detections._replace(
        boxes=torch.cat([_vote_boxes(detections, chunk, boxes, scores) for chunk in chunks], 1)
    )
    decayed = detections.scores * torch.cat([_compute_score_decay(detections, chunk) for chunk in chunks], 1)
    best, order = (decayed * (decayed > threshold)).topk(decayed.shape[1])
    return Detections(gather_rows(detections.boxes, order), best, detections.labels.gather(1, order))


def _vote_boxes(detections: Detections, chunk: slice, boxes: Tensor, scores: Tensor) -> Tensor:
    """Box voting (Gidaris and Komodakis, 2015): the mean of the boxes around each, by their squared scores."""
    # This compares every kept box with every anchor's, so it is written to pass over that matrix few times.
    kept = detections.boxes[:, chunk, None]
    min_intersection = (compute_area(kept) * _VOTING_AREA_FRACTION) + (compute_area(boxes) * _VOTING_AREA_FRACTION)[
        :, None
    ]
    votes = gather_rows(scores.mT.square(), detections.labels[:, chunk]) * (
        compute_intersection(kept, boxes[:, None]) > min_intersection
    )
    return (votes @ boxes / votes.sum(2, keepdim=True).clamp(min=EPSILON)).clamp(max=1)


def _compute_score_decay(detections: Detections, chunk: slice) -> Tensor:
    """Soft-NMS's Gaussian (Bodla et al., 2017), of each box's highest IoU with a better one of its class."""
    preceding = slice(chunk.stop)
    is_competing = (detections.labels[:, chunk, None] == detections.labels[:, None, preceding]).tril(chunk.start - 1)
    overlap = compute_iou(detections.boxes[:, chunk, None], detections.boxes[:, None, preceding]) * is_competing
    return torch.exp(-overlap.amax(2).square() / DECAY_SIGMA)
