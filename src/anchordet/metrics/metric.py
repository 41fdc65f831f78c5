"""The detection scores as a torchmetrics `Metric`, which gathers its state across processes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from anchordet.metrics.summary import compute_metrics
from anchordet.metrics.table import BoxTable


class DetectionMetric(Metric):
    """Accumulates boxes for `compute_metrics`, which documents `classes`, `protocol` and `proposals`.

    Every process must call `update` at least once, with empty tables if necessary.
    """

    full_state_update = False
    higher_is_better = True
    detections: list[Tensor]
    targets: list[Tensor]
    image_count: Tensor

    def __init__(
        self,
        classes: Sequence[str],
        protocol: str = "voc07",
        proposals: bool = False,
        process_group: Any = None,
    ) -> None:
        super().__init__(process_group=process_group)
        self.classes = classes
        self.protocol = protocol
        self.proposals = proposals
        self.add_state("detections", [], dist_reduce_fx="cat")
        self.add_state("targets", [], dist_reduce_fx="cat")
        self.add_state("image_count", torch.tensor(0), dist_reduce_fx="sum")

    def update(self, detections: BoxTable, targets: BoxTable, image_count: int) -> None:
        """Add the boxes of `image_count` images. Image indices must be unique across calls and processes."""
        self.detections.append(_pack_table(detections).to(self.device))
        self.targets.append(_pack_table(targets).to(self.device))
        self.image_count += image_count

    def compute(self) -> dict[str, Any]:
        """Return the fields of `metrics.json`."""
        detections, targets = (_unpack_table(dim_zero_cat(state)) for state in (self.detections, self.targets))
        return compute_metrics(detections, targets, self.classes, int(self.image_count), self.protocol, self.proposals)


def _pack_table(table: BoxTable) -> Tensor:
    """Return an (N, 9) tensor. float32 is exact for network outputs and for image indices up to 2 ** 24."""
    columns = (table.image, table.label, table.boxes, table.score, table.difficult, table.crowd)
    return torch.from_numpy(np.column_stack(columns).astype(np.float32))


def _unpack_table(packed: Tensor) -> BoxTable:
    """Invert `_pack_table`, sorting by image so that score ties do not depend on how the images were sharded."""
    values = packed.cpu().numpy()
    values = values[np.argsort(values[:, 0], kind="stable")]
    return BoxTable(
        image=values[:, 0].astype(np.int64),
        label=values[:, 1].astype(np.int64),
        boxes=values[:, 2:6].astype(np.float64),
        score=values[:, 6].astype(np.float64),
        difficult=values[:, 7] > 0,
        crowd=values[:, 8] > 0,
    )
