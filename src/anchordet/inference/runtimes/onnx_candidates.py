"""Expose the post-processor's inputs as two more outputs of an exported graph, for `overflow`.

The file keeps its three documented outputs: the two are appended in memory, so files of any release get them.
This uses protobuf, which ONNX Runtime depends on, since running a file must not need the `onnx` package.
"""

from functools import cache
from typing import Any

from google.protobuf import descriptor_pb2, message_factory, text_format

# The fields of onnx.proto that are used here, by their numbers there.
SCHEMA = """
name: "onnx_subset.proto"
message_type { name: "Model" field { name: "graph" number: 7 type: TYPE_MESSAGE type_name: "Graph" } }
message_type {
  name: "Graph"
  field { name: "node" number: 1 label: LABEL_REPEATED type: TYPE_MESSAGE type_name: "Node" }
  field { name: "output" number: 12 label: LABEL_REPEATED type: TYPE_MESSAGE type_name: "ValueInfo" }
}
message_type {
  name: "Node"
  field { name: "input" number: 1 label: LABEL_REPEATED type: TYPE_STRING }
  field { name: "output" number: 2 label: LABEL_REPEATED type: TYPE_STRING }
  field { name: "op_type" number: 4 type: TYPE_STRING }
}
message_type { name: "ValueInfo" field { name: "name" number: 1 type: TYPE_STRING } }
"""
# The operators on the path of first inputs between the shortlist's padding and NMS.
SHORTLIST_OPERATORS = {"Cast", "Clip", "Gather", "Identity", "Mul", "Reshape"}


def add_candidate_outputs(model: bytes) -> bytes:
    """Return `model` with (N, A, 4) boxes and (N, A, C) scores after its outputs; unchanged if it has no NMS."""
    nodes = _build_model_class().FromString(model).graph.node
    producers = {name: node for node in nodes for name in node.output}
    nms = next((node for node in reversed(nodes) if node.op_type == "NonMaxSuppression"), None)
    if nms is None or (transpose := producers[nms.input[1]]).op_type != "Transpose":
        return model
    names = [nms.input[0], transpose.input[0]]
    if all(unpadded := [_find_unpadded(name, producers) for name in names]):
        names = unpadded
    # Parsing concatenated messages merges them, so this appends to `graph.output`.
    return model + _build_model_class()(graph={"output": [{"name": name} for name in names]}).SerializeToString()


def _find_unpadded(name: str, producers: dict[str, Any]) -> str:
    """Return the tensor that the shortlist `name` was selected from, or "" if the graph has no shortlist."""
    while (node := producers.get(name)) and node.op_type in SHORTLIST_OPERATORS:
        name = node.input[0]
    return node.input[0] if node and node.op_type == "Pad" else ""


@cache
def _build_model_class() -> Any:
    return message_factory.GetMessages([text_format.Parse(SCHEMA, descriptor_pb2.FileDescriptorProto())])["Model"]
