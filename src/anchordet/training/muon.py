"""Muon (Jordan et al., 2024) for hidden layers, with AdamW for all other parameters."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import AdamW


class Muon(AdamW):
    """Updates `hidden` groups by their orthogonalised momentum, and the other groups by AdamW.

    Neither library version fits. torch's accepts no convolutions. Both it and `timm.optim.Muon` orthogonalise in
    bfloat16, which most CPUs only emulate, and one weight at a time, whereas a GPU needs one batch (`MatrixBatch`).
    """

    MOMENTUM = 0.9
    bfloat16 = False
    matrix_batch: "MatrixBatch | None" = None

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        groups = [(group, [w for w in group["params"] if w.grad is not None]) for group in self.param_groups]
        groups = [(group, weights) for group, weights in groups if group["hidden"] and weights]
        if groups:
            updates = iter(self._compute_updates([weight for _, weights in groups for weight in weights]))
            for group, weights in groups:
                torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])
                torch._foreach_sub_(weights, [next(updates) for _ in weights], alpha=group["lr"])
                for weight in weights:
                    weight.grad = None  # so that AdamW skips it
        super().step()
        return loss

    def _compute_updates(self, weights: list[Tensor]) -> list[Tensor]:
        for weight in weights:
            if not self.state[weight]:  # AdamW's loader expects a step
                self.state[weight].update(step=torch.zeros(()), momentum=torch.zeros_like(weight))
        momenta = [self.state[weight]["momentum"] for weight in weights]
        gradients: Any = [weight.grad for weight in weights]
        torch._foreach_lerp_(momenta, gradients, 1 - self.MOMENTUM)
        directions = torch._foreach_lerp(gradients, momenta, self.MOMENTUM)
        dtype = torch.bfloat16 if self.bfloat16 else torch.float32
        if weights[0].is_cpu:  # padding would multiply the arithmetic
            matrices = (
                orthogonalise_matrices(direction.to(dtype).flatten(1)[None]).float() for direction in directions
            )
            return [x.view(w.shape).mul_(get_update_scale(w)) for x, w in zip(matrices, weights, strict=True)]
        if self.matrix_batch is None or self.matrix_batch.weight_ids != list(map(id, weights)):
            self.matrix_batch = MatrixBatch(weights)
        return self.matrix_batch.compute_updates(directions, dtype)


class MatrixBatch:
    """Orthogonalises all weights' directions as one zero-padded batch, since a GPU is limited by operator launches.

    Zero rows and columns stay zero in the iteration, and a transposed matrix gives the transposed result.
    """

    def __init__(self, weights: Sequence[Tensor]) -> None:
        self.weight_ids = list(map(id, weights))
        shapes = [(len(weight), weight.numel() // len(weight)) for weight in weights]
        self.shape = len(shapes), max(map(min, shapes)), max(map(max, shapes))
        device = weights[0].device
        element_counts = [weight.numel() for weight in weights]

        def split_like_weights(flat: Tensor) -> list[Tensor]:
            """Views with each weight's strides, which the fast path of the foreach operators requires."""
            parts = zip(flat.split(element_counts), weights, strict=True)
            return [part.as_strided(weight.shape, weight.stride()) for part, weight in parts]

        self.flat = torch.empty(sum(element_counts), device=device)
        self.views = split_like_weights(self.flat)
        self.scales = torch.tensor([get_update_scale(weight) for weight in weights]).to(device)[:, None, None]
        self.indices = torch.empty_like(self.flat, dtype=torch.long)  # of each element of `flat` in the batch
        positions = torch.arange(self.shape[0] * self.shape[1] * self.shape[2], device=device).view(self.shape)
        for view, matrix, (rows, columns) in zip(split_like_weights(self.indices), positions, shapes, strict=True):
            view.copy_((matrix if rows <= columns else matrix.mT)[:rows, :columns].reshape(view.shape))

    def compute_updates(self, directions: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
        torch._foreach_copy_(self.views, list(directions))
        batch = self.flat.new_zeros(self.shape, dtype=dtype)
        batch.view(-1).index_copy_(0, self.indices, self.flat.to(dtype))
        torch.index_select((orthogonalise_matrices(batch) * self.scales).view(-1), 0, self.indices, out=self.flat)
        return self.views


def get_update_scale(weight: Tensor) -> float:
    """Return the factor that gives an update AdamW's RMS, so that both share a learning rate."""
    return 0.2 * max(len(weight), weight.numel() // len(weight)) ** 0.5


def orthogonalise_matrices(matrices: Tensor) -> Tensor:
    """A Newton-Schulz iteration that brings every singular value of (count, rows, columns) `matrices` near to 1."""
    x = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-9)
    for _ in range(4):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x
