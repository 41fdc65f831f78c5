"""Match anchors to boxes, then apply a class loss and a box loss."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from anchordet.boxes import BoxCoder, Match, Matcher, Targets
from anchordet.boxes.geometry import EPSILON, compute_area, compute_intersection, compute_iou, convert_to_centre_size
from anchordet.models.losses.box_losses import BoxLoss
from anchordet.models.losses.class_losses import ClassLoss, select_weighted_anchors
from anchordet.system.devices import is_eager_cpu

MAX_CHUNK_PAIRS = 1 << 20  # (box, anchor) pairs

type Candidates = tuple[Tensor, Tensor]  # (N, A, 4) boxes and (N, A, C) scores, before NMS


@dataclass
class Criterion:
    """Matches (1, A, 4) anchors by IoU. `match_by_iou` and `compute_losses` also take (N, A, 4) proposals."""

    matcher: Matcher
    coder: BoxCoder
    class_loss: ClassLoss
    box_loss: BoxLoss
    # On a fine grid a small box fits wholly inside many anchors of one area, and rounding would pick
    # its best one at random, which no network can learn. This favours the nearest and squarest.
    break_ties: bool = False

    def __call__(self, logits: Tensor, offsets: Tensor, anchors: Tensor, targets: Targets) -> dict[str, Tensor]:
        with torch.autocast(logits.device.type, enabled=False):
            with torch.no_grad():
                assign = self._assign_in_chunks if is_eager_cpu(logits) else self.assign_targets
                match, confidence = assign(logits, offsets, anchors, targets)
            return self.compute_losses(logits, offsets, anchors, targets, match, confidence)

    def decode_candidates(self, logits: Tensor, offsets: Tensor, anchors: Tensor) -> Candidates:
        return self.coder.decode(offsets, anchors), self.class_loss.probabilities(logits)

    def assign_targets(
        self, logits: Tensor, offsets: Tensor, anchors: Tensor, targets: Targets
    ) -> tuple[Match, Tensor]:
        """Return the match, and the (N, A) target score of each positive anchor."""
        match = self.match_by_iou(anchors, targets)
        return match, match.positive.float()

    def _assign_in_chunks(
        self, logits: Tensor, offsets: Tensor, anchors: Tensor, targets: Targets
    ) -> tuple[Match, Tensor]:
        """Run `assign_targets` on a few images at a time and without padding, to stay within the CPU cache."""
        chunk_size = max(1, MAX_CHUNK_PAIRS // (targets.valid.shape[1] * anchors.shape[1]))
        chunks = []
        for start in range(0, len(logits), chunk_size):
            images = slice(start, start + chunk_size)
            used = (targets.valid[images] | targets.crowd[images]).any(0)
            used[0] = True  # an empty image's anchors need a valid box index too
            box_indices = used.nonzero()[:, 0]
            trimmed = Targets(*(column[images, box_indices] for column in targets))
            match, confidence = self.assign_targets(logits[images], offsets[images], anchors, trimmed)
            matched = torch.zeros_like(targets.valid[images]).index_copy_(1, box_indices, match.matched)
            chunks.append((*match._replace(box_index=box_indices.take(match.box_index), matched=matched), confidence))
        *columns, confidence = map(torch.cat, zip(*chunks, strict=True))
        return Match(*columns), confidence

    def match_by_iou(self, anchors: Tensor, targets: Targets) -> Match:
        intersections = compute_intersection(targets.boxes[:, :, None], anchors[:, None])
        # Padding and crowds must have an IoU of 0. Dividing by an infinite area gives that at no extra cost.
        areas = compute_area(targets.boxes).masked_fill(~targets.valid, torch.inf) + EPSILON
        is_crowd = _find_crowd_anchors(intersections, anchors, targets)
        union = (areas[..., None] + compute_area(anchors)[:, None]).sub_(intersections)
        if self.break_ties:
            union.baddbmm_(*_compute_tie_break_factors(targets.boxes, anchors), alpha=1e-3)
        match = self.matcher(intersections.div_(union))
        return match._replace(negative=match.negative & ~is_crowd)

    def compute_losses(
        self,
        logits: Tensor,
        offsets: Tensor,
        anchors: Tensor,
        targets: Targets,
        match: Match,
        confidence: Tensor,
    ) -> dict[str, Tensor]:
        """Entries that end in `_loss` are summed for training; the others are only logged."""
        term = self.class_loss(logits, targets.labels.gather(1, match.box_index), match, confidence)
        indices = select_weighted_anchors(term.box_weight)
        image = torch.arange(len(offsets), device=offsets.device)[:, None].expand_as(match.box_index)
        boxes = targets.boxes[image[indices], match.box_index[indices]]
        box_losses = self.box_loss(offsets[indices], boxes, anchors.expand_as(offsets)[indices], self.coder)
        count = term.divisor.clamp(min=1)
        return {
            "class_loss": term.total / count,
            "box_loss": (box_losses * term.box_weight[indices]).sum() / count,
            "unmatched_boxes": (targets.valid & ~match.matched).sum(),
        }


@dataclass
class TaskAlignedCriterion(Criterion):
    """Matches each box to the anchors that already predict it best (TOOD, Feng et al., 2021)."""

    SCORE_POWER, IOU_POWER = 0.5, 3.0

    def assign_targets(
        self, logits: Tensor, offsets: Tensor, anchors: Tensor, targets: Targets
    ) -> tuple[Match, Tensor]:
        boxes = targets.boxes[:, :, None]
        ious = compute_iou(boxes, self.coder.decode(offsets, anchors)[:, None]) * targets.valid[..., None]
        centre, size = convert_to_centre_size(boxes)
        anchor_centre, anchor_size = convert_to_centre_size(anchors[:, None])
        for axis in (0, 1):
            # An anchor must sit inside its box; a box smaller than a cell may use those around it.
            radius = torch.maximum(size[..., axis] / 2, anchor_size[..., axis] / 6)
            ious *= (centre[..., axis] - anchor_centre[..., axis]).abs_() < radius
        scores = self.class_loss.probabilities(logits).pow(self.SCORE_POWER).mT
        quality = scores.gather(1, targets.labels[..., None].expand_as(ious)) * ious.pow(self.IOU_POWER)
        match = self.matcher(quality)

        # A box's best anchor should score the best IoU that the box has; its others, in proportion.
        score_scale = ious.amax(2) / quality.amax(2).clamp(min=torch.finfo(torch.float32).tiny)
        confidence = quality.gather(1, match.box_index[:, None])[:, 0] * score_scale.gather(1, match.box_index)
        is_crowd = _find_crowd_anchors(compute_intersection(boxes, anchors[:, None]), anchors, targets)
        return match._replace(negative=match.negative & ~is_crowd), confidence


def _compute_tie_break_factors(boxes: Tensor, anchors: Tensor) -> tuple[Tensor, Tensor]:
    """Their (N, G, A) product is the squared distance between centres, plus a term for the anchor's elongation."""
    centre, (anchor_centre, size) = convert_to_centre_size(boxes)[0], convert_to_centre_size(anchors)
    anchor_terms = anchor_centre.square().sum(2, keepdim=True) + size.diff().square() / 4
    left = F.pad(torch.cat([-2 * centre, centre.square().sum(2, keepdim=True)], 2), (0, 1), value=1)
    right = torch.cat([F.pad(anchor_centre, (0, 1), value=1), anchor_terms], 2)
    return left, right.mT.expand(len(boxes), -1, -1)


def _find_crowd_anchors(intersections: Tensor, anchors: Tensor, targets: Targets) -> Tensor:
    """(N, A): anchors that lie mostly in crowd regions, from their (N, G, A) intersections."""
    return torch.bmm(targets.crowd[:, None].float(), intersections)[:, 0] > compute_area(anchors) / 2
