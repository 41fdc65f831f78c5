"""From a score for every anchor and class to a short list of detections."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.ops import nms

from anchordet.boxes import geometry
from anchordet.boxes.refinement import refine_detections
from anchordet.boxes.structures import Detections, gather_rows

MAX_CHUNK_PAIRS = 1 << 18
GPU_MAX_CHUNK_PAIRS = 1 << 26
GPU_GROUP_SIZE = 800
GPU_ROUNDS = 12


@torch.library.custom_op("anchordet::suppress", mutates_args=())
def apply_nms(boxes: Tensor, scores: Tensor, threshold: float, iou: float, keep: int) -> tuple[Tensor, Tensor]:
    """NMS for each class on (N, A, 4) boxes with (N, A, C) scores.

    Returns the (N, keep) best surviving scores, padded with 0, and their indices in the flattened
    (A, C). It is an operator so that export can substitute ONNX's NMS.
    """
    if not boxes.is_cpu:
        images = max(1, GPU_MAX_CHUNK_PAIRS // (keep + GPU_GROUP_SIZE) ** 2)
        chunks = [
            _apply_nms_to_batch(*chunk, threshold, iou, keep)
            for chunk in zip(boxes.split(images), scores.split(images), strict=True)
        ]
        return torch.cat([best for best, _ in chunks]), torch.cat([indices for _, indices in chunks])
    kept_scores, kept_indices = _allocate_outputs(boxes, scores, threshold, iou, keep)
    for image, (image_boxes, image_scores) in enumerate(zip(boxes, scores, strict=True)):
        indices = _apply_nms_to_image(image_boxes, image_scores, threshold, iou, keep)
        kept_scores[image, : len(indices)], kept_indices[image, : len(indices)] = image_scores.take(indices), indices
    return kept_scores, kept_indices


def _apply_nms_to_image(boxes: Tensor, scores: Tensor, threshold: float, iou: float, keep: int) -> Tensor:
    """Takes the candidates in groups, best first, until `keep` survive.

    Only a better box can suppress, so the rest cannot change the result, and no cap on candidates is needed.
    """
    class_count = scores.shape[1]
    flat = scores.flatten()
    candidates = (flat > threshold).nonzero()[:, 0]
    remaining_scores = flat.take(candidates)
    remaining_count = len(candidates)
    group_size = 3 * keep
    kept, kept_boxes = candidates[:0], boxes[:0]
    while remaining_count and len(kept) < keep:
        best, group_indices = remaining_scores.topk(min(group_size, remaining_count), sorted=False)
        remaining_scores.index_fill_(0, group_indices, -torch.inf)
        indices = candidates.take(group_indices)
        remaining_count -= len(group_indices)
        # After this shift, boxes of different classes never overlap.
        shifted_boxes = boxes.index_select(0, indices // class_count).add_((indices % class_count)[:, None], alpha=2)
        if len(kept):  # first drop what a kept box suppresses, which is quicker than leaving it to `nms`
            unsuppressed = (geometry.compute_iou(kept_boxes[:, None], shifted_boxes).amax(0) <= iou).nonzero()[:, 0]
            best, indices = best.take(unsuppressed), indices.take(unsuppressed)
            shifted_boxes = shifted_boxes.index_select(0, unsuppressed)
        survivors = nms(shifted_boxes, best, iou)
        kept = torch.cat([kept, indices.take(survivors)])
        kept_boxes = torch.cat([kept_boxes, shifted_boxes.index_select(0, survivors)])
        # NMS is quadratic, so take only twice what should fill the list at this group's rate of survival.
        estimated_size = 2 * (keep - len(kept)) * len(group_indices) // max(1, len(survivors))
        group_size = max(256, min(estimated_size, MAX_CHUNK_PAIRS // keep))
    return kept[:keep]


def _apply_nms_to_batch(
    boxes: Tensor, scores: Tensor, threshold: float, iou: float, keep: int
) -> tuple[Tensor, Tensor]:
    """NMS on all images at once, with a few device synchronisations for each batch.

    A box survives if no better survivor overlaps it. Applying that rule to all boxes repeatedly
    converges to greedy NMS's result (Cluster-NMS, Zheng et al., 2020).
    """
    class_count = scores.shape[2]
    remaining_scores = (scores * (scores > threshold)).flatten(1)
    kept_scores, kept_indices = _allocate_outputs(boxes, scores, threshold, iou, keep)
    while True:
        best, indices = remaining_scores.topk(min(GPU_GROUP_SIZE, remaining_scores.shape[1]))
        remaining_scores.scatter_(1, indices, 0)
        best, indices = torch.cat([kept_scores, best], 1), torch.cat([kept_indices, indices], 1)
        shifted_boxes = gather_rows(boxes, indices // class_count) + 2 * (indices % class_count)[..., None]
        suppresses = (geometry.compute_iou(shifted_boxes[:, :, None], shifted_boxes[:, None]) > iou).triu(1)
        is_kept = best > 0
        has_converged = False
        while not has_converged:
            for _ in range(GPU_ROUNDS):
                previous, is_kept = is_kept, (best > 0) & ~(suppresses & is_kept[..., None]).any(1)
            kept_scores, order = (best * is_kept).topk(keep)
            finished = (kept_scores[:, -1] > 0) | (best[:, -1] == 0)
            has_converged, all_finished = torch.stack([(previous == is_kept).all(), finished.all()]).tolist()
        kept_indices = indices.gather(1, order) * (kept_scores > 0)
        if all_finished:
            return kept_scores, kept_indices


def _allocate_outputs(boxes: Tensor, scores: Tensor, threshold: float, iou: float, keep: int) -> tuple[Tensor, Tensor]:
    shape = (boxes.shape[0], keep)
    return scores.new_zeros(shape), scores.new_zeros(shape, dtype=torch.long)


apply_nms.register_fake(_allocate_outputs)


def _select_top_anchors(boxes: Tensor, scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Padding makes up the count, so that an exported graph serves small inputs too."""
    boxes, scores = (F.pad(x, (0, 0, 0, count)) for x in (boxes, scores))
    indices = scores.amax(2).topk(count, sorted=False)[1]
    return gather_rows(boxes, indices), gather_rows(scores, indices)


@dataclass
class PostProcessor:
    """Clip, drop tiny boxes and low scores, suppress, keep the best."""

    threshold: float
    iou: float
    keep: int
    min_size: float = 0.0  # a fraction of the image
    refine: bool = False  # box voting and soft score decay
    shortlist: int | None = None  # look only at the best anchors: this many for each box to keep

    def __call__(self, boxes: Tensor, scores: Tensor) -> Detections:
        """`boxes` is (N, A, 4) and `scores` is (N, A, C)."""
        if self.shortlist:
            boxes, scores = _select_top_anchors(boxes, scores, self.shortlist * self.keep)
        boxes = boxes.float().clamp(0, 1)
        width, height = boxes[..., 2] - boxes[..., 0], boxes[..., 3] - boxes[..., 1]
        scores = scores.float() * (width.minimum(height) > self.min_size)[..., None]
        best, indices = apply_nms(boxes, scores, self.threshold, self.iou, self.keep)
        class_count = scores.shape[2]
        detections = Detections(gather_rows(boxes, indices // class_count), best, indices % class_count)
        if not self.refine:
            return detections
        with torch.autocast(boxes.device.type, enabled=False):
            return refine_detections(detections, boxes, scores, self.threshold)
