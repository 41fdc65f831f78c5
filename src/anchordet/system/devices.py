"""Hardware detection. No other module that uses torch names a GPU device type."""

import os
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch

from anchordet.system.errors import UserError, make_choice_error


class Hardware(NamedTuple):
    kind: str  # torch's name for the device type
    devices: int = 1  # on each node
    nodes: int = 1

    @property
    def is_gpu(self) -> bool:
        return self.kind != "cpu"

    @property
    def world_size(self) -> int:
        return self.devices * self.nodes

    @property
    def precision(self) -> str:
        """Mixed precision only with hardware support: emulation is slower than float32."""
        if self.kind == "cuda":
            return "bf16-mixed" if torch.cuda.is_bf16_supported(including_emulation=False) else "16-mixed"
        return "bf16-mixed" if self.kind == "cpu" and has_cpu_feature("avx512_bf16") else "32-true"

    @property
    def can_compile(self) -> bool:
        """`torch.compile` for a GPU needs Triton, a C compiler and compute capability 7.0 (Volta)."""
        has_toolchain = find_spec("triton") and shutil.which("cc")
        return bool(self.kind == "cuda" and has_toolchain and torch.cuda.get_device_capability() >= (7, 0))

    @property
    def flops_per_second(self) -> float:
        """Estimated matmul throughput of one process. A measurement would make the config non-deterministic."""
        thread_count = max(1, min(torch.get_num_threads(), 8) // self.devices)
        return 10e12 if self.is_gpu else thread_count * (170e9 if has_cpu_feature("avx512_bf16") else 70e9)

    @property
    def pins_memory(self) -> bool:
        return self.kind == "cuda"

    @property
    def backend(self) -> str:
        """The torch.distributed backend. Windows has no NCCL."""
        return "nccl" if self.kind == "cuda" and torch.distributed.is_nccl_available() else "gloo"

    @property
    def worker_count(self) -> int:
        """The number of DataLoader workers for each device."""
        core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        return max(1, min(16, core_count // self.devices - 1))


def count_cuda_devices() -> int:
    """Return the number of usable GPUs. With an old driver, `device_count` includes unusable ones."""
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def find_hardware(accelerator: str = "auto", devices: Any = 1, nodes: int = 1) -> Hardware:
    """Resolve Lightning's `accelerator`, `devices` and `num_nodes`. Raise UserError if a device is missing."""
    gpu_counts = {"cuda": count_cuda_devices(), "mps": int(torch.backends.mps.is_available())}
    if accelerator not in (choices := ("auto", "cpu", "gpu", *gpu_counts)):
        raise make_choice_error("accelerator", accelerator, choices)
    kind = accelerator
    if accelerator in ("auto", "gpu"):
        kind = next(filter(gpu_counts.get, gpu_counts), "cpu" if accelerator == "auto" else "cuda")
    if devices in ("auto", -1):
        devices = gpu_counts.get(kind) or 1
    required_count = devices if isinstance(devices, int) else max(devices) + 1
    if required_count > gpu_counts.get(kind, required_count):
        raise UserError(
            f"trainer={accelerator} devices={devices} needs {required_count} {kind.upper()} GPU(s), "
            f"and there are {gpu_counts[kind]}."
        )
    return Hardware(kind, devices if isinstance(devices, int) else len(devices), nodes)


def find_device(name: str) -> torch.device:
    """Resolve `name`: auto, cpu, gpu, mps, or a GPU with its index, such as gpu:1."""
    kind, _, index = name.partition(":")
    if index and not index.isdecimal():
        raise UserError(f"device must be auto, cpu, gpu, mps or gpu:INDEX, not '{name}'.")
    hardware = find_hardware(kind, [int(index)] if index else 1)
    return torch.device(hardware.kind, int(index)) if index and hardware.is_gpu else torch.device(hardware.kind)


def get_free_memory(device: torch.device) -> int:
    """Return the allocatable bytes of a CUDA `device`, including torch's unused cache; 0 for other devices."""
    if device.type != "cuda":
        return 0
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def has_cpu_feature(feature: str) -> bool:
    """Query torch's private check for `feature`, such as avx512_bf16. A missing check counts as False."""
    return getattr(torch.cpu, f"_is_{feature}_supported", bool)()


def use_inference_precision(device: torch.device) -> AbstractContextManager[object]:
    """Autocast to float16 on CUDA. A CPU uses float32, so that its boxes match ONNX's at any batch size."""
    return torch.autocast(device.type, torch.float16, enabled=device.type == "cuda")


def is_eager_cpu(tensor: torch.Tensor) -> bool:
    """Return whether `tensor` is on the CPU and not being compiled, so that reading its values needs no sync."""
    return tensor.is_cpu and not torch.compiler.is_compiling()


@contextmanager
def use_seed(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed the generators of the CPU and of `device` with `seed`, and restore their states on exit."""
    gpus = [device] if device and device.type != "cpu" else []
    with torch.random.fork_rng(gpus, device_type=gpus[0].type if gpus else "cpu"):
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            torch.get_device_module(gpu).manual_seed(seed)
        yield


@contextmanager
def disable_autotuning() -> Iterator[None]:
    """Disable cuDNN's benchmark, which runs for every new input shape and is a net loss where shapes vary."""
    with restore_backend_flags():
        torch.backends.cudnn.benchmark = False
        yield


@contextmanager
def restore_backend_flags() -> Iterator[None]:
    """Restore the process-wide cuDNN benchmark and determinism flags, which Lightning's Trainer changes."""
    benchmark = torch.backends.cudnn.benchmark
    deterministic = torch.get_deterministic_debug_mode()
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = benchmark
        if torch.get_deterministic_debug_mode() != deterministic:
            torch.set_deterministic_debug_mode(deterministic)
