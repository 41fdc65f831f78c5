"""Eight-bit weights and activations for the backbone and the neck, which do nearly all the computation."""

import tempfile
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anchordet.deployment.bias_correction import correct_biases
from anchordet.deployment.onnx_export import INPUT_NAME
from anchordet.system.console import suppress_library_logs
from anchordet.system.errors import import_optional

# These run in eight bits between convolutions, so that a map is not converted back and forth.
PASS_THROUGH_OPERATORS = ("Relu", "MaxPool", "Resize", "Add")


def quantise_model(model: Any, inputs: Sequence[NDArray[Any]], neck_prefix: str, head_prefix: str) -> Any:
    """Return a quantised copy of `model`. `inputs` are calibration images in the graph's input format.

    The neck and the head start at the start_names node that reads a weight whose name has their prefix.
    """
    model = _pad_input_channels(model)

    def list_nodes_before(*prefixes: str) -> list[Any]:  # nodes are in execution order
        return list(takewhile(lambda node: not any(name.startswith(prefixes) for name in node.input), model.graph.node))

    backbone = list_nodes_before(neck_prefix, head_prefix)
    shapes = {weight.name: list(weight.dims) for weight in model.graph.initializer}
    dense_convolutions = {
        node.name for node in backbone if node.op_type == "Conv" and _is_dense_convolution(shapes.get(node.input[1]))
    }
    convolutions = _add_downstream_nodes(dense_convolutions, list_nodes_before(head_prefix))
    products = [node.name for node in backbone if node.op_type == "MatMul" and node.input[1] in shapes]
    with suppress_library_logs("", "onnxruntime.quantization.matmul_nbits_quantizer"):  # they log every node
        if convolutions:
            model = _quantise_statically(model, convolutions, inputs)
        return _quantise_blocks(model, products) if products else model


def _is_dense_convolution(weight_shape: list[int] | None) -> bool:
    """True unless the convolution is depthwise or a patch embedding."""
    return weight_shape is not None and weight_shape[1] > 1 and weight_shape[2] <= 3


def _pad_input_channels(model: Any) -> Any:
    """Add a fourth input channel with zero weights: ONNX Runtime's fast int8 convolution needs a multiple of 4.

    It is added before normalisation. Otherwise the runtime would normalise channels-last, which is ten times slower.
    """
    ir = import_optional("onnx_ir", "onnx")
    rewriter = import_optional("onnxscript.rewriter", "onnx")

    def match_pattern(op: Any, images: Any, mean: Any, std: Any, weight: Any, bias: Any) -> Any:
        return op.Conv(op.Div(op.Sub(images, mean), std), weight, bias, _outputs=["output"])

    def has_rgb_input(_: Any, mean: Any, std: Any, weight: Any, **__: Any) -> bool:
        known = all(value.const_value is not None for value in (mean, std, weight))
        return known and mean.shape == std.shape == [3, 1, 1] and _is_dense_convolution(list(weight.shape))

    def build_replacement(op: Any, images: Any, mean: Any, std: Any, weight: Any, bias: Any, output: Any) -> Any:
        def make_constant(name: str, values: NDArray[Any]) -> Any:
            return op.initializer(ir.tensor(values), f"{weight.name}.{name}")

        channels = np.array([0, 1, 2, 0])
        kernel = np.pad(weight.const_value.numpy() / std.const_value.numpy(), [(0, 0), (0, 1), (0, 0), (0, 0)])
        padded = op.Gather(images, make_constant("channels", channels), axis=1)
        centred = op.Sub(padded, make_constant("mean", mean.const_value.numpy()[channels]))
        return op.Conv(centred, make_constant("wider", kernel), bias, **output.producer().attributes)

    rule = rewriter.pattern.RewriteRule(match_pattern, build_replacement, has_rgb_input)
    copy = rewriter.rewrite(ir.from_proto(model), [rule])
    return ir.to_proto(import_optional("onnx_ir.passes.common", "onnx").NameFixPass()(copy).model)


def _add_downstream_nodes(start_names: set[str], nodes: list[Any]) -> list[str]:
    """Return `start_names` and the nodes whose inputs are then all quantised."""
    selected: list[str] = []
    quantised: set[str] = set()
    for node in nodes:
        maps = node.input[: 2 if node.op_type == "Add" else 1]
        if node.name in start_names or (
            node.op_type in ("Conv", *PASS_THROUGH_OPERATORS) and quantised.issuperset(maps)
        ):
            selected.append(node.name)
            quantised.update(node.output)
    return selected


def _quantise_statically(model: Any, nodes: list[str], inputs: Sequence[NDArray[Any]]) -> Any:
    """Calibrate one range for each activation of `nodes`."""
    onnx = import_optional("onnx", "onnx")
    tools = import_optional("onnxruntime.quantization", "onnx")
    feeds = ({INPUT_NAME: images} for images in inputs)
    with tempfile.TemporaryDirectory() as directory:
        onnx.save(model, source := Path(directory, "float.onnx"))
        tools.quantize_static(
            source,
            target := Path(directory, "int8.onnx"),
            SimpleNamespace(get_next=lambda: next(feeds, None)),
            op_types_to_quantize=["Conv", *PASS_THROUGH_OPERATORS],
            nodes_to_quantize=nodes,
            per_channel=True,
            reduce_range=True,  # full-range weights overflow on x86 processors without VNNI
            activation_type=tools.QuantType.QUInt8,
        )
        quantised = onnx.load(target)
    correct_biases(model, quantised, inputs)
    return quantised


def _quantise_blocks(model: Any, nodes: list[str]) -> Any:
    """Quantise `nodes` with a range for each block of values, since a transformer has activation outliers."""
    tools = import_optional("onnxruntime.quantization.matmul_nbits_quantizer", "onnx")
    excluded = [node.name for node in model.graph.node if node.name not in nodes]
    settings = tools.DefaultWeightOnlyQuantConfig(block_size=64, is_symmetric=True, accuracy_level=4, bits=8)
    quantiser = tools.MatMulNBitsQuantizer(model, bits=8, nodes_to_exclude=excluded, algo_config=settings)
    quantiser.process()
    return quantiser.model.model
