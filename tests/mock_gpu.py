"""A pretend CUDA device, so that the GPU branches run on a CPU, with real values.

Tensors are computed on the CPU. A mark on their storage says which GPU they stand for, and Python
sees that mark as their device. It raises where CUDA would (mixed devices, `.numpy()`, a CPU
generator) and counts the waits for the device. It cannot see CUDA's kernels, its autocast lists,
NCCL, pinned memory or torch.compile.
"""

import sys
from collections import Counter
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
from lightning.pytorch.accelerators import CUDAAccelerator
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from anchordet.data.transforms.augmentation import _get_colour_constants

READ_VALUES = {"item", "tolist", "equal", "__bool__", "__int__", "__float__", "__index__"}
SHAPED_BY_VALUES = {"nonzero", "masked_select", "unique", "nms"}
TAKE_MIXED_DEVICES = {"copy_", "__set__", "_has_compatible_shallow_copy_type", "view_as", "expand_as"}
_marks = {}  # not attributes of the storages, which the garbage collector of torch 2.9 may clear


def get_gpu_index(tensor):
    """Its GPU's number, or None on the CPU."""
    with torch._C.DisableTorchFunction():
        return _marks.get(StorageWeakRef(tensor.untyped_storage()))


def find_tensors(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def mark_device(value, gpu):
    for tensor in find_tensors(value):
        _marks[StorageWeakRef(tensor.untyped_storage())] = gpu
    return value


class MockGpu(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.current = 0
        self.waits = Counter()  # by the file and line that caused them

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "").removesuffix(".default")
        field = getattr(func.__self__, "__name__", "") if name == "__get__" else ""
        if field in ("device", "is_cpu", "is_cuda") and (gpu := get_gpu_index(args[0])) is not None:
            return {"device": torch.device("cuda", gpu), "is_cpu": False, "is_cuda": True}[field]
        if name in ("cpu", "cuda"):
            return self._move_tensor(args[0], self.get_device_index(args[1] if args[1:] else name))
        if name == "to":
            return self._convert_tensor(*args, **kwargs)
        if name in ("device", "_parse_to") or name in TAKE_MIXED_DEVICES:
            return func(*args, **kwargs)

        gpu = self._find_common_gpu(name, args, kwargs)
        if kwargs.get("device") is not None and (gpu := self.get_device_index(kwargs["device"])) is not None:
            kwargs["device"] = "cpu"
            if name in ("tensor", "as_tensor"):
                self._record_sync("copy")
        if gpu is None:
            return func(*args, **kwargs)
        if name in ("numpy", "__array__") or kwargs.get("generator") is not None:
            raise TypeError(f"{name} needs a CPU tensor")
        if name in READ_VALUES | SHAPED_BY_VALUES:
            self._record_sync(name)
        if isinstance(func, torch._ops.OpOverload) and func.namespace == "anchordet":
            with self:  # also watch what our own operators do inside
                return torch._library.custom_ops.OPDEFS[func._schema.name]._init_fn(*args, **kwargs)
        return mark_device(func(*args, **kwargs), gpu)

    def get_device_index(self, device):
        device = torch.device(device)
        return None if device.type != "cuda" else self.current if device.index is None else device.index

    def _find_common_gpu(self, name, args, kwargs):
        # A scalar on the CPU may join any operation.
        places = {get_gpu_index(x) for x in find_tensors(args, kwargs) if x.ndim or get_gpu_index(x) is not None}
        if name in ("__getitem__", "__setitem__") and get_gpu_index(args[0]) is not None:
            if None in places or any(index.dtype == torch.bool for index in find_tensors(args[1])):
                self._record_sync("index")
        elif len(places) > 1:
            raise RuntimeError(f"Expected all tensors to be on the same device in {name}: {places}")
        return next(iter(places - {None}), None)

    def _convert_tensor(self, tensor, *args, copy=False, **kwargs):
        device, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
        like = args[0] if args and isinstance(args[0], Tensor) else None if device else tensor
        gpu = self.get_device_index(device) if like is None else get_gpu_index(like)
        return self._move_tensor(tensor, gpu, dtype, non_blocking, copy, layout)

    def _move_tensor(self, tensor, gpu, dtype=None, non_blocking=False, copy=False, layout=None):
        moved = gpu != get_gpu_index(tensor)
        if moved and (gpu is None or not non_blocking):
            self._record_sync("copy")
        layout = layout or torch.preserve_format
        return mark_device(tensor.to(dtype or tensor.dtype, copy=moved or copy, memory_format=layout), gpu)

    def _record_sync(self, cause):
        frame = sys._getframe()
        while (file := frame.f_code.co_filename) == __file__ or ("/torch/" in file and "grad_scaler" not in file):
            frame = frame.f_back
        self.waits[f"{file}:{frame.f_lineno} {cause}"] += 1


@contextmanager
def mock_gpus(count=1, bf16=True):
    mode, start_autocast = MockGpu(), torch.autocast.__init__
    group, start_processes = torch._C._group_tensors_by_device_and_dtype, torch.distributed.init_process_group

    def autocast_on_cpu(self, device_type, *args, **kwargs):
        start_autocast(self, "cpu" if device_type == "cuda" else device_type, *args, **kwargs)

    def group_by_mark(*args):  # the original is C++, which sees the true device
        return {(lists[0][0].device, dtype): (lists, rows) for (_, dtype), (lists, rows) in group(*args).items()}

    def do_nothing(*_, **__):
        return None

    patches = {
        "anchordet.system.devices.count_cuda_devices": lambda: count,
        "lightning.pytorch.accelerators.cuda._check_cuda_matmul_precision": do_nothing,
        "lightning.pytorch.strategies.DDPStrategy.determine_ddp_device_ids": do_nothing,
        "torch._C._cuda_clearCublasWorkspaces": do_nothing,
        "torch._C._group_tensors_by_device_and_dtype": group_by_mark,
        "torch.accelerator.current_accelerator": do_nothing,
        "torch.autocast.__init__": autocast_on_cpu,
        "torch.cuda._lazy_init": do_nothing,
        "torch.cuda.amp.common.amp_definitely_not_available": lambda: False,
        "torch.cuda.device_count": lambda: count,
        "torch.cuda.get_device_capability": lambda *_: (8, 0) if bf16 else (7, 5),
        "torch.cuda.get_rng_state": do_nothing,
        "torch.cuda.is_bf16_supported": lambda **_: bf16,
        "torch.cuda.is_current_stream_capturing": lambda: False,
        "torch.cuda.manual_seed": do_nothing,
        "torch.cuda.mem_get_info": lambda _: (1 << 30, 1 << 30),
        "torch.cuda.memory_allocated": lambda _: 0,
        "torch.cuda.memory_reserved": lambda _: 0,
        "torch.cuda.set_device": lambda device: setattr(mode, "current", mode.get_device_index(device)),
        "torch.cuda.set_rng_state": do_nothing,
        "torch.distributed.init_process_group": lambda _, device_id=None, **keys: start_processes("gloo", **keys),
    }
    with ExitStack() as stack:
        for target, value in patches.items():
            stack.enter_context(mock.patch(target, value, create=True))
        stack.enter_context(mock.patch.object(CUDAAccelerator, "is_available", lambda *_: True))
        stack.callback(_marks.clear)
        stack.callback(_get_colour_constants.cache_clear)
        yield stack.enter_context(mode)
