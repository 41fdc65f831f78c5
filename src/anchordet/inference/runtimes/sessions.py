"""Runtimes for an ONNX graph: ONNX Runtime on a GPU or the CPU, or OpenVINO where that is faster."""

import os
import warnings
from collections.abc import Callable, Sequence
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from threading import Lock
from typing import Any, NamedTuple

from numpy.typing import NDArray

from anchordet.system.errors import UserError, import_optional, make_choice_error
from anchordet.system.timing import measure_latencies

RUNTIMES = ("auto", "onnxruntime", "openvino")
CPU_PROVIDER, CUDA, COREML_PROVIDER = "CPUExecutionProvider", "CUDAExecutionProvider", "CoreMLExecutionProvider"
# TensorRT's provider is left out, since it builds an engine for minutes at each new shape.
GPU_PROVIDERS = (CUDA, "MIGraphXExecutionProvider", "ROCMExecutionProvider", "DmlExecutionProvider")
# Every Mac has Core ML's provider, which may compute in float16, so `auto` does not select it.
PROVIDERS = {
    "auto": GPU_PROVIDERS,
    "cpu": (),
    "gpu": (*GPU_PROVIDERS, COREML_PROVIDER),
    "cuda": GPU_PROVIDERS,
    "mps": (COREML_PROVIDER,),
}
MIN_SPEEDUP = 1.1  # a smaller one may be noise, and the choice would change from one start to the next
BENCHMARK_SECONDS = 0.3


class Runtime(NamedTuple):
    name: str
    run: Callable[..., Sequence[NDArray[Any]]]  # from the graph's inputs to its outputs


class _RequiredProviders(list[Any]):
    """Providers whose first the user requested, so that a fallback to the CPU is an error."""


def select_providers(device: str) -> list[Any]:
    """Return ONNX Runtime's execution providers for `device`, in order of preference."""
    kind, _, device_index = device.partition(":")
    if kind not in PROVIDERS or (device_index and not device_index.isdecimal()):
        raise UserError(f"A device is auto, cpu, gpu, mps or gpu:NUMBER, not '{device}'.")
    available = import_optional("onnxruntime", "onnx").get_available_providers()
    if gpu := next((name for name in PROVIDERS[kind] if name in available), None):
        providers = [(gpu, {} if gpu == COREML_PROVIDER else {"device_id": int(device_index or 0)}), CPU_PROVIDER]
        return providers if kind == "auto" else _RequiredProviders(providers)
    if kind not in ("auto", "cpu"):
        raise UserError(
            f"The device '{device}' was requested, but this ONNX Runtime has no provider for it. "
            "For CUDA, install onnxruntime-gpu in place of onnxruntime; or choose the device cpu or auto."
        )
    return [CPU_PROVIDER]


def open_session(model: Path | bytes, providers: Sequence[Any] = (CPU_PROVIDER,)) -> Any:
    onnxruntime = import_optional("onnxruntime", "onnx")
    if os.environ.get("ORT_DISABLE_TELEMETRY") != "0":  # the variable comes too late if the caller imported it first
        onnxruntime.disable_telemetry_events()
    gpu = None if providers[0] == CPU_PROVIDER else providers[0][0]
    if gpu == CUDA:
        onnxruntime.preload_dlls()  # the CUDA and cuDNN of NVIDIA's wheels are not on the loader's path
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, _get_thread_count()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # idle threads must not delay decoding
    session = onnxruntime.InferenceSession(model, options, list(providers))

    is_required = isinstance(providers, _RequiredProviders)
    if gpu and gpu not in session.get_providers():
        problem = f"ONNX Runtime's {gpu} failed to load. Check the GPU's number, its driver and its libraries"
        if is_required:
            raise UserError(f"{problem}, or choose the device cpu.")
        warnings.warn(f"{problem}. The CPU is used.", stacklevel=2)
    if is_required:
        session.disable_fallback()  # or an error in run() would move the session to the CPU
    return session


def wrap_session(session: Any) -> Runtime:
    names, provider = [port.name for port in session.get_inputs()], session.get_providers()[0]
    return Runtime(
        "onnxruntime" if provider == CPU_PROVIDER else f"onnxruntime {provider.removesuffix('ExecutionProvider')}",
        lambda *inputs: session.run(None, dict(zip(names, inputs, strict=True))),
    )


def create_openvino_runtime(model: Path | bytes) -> Runtime:
    # By default it computes in bfloat16 where supported, which changes the boxes.
    settings = {
        "INFERENCE_PRECISION_HINT": "f32",
        "INFERENCE_NUM_THREADS": _get_thread_count(),
        "ENABLE_CPU_PINNING": False,
    }
    try:
        core = _get_openvino_core()
        request, lock = core.compile_model(core.read_model(model), "CPU", settings).create_infer_request(), Lock()
    except RuntimeError as error:
        raise UserError(f"OpenVINO cannot run this ONNX file: {' '.join(str(error).split())}") from error

    def run_request(*inputs: NDArray[Any]) -> Sequence[NDArray[Any]]:
        with lock:  # a request serves one thread at a time
            return request.infer(list(inputs)).to_tuple()

    return Runtime("openvino", run_request)


def has_openvino() -> bool:
    return find_spec("openvino") is not None


def select_runtime(requested: str, model: Path | bytes, session: Any, example: NDArray[Any]) -> Runtime:
    """With `auto` on a CPU, time an installed OpenVINO against `session` on `example`, and return the faster."""
    if requested not in RUNTIMES:
        raise make_choice_error("runtime", requested, RUNTIMES)
    if requested == "openvino":
        return create_openvino_runtime(model)
    default = wrap_session(session)
    if requested == "onnxruntime" or session.get_providers()[0] != CPU_PROVIDER or not has_openvino():
        return default
    try:
        openvino = create_openvino_runtime(model)
        default_seconds, openvino_seconds = measure_latencies(
            [partial(runtime.run, example) for runtime in (default, openvino)], BENCHMARK_SECONDS
        )
    except (UserError, RuntimeError):  # it lacks an operator, or its install is broken
        return default
    return openvino if openvino_seconds * MIN_SPEEDUP < default_seconds else default


def _get_thread_count() -> int:
    """Return the limit from OMP_NUM_THREADS or the CPU affinity, as torch does. 0 means all cores."""
    if (requested := os.environ.get("OMP_NUM_THREADS", "")).isdecimal():
        return int(requested)
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 0
    return allowed if allowed < (os.cpu_count() or 0) else 0


@cache
def _get_openvino_core() -> Any:
    """One per process: each replaces the signal stack, and SIGINT crashes after two are freed out of order."""
    return import_optional("openvino", "openvino").Core()
