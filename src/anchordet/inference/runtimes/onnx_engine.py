"""Run an exported ONNX file. This needs only onnxruntime with its protobuf, numpy and Pillow."""

import json
from base64 import b64decode
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from anchordet.data.transforms.resizing import Resize
from anchordet.inference.runtimes.engine import Engine
from anchordet.inference.runtimes.sessions import (
    CPU_PROVIDER,
    open_session,
    select_providers,
    select_runtime,
    wrap_session,
)
from anchordet.inference.runtimes.sidecar import read_sidecar
from anchordet.inference.runtimes.static_graph import run_static_graph
from anchordet.system.errors import UserError

MAX_BENCHMARK_SIDE = 640  # pixels; a larger input takes longer to time, and selects the same runtime


def load_engine(path: Path, device: str, image_size: int | None, runtime: str) -> Engine:
    """The arguments are those of `Detector.load`."""
    providers = select_providers(device)
    if not path.is_file():
        raise UserError(f"{path} is not a file.")
    from anchordet.inference.runtimes.onnx_candidates import add_candidate_outputs  # protobuf comes with ONNX Runtime

    try:
        model = add_candidate_outputs(path.read_bytes())
        session = open_session(model, providers)
        metadata = session.get_modelmeta().custom_metadata_map
        classes, threshold, config = (json.loads(metadata[key]) for key in ("classes", "threshold", "config"))
        optional_keys = ("side_multiple", "model_id", "nms", "history")
        stride, model_id, nms, fingerprints = (json.loads(metadata.get(key, "null")) for key in optional_keys)
        # Files of formats 1 and 2 store neither `fast_decode`, which `sizes` implied, nor `intensity_range`.
        fast_decode = config["model"].get("fast_decode", bool(config["model"].get("sizes")))
        intensity = json.loads(metadata.get("intensity_range", '"bit_depth"'))
        resize = Resize(config["image_size"], stride is not None, stride or 1, fast_decode, intensity)
        postprocessor = wrap_session(open_session(b64decode(nms))) if nms else None
    except UserError:
        raise
    except Exception as error:  # ONNX Runtime's errors share no base class
        raise UserError(f"{path} is not a model from `anchordet export`, or it is damaged.") from error
    if image_size not in (None, resize.image_size) and (postprocessor or not resize.keep_aspect):
        raise UserError(f"{path} is fixed at image_size={resize.image_size}. Leave image_size out, or export again.")
    sidecar = read_sidecar(path, model_id)
    config["data"] = sidecar.get("data", config.get("data"))

    static_shape = None
    if postprocessor:
        *_, height, width = shape = session.get_inputs()[0].shape
        static_shape = height, width
        network = select_runtime(runtime, path, session, np.zeros(shape, np.float32))
        run: Any = partial(run_static_graph, network, postprocessor, static_shape)
    else:
        example_resize = (
            resize._replace(image_size=min(resize.image_size, MAX_BENCHMARK_SIDE)) if resize.keep_aspect else resize
        )
        network = select_runtime(runtime, model, session, np.zeros((1, *example_resize.get_shape(4, 3), 3), np.uint8))
        run = network.run
    batch_size = 2 if session.get_providers()[0] == CPU_PROVIDER else 16
    fingerprints = sidecar.get("history") or fingerprints
    return Engine(
        run, resize, classes, threshold, config, fingerprints, batch_size, network.name, static_shape=static_shape
    )
