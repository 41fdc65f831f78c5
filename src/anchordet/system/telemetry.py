"""Import third-party runtimes with their telemetry off."""

import importlib
import os
import sys
from types import ModuleType


def import_without_telemetry(module: str) -> ModuleType:
    """Import and return `module`, disabling the telemetry of ONNX Runtime and OpenVINO first."""
    if module.startswith("onnx"):  # onnxscript and onnx_ir import onnxruntime lazily
        # ONNX Runtime reads this when it initialises, before its disable_telemetry_events() can be called.
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    if module.partition(".")[0] != "openvino" or "openvino_telemetry" in sys.modules:
        return importlib.import_module(module)
    # Importing OpenVINO sends a usage event, unless its telemetry package fails to import.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    try:
        return importlib.import_module(module)
    finally:
        del sys.modules["openvino_telemetry"]
