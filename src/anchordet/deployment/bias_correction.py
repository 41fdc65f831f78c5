"""Correct each bias for the shift in mean output that quantising its kernel causes (Nagel et al., 2019)."""

from collections import Counter
from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anchordet.inference.runtimes.sessions import open_session, wrap_session
from anchordet.system.errors import import_optional


def correct_biases(float_model: Any, quantised_model: Any, inputs: Sequence[NDArray[Any]]) -> None:
    """Modify `quantised_model` in place, using the channel means of `float_model` on `inputs`."""
    arrays = import_optional("onnx", "onnx").numpy_helper
    # A quantised weight is made by a DequantizeLinear node, from integers and a scale for each output channel.
    initializers = {weight.name: weight for weight in quantised_model.graph.initializer}
    quantised_weights = {
        node.output[0]: (initializers[node.input[0]], arrays.to_array(initializers[node.input[1]]))
        for node in quantised_model.graph.node
        if node.op_type == "DequantizeLinear" and node.input[0] in initializers
    }
    quantised_nodes = {
        node.name: node
        for node in quantised_model.graph.node
        if node.op_type == "Conv" and node.input[-1] in quantised_weights
    }
    kernels = {weight.name: weight for weight in float_model.graph.initializer}
    # Equal biases share one initializer, which cannot be corrected for one node alone.
    use_counts = Counter(name for node in float_model.graph.node for name in node.input)
    float_nodes = [node for node in float_model.graph.node if node.name in quantised_nodes and len(node.input) == 3]
    float_nodes = [node for node in float_nodes if use_counts[node.input[2]] == 1]
    means = _compute_channel_means(float_model, sorted({node.input[0] for node in float_nodes}), inputs)
    for node in float_nodes:
        (kernel, kernel_scale), (bias, bias_scale) = (
            quantised_weights[name] for name in quantised_nodes[node.name].input[1:]
        )
        error = arrays.to_array(kernel) * kernel_scale.reshape(-1, 1, 1, 1) - arrays.to_array(kernels[node.input[1]])
        by_group = means[node.input[0]].reshape(-1, error.shape[1])  # each group of outputs reads its own inputs
        shift = (error.sum((2, 3)) * by_group.repeat(len(error) // len(by_group), 0)).sum(1)
        corrected = (arrays.to_array(bias) - (shift / bias_scale).round()).clip(-(2**31), 2**31 - 1)
        bias.CopyFrom(arrays.from_array(corrected.astype(np.int32), bias.name))


def _compute_channel_means(model: Any, maps: list[str], inputs: Sequence[NDArray[Any]]) -> dict[str, NDArray[Any]]:
    if not maps:
        return {}
    helper = import_optional("onnx", "onnx").helper
    model = deepcopy(model)
    del model.graph.output[:]
    for name in maps:
        model.graph.node.append(helper.make_node("GlobalAveragePool", [name], [f"{name}.mean"]))
        model.graph.output.append(helper.make_empty_tensor_value_info(f"{name}.mean"))
    run = wrap_session(open_session(model.SerializeToString())).run
    return {name: np.mean(means, 0) for name, *means in zip(maps, *map(run, inputs), strict=True)}
