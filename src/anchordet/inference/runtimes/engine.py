"""The common form of a loaded checkpoint and a loaded ONNX file."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from anchordet.data.transforms.resizing import Resize, Shape


class Engine(NamedTuple):
    # From (N, height, width, 3) pixels to a `RawOutput`, which may be followed by the candidates for `add_overflow`.
    run: Callable[[NDArray[np.uint8]], Sequence[Any]]
    resize: Resize
    classes: list[str]
    threshold: float
    config: dict[str, Any]  # of the training run
    fingerprints: dict[str, Any] | None  # the images that the run trained on and held out
    batch_size: int
    runtime: str = "torch"
    auxiliary_backbone: Any = None  # the frozen transformer of a checkpoint that has one
    static_shape: Shape | None = None  # the input shape of a graph from `nms=false`

    @property
    def postprocessor_config(self) -> dict[str, Any]:
        """The post-processor's arguments, such as `iou` and `keep`."""
        return self.config["model"]["network"]["postprocessor"]

    @property
    def max_detections(self) -> int | None:
        """The length of an output that is a top-k list by definition, as region proposals are; otherwise None."""
        return self.postprocessor_config["keep"] if self.config["model"].get("proposals") else None
