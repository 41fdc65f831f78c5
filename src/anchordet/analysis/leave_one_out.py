"""A linear classifier whose prediction for each sample excludes that sample's label."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import cross_entropy, one_hot

CHUNK_SIZE = 4096
EXTRA_FEATURE_WEIGHT = 5  # so that a few extra features count against about a thousand others
LOGIT_SCALES = np.geomspace(0.05, 20, 25).tolist()
L2_PENALTY = 1.5  # on the calibration weights, so that they do not fit a few wrong labels


def predict_leave_one_out(
    features: Tensor, extra_features: NDArray, labels: NDArray[np.int64], class_count: int
) -> NDArray[np.float32]:
    """Return (samples, classes) logits of ridge regression, whose leave-one-out predictions have a closed form.

    Args:
        features: (samples, channels).
        extra_features: (samples, few), weighted by `EXTRA_FEATURE_WEIGHT`.
        labels: (samples,) class ids.
        class_count: The number of classes.
    """
    if len(labels) < 2:
        return np.zeros((len(labels), class_count), np.float32)
    target = torch.from_numpy(labels)
    chunks = list(
        zip(features.split(CHUNK_SIZE), torch.from_numpy(extra_features).float().split(CHUNK_SIZE), strict=True)
    )
    mean = torch.stack([torch.cat(chunk, 1).sum(0) for chunk in chunks]).sum(0) / len(labels)
    variance = torch.stack([(torch.cat(chunk, 1) - mean).square().sum(0) for chunk in chunks]).sum(0) / len(labels)
    scale = 1 / (variance.sqrt() + 1e-3 * variance.mean().sqrt() + 1e-6)
    scale[features.shape[1] :] *= EXTRA_FEATURE_WEIGHT

    def build_inputs(chunk: tuple[Tensor, Tensor]) -> Tensor:
        """The last column is the intercept's, large so that the penalty hardly shrinks it."""
        return torch.nn.functional.pad((torch.cat(chunk, 1) - mean) * scale, (0, 1), value=100)

    one_hot_chunks = [one_hot(chunk, class_count).float() for chunk in target.split(CHUNK_SIZE)]
    width = len(mean) + 1
    gram, moments = width * torch.eye(width, dtype=torch.float64), torch.zeros(width, class_count)
    for x, y in zip(map(build_inputs, chunks), one_hot_chunks, strict=True):
        gram += x.T @ x
        moments += x.T @ y
    inverse, held_out = torch.linalg.inv(gram).float(), []
    for x, y in zip(map(build_inputs, chunks), one_hot_chunks, strict=True):
        solved = x @ inverse
        leverage = (solved * x).sum(1, keepdim=True)  # the weight of a sample's own label in its fit
        held_out.append((solved @ moments - leverage * y) / (1 - leverage).clamp(min=1e-4))
    predictions = torch.cat(held_out)
    return (
        min(LOGIT_SCALES, key=lambda factor: cross_entropy(factor * predictions, target).item()) * predictions
    ).numpy()


def calibrate_logits(logits: NDArray[np.float32], labels: NDArray[np.int64]) -> NDArray[np.float32]:
    """Recalibrate (samples, classes) `logits` to `labels` by softmax regression, which models class confusions."""
    x, target = torch.from_numpy(logits - logits.mean(1, keepdims=True)), torch.from_numpy(labels)
    correction = torch.zeros(x.shape[1] + 1, x.shape[1], requires_grad=True)
    optimiser = torch.optim.LBFGS([correction], max_iter=100, history_size=10, line_search_fn="strong_wolfe")

    def apply_correction() -> Tensor:
        return x + x @ correction[1:] + correction[0]

    def compute_loss() -> Tensor:
        optimiser.zero_grad()
        total = cross_entropy(apply_correction(), target, reduction="sum") + L2_PENALTY * correction.square().sum()
        total.backward()
        return total.detach()

    optimiser.step(compute_loss)
    return apply_correction().detach().numpy()
