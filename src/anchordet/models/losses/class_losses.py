"""Classification losses. Each also fixes how many logits an anchor has and what they mean."""

from dataclasses import dataclass
from math import log
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional as F

from anchordet.boxes import Match
from anchordet.boxes.geometry import EPSILON
from anchordet.boxes.matching import sample_anchors
from anchordet.system.devices import is_eager_cpu


class ClassTerm(NamedTuple):
    total: Tensor  # summed over the batch
    box_weight: Tensor  # (N, A), each anchor's weight in the box loss
    divisor: Tensor  # what both losses are divided by


class ClassLoss(Protocol):
    def prior(self, classes: int) -> Tensor:
        """An anchor's logits before training."""

    def probabilities(self, logits: Tensor) -> Tensor:
        """(N, A, C), without the background."""

    def __call__(self, logits: Tensor, labels: Tensor, match: Match, confidence: Tensor) -> ClassTerm:
        """`labels` and `confidence`, a positive's target score, are (N, A)."""


def select_weighted_anchors(weight: Tensor) -> tuple[Any, ...]:
    """Return an index of the anchors with non-zero `weight`; on a GPU, of all anchors, to avoid synchronising."""
    return weight.nonzero().unbind(1) if is_eager_cpu(weight) else (...,)


def _compute_cross_entropy(logits: Tensor, labels: Tensor, positive: Tensor, negative: Tensor) -> Tensor:
    """Summed over the anchors in either mask. Background is logit 0."""
    indices = select_weighted_anchors(is_selected := positive | negative)
    targets = (labels[indices] + 1) * positive[indices]
    return -(logits[indices].log_softmax(-1).gather(-1, targets[..., None])[..., 0] * is_selected[indices]).sum()


@dataclass
class HardNegativeLoss:
    """The multibox loss's cross-entropy, on the positives and the hardest negatives."""

    NEGATIVES_WHEN_EMPTY = 8  # so that an image without objects has a gradient

    negatives_per_positive: int = 3
    background_logit: float = 0.0

    def prior(self, classes: int) -> Tensor:
        return torch.tensor([self.background_logit] + [0.0] * classes)

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.mT.softmax(1)[:, 1:].mT  # along a short last axis, softmax is not vectorised

    def __call__(self, logits: Tensor, labels: Tensor, match: Match, confidence: Tensor) -> ClassTerm:
        losses = -logits.detach().log_softmax(2)[..., 0]
        positive_counts = match.positive.sum(1, keepdim=True)
        quota = torch.where(
            positive_counts > 0, positive_counts * self.negatives_per_positive, self.NEGATIVES_WHEN_EMPTY
        )
        max_quota = min(int(quota.max()), losses.shape[1]) if is_eager_cpu(losses) else losses.shape[1]
        hardest = (losses * match.negative).topk(max_quota).indices
        mined = torch.zeros_like(match.negative).scatter(
            1, hardest, torch.arange(max_quota, device=losses.device) < quota
        )
        total = _compute_cross_entropy(logits, labels, match.positive, mined & match.negative)
        return ClassTerm(total, match.positive, positive_counts.sum())


@dataclass
class SampledLoss:
    """Cross-entropy on a random sample of each image's anchors. With one class it is a sigmoid's."""

    samples: int = 256
    positive_share: float = 0.5

    def prior(self, classes: int) -> Tensor:
        return torch.zeros(classes)

    def probabilities(self, logits: Tensor) -> Tensor:
        return self._add_background_logit(logits).softmax(2)[..., 1:]

    def __call__(self, logits: Tensor, labels: Tensor, match: Match, confidence: Tensor) -> ClassTerm:
        positive, negative = sample_anchors(match, self.samples, self.positive_share)
        total = _compute_cross_entropy(self._add_background_logit(logits), labels, positive, negative)
        return ClassTerm(total, positive, (positive | negative).sum())

    @staticmethod
    def _add_background_logit(logits: Tensor) -> Tensor:
        return F.pad(logits, (1, 0))


@dataclass
class QualityFocalLoss:
    """A sigmoid for each class whose target is the box's quality, so that NMS keeps the best box."""

    PRIOR_PROBABILITY = 0.01

    def prior(self, classes: int) -> Tensor:
        return torch.full((classes,), log(self.PRIOR_PROBABILITY / (1 - self.PRIOR_PROBABILITY)))

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def __call__(self, logits: Tensor, labels: Tensor, match: Match, confidence: Tensor) -> ClassTerm:
        confidence = confidence * match.positive
        targets = torch.zeros_like(logits).scatter(2, labels[..., None], confidence[..., None])
        losses = F.binary_cross_entropy_with_logits(logits, targets, reduction="none")
        losses = (losses * (logits.sigmoid() - targets).square()).sum(2)
        # Every box's best anchor weighs the same, or a small box that starts with a poor fit would stay poor.
        best = confidence.new_zeros(match.matched.shape).scatter_reduce(1, match.box_index, confidence, "amax")
        weight = confidence / (best.gather(1, match.box_index) + EPSILON)
        weight = weight * confidence.sum() / (weight.sum() + EPSILON)
        return ClassTerm((losses * (match.positive | match.negative)).sum(), weight, confidence.sum())
