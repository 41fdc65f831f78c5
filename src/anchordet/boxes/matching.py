"""Assign anchors to target boxes, for a whole batch and without device synchronisation."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

ASSIGNMENT_ROUNDS = 4


class Match(NamedTuple):
    box_index: Tensor  # (N, A), the anchor's box; meaningful where positive
    positive: Tensor  # (N, A)
    negative: Tensor  # (N, A); an anchor that is neither is ignored
    matched: Tensor  # (N, G), true for a box that got an anchor of its own


@dataclass
class Matcher:
    """Takes only a quality matrix, so it serves every head. A quality of 0 never matches."""

    positive: float | None = None  # an anchor is positive from this quality up; None: only by `top_k`
    negative: float | None = None  # and negative below this one; None: whenever it is not positive
    top_k: int = 1  # whatever the thresholds say, each box takes this many of its best anchors

    def __call__(self, quality: Tensor) -> Match:
        """`quality` is (N, G, A), and zero for padding boxes."""
        anchor_count = quality.shape[2]
        best_quality, box_index = quality.max(1)
        is_positive = best_quality >= (torch.inf if self.positive is None else self.positive)
        qualities, candidates = quality.topk(min(max(self.top_k, ASSIGNMENT_ROUNDS), anchor_count), dim=2)
        if self.top_k > 1:
            assigned = _resolve_conflicts(candidates[..., : self.top_k], qualities[..., : self.top_k], anchor_count)
            box_index = torch.where(assigned >= 0, assigned, box_index)
            is_positive = is_positive | (assigned >= 0)
        assigned, is_matched = _assign_unique_anchors(candidates, qualities, anchor_count)
        is_positive = is_positive | (assigned >= 0)
        is_negative = ~is_positive if self.negative is None else (best_quality < self.negative) & ~is_positive
        return Match(torch.where(assigned >= 0, assigned, box_index), is_positive, is_negative, is_matched)


def _resolve_conflicts(candidates: Tensor, qualities: Tensor, anchor_count: int) -> Tensor:
    """Return each anchor's best box (N, A), or -1, from (N, G, k) anchor indices. Ties go to the higher box index."""
    box_indices = torch.arange(candidates.shape[1], device=candidates.device)[:, None].expand_as(candidates).flatten(1)
    candidates, qualities = candidates.flatten(1), qualities.flatten(1)
    best_quality = qualities.new_zeros(len(qualities), anchor_count).scatter_reduce_(1, candidates, qualities, "amax")
    is_best = (qualities > 0) & (qualities == best_quality.gather(1, candidates))
    assigned = candidates.new_full(best_quality.shape, -1)
    return assigned.scatter_reduce_(1, candidates, torch.where(is_best, box_indices, -1), "amax")


def _assign_unique_anchors(candidates: Tensor, qualities: Tensor, anchor_count: int) -> tuple[Tensor, Tensor]:
    """In each round, every unmatched box requests its best free anchor. Returns (N, A) box indices and (N, G) flags."""
    box_indices = torch.arange(candidates.shape[1], device=candidates.device)
    assigned = candidates.new_full((len(candidates), anchor_count), -1)
    is_matched = torch.zeros_like(candidates[..., 0], dtype=torch.bool)
    for _ in range(ASSIGNMENT_ROUNDS):
        is_free = (assigned.gather(1, candidates.flatten(1)) < 0).view_as(candidates) & ~is_matched[..., None]
        quality, rank = (qualities * is_free).max(2, keepdim=True)
        candidate = candidates.gather(2, rank)
        assigned = assigned.maximum(_resolve_conflicts(candidate, quality, anchor_count))
        is_matched = is_matched | (assigned.gather(1, candidate[..., 0]) == box_indices)
    return assigned, is_matched


def sample_anchors(match: Match, sample_count: int, positive_fraction: float) -> tuple[Tensor, Tensor]:
    """Return (N, A) masks of random positives (up to `positive_fraction`) and negatives, `sample_count` in total."""
    sample_count = min(sample_count, match.positive.shape[1])
    priority = 1 + torch.rand(match.positive.shape, device=match.positive.device)
    ranks = torch.arange(sample_count, device=priority.device)

    def sample_mask(candidates: Tensor, quota: "Tensor | int") -> Tensor:
        top_priority, indices = (priority * candidates).topk(sample_count, dim=1)
        return torch.zeros_like(candidates).scatter(1, indices, (top_priority > 0) & (ranks < quota))

    positive = sample_mask(match.positive, int(sample_count * positive_fraction))
    return positive, sample_mask(match.negative, sample_count - positive.sum(1, keepdim=True))
