"""A checkpoint's network as an ONNX graph, from pixels to detections."""

import json
from base64 import b64encode
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from anchordet.checkpoints.format import Checkpoint
from anchordet.checkpoints.sharing import get_shareable_fingerprints
from anchordet.data.transforms.resizing import Resize, Shape
from anchordet.inference.scale_selection import disable_pixel_scale
from anchordet.models import DetectionNetwork
from anchordet.system.console import suppress_library_logs
from anchordet.system.errors import UserError, import_optional

OPSET = 18
METADATA_CONFIG_KEYS = ("model", "backbone", "context", "image_size", "windows", "overlapping_classes", "label_map")
INPUT_NAME = "images"
CANDIDATE_NAMES = ["all_boxes", "all_scores"]
OUTPUT_NAMES = ["boxes", "scores", "labels"]
WEIGHT_PREFIX = "network."  # of the weights in a graph: their path from `_ExportWrapper`


class _ExportWrapper(nn.Module):
    """Wraps a function of `network` for the exporter, which takes a module and names weights by their path."""

    def __init__(self, network: DetectionNetwork, function: Callable[..., Sequence[Tensor]]) -> None:
        super().__init__()
        self.network = network
        self.function = function

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.function(*inputs))


def _translate_nms(boxes: Any, scores: Any, threshold: float, iou: float, keep: int) -> tuple[Any, Any]:
    """`anchordet.boxes.nms.apply_nms` in ONNX's operators."""
    op = import_optional("onnxscript", "onnx").opset18

    def make_int_constant(*values: int) -> Any:
        return op.Constant(value_ints=list(values))

    def make_float_constant(value: float) -> Any:
        return op.Constant(value_floats=[float(value)])

    by_class = op.Transpose(scores, perm=[0, 2, 1])
    selected = op.NonMaxSuppression(
        boxes, by_class, make_int_constant(keep), make_float_constant(iou), make_float_constant(threshold)
    )
    survivors = op.ScatterND(op.ConstantOfShape(op.Shape(by_class)), selected, op.GatherND(by_class, selected))
    flat = op.Flatten(op.Transpose(survivors, perm=[0, 2, 1]))
    # Padding lets a model with fewer than `keep` candidates give `keep` rows too.
    top_scores, indices = op.TopK(op.Pad(flat, make_int_constant(0, 0, 0, keep)), make_int_constant(keep))
    return top_scores, op.Mod(indices, op.Shape(flat, start=1))


def export_onnx(network: DetectionNetwork, resize: Resize, fp16: bool = False) -> Any:
    """Return a graph from (N, height, width, 3) uint8 images to detections. Modifies `network`."""
    dtype = _prepare_network(network, fp16)
    example = torch.zeros(2, *resize.get_shape(3, 2), 3, dtype=torch.uint8)  # a square would tie height to width
    dynamic_axes = {0: "batch", 1: "height", 2: "width"} if resize.keep_aspect else {0: "batch"}
    graph = _ExportWrapper(network, lambda pixels: network.predict(pixels.to(dtype).permute(0, 3, 1, 2)))
    return _trace_graph(graph, {INPUT_NAME: example}, OUTPUT_NAMES, dynamic_axes)


def export_static_onnx(network: DetectionNetwork, shape: Shape, fp16: bool = False) -> tuple[Any, Any]:
    """Return a graph from a (1, 3, *shape) float image to the candidates, and one from those to detections.

    The second is the network's own post-processor, so no runtime has to reimplement it. Modifies `network`.
    """
    if not network.IS_SINGLE_GRAPH:
        raise UserError("This model runs NMS between its two stages, so it has no graph without. Leave nms=false out.")
    example = torch.zeros(1, 3, *shape)
    with torch.no_grad():
        *_, anchors = network.eval().compute_outputs(network.extract_features(example), shape)
    dtype = _prepare_network(network, fp16)
    graph = _ExportWrapper(network, lambda images: network.compute_candidates(images.to(dtype), anchors=anchors))
    model = _trace_graph(graph, {INPUT_NAME: example}, CANDIDATE_NAMES)
    # The default size limits of constant folding would leave the anchors' centres and sizes to every run.
    model = import_optional("onnxscript.optimizer", "onnx").optimize(
        model, input_size_limit=1 << 24, output_size_limit=1 << 24
    )
    shapes = ([axis.dim_value for axis in output.type.tensor_type.shape.dim] for output in model.graph.output)
    candidates = dict(zip(CANDIDATE_NAMES, map(torch.zeros, shapes), strict=True))
    return model, _trace_graph(_ExportWrapper(network, network.postprocessor), candidates, OUTPUT_NAMES)


def _prepare_network(network: DetectionNetwork, fp16: bool) -> torch.dtype:
    """Convert `network` for tracing, and return its input's dtype."""
    network.prepare_for_inference().to(memory_format=torch.contiguous_format)
    if fp16:
        network.convert_to_float16()
    return torch.float16 if fp16 else torch.float32


def _trace_graph(
    graph: _ExportWrapper, inputs: dict[str, Tensor], outputs: list[str], dynamic_axes: dict[int, str] | None = None
) -> Any:
    """`dynamic_axes` names the axes of the one input that may have any length."""
    import_optional("onnxscript", "onnx")
    with suppress_library_logs("torch.onnx", "onnxscript", "onnx_ir"):
        program = torch.onnx.export(
            graph.eval(),
            tuple(inputs.values()),
            input_names=list(inputs),
            output_names=outputs,
            dynamic_shapes=((dynamic_axes,),) if dynamic_axes else None,
            opset_version=OPSET,
            custom_translation_table={torch.ops.anchordet.suppress.default: _translate_nms},
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    model = program.model_proto
    for item in (model.graph, *model.graph.node, *model.graph.value_info, *model.graph.initializer):
        del item.metadata_props[:]  # stack traces, with this machine's paths
    return model


def add_metadata(
    model: Any, checkpoint: Checkpoint, resize: Resize, model_id: str, nms: Any = None, image_size: int | None = None
) -> Any:
    """Store JSON values, without paths. `nms` is a static export's second graph; `image_size` is the user's."""
    config = checkpoint.config.model_dump() | {"image_size": resize.image_size}
    config = disable_pixel_scale(config) if image_size else config
    metadata = {
        "classes": checkpoint.classes,
        "threshold": checkpoint.threshold,
        "image_size": config["image_size"],
        "side_multiple": resize.stride if resize.keep_aspect else None,
        "config": {key: config[key] for key in METADATA_CONFIG_KEYS},
        "model_id": model_id,
        "history": get_shareable_fingerprints(checkpoint),
        "intensity_range": resize.intensity,
        "nms": b64encode(nms.SerializeToString()).decode() if nms else None,
    }
    import_optional("onnx", "onnx").helper.set_model_props(
        model, {key: json.dumps(value) for key, value in metadata.items()}
    )
    return model
