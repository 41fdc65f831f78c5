"""Fast paths for a CPU. With ANCHORDET_CPU_KERNELS=0 in the environment, torch's own layers run instead."""

import os

from torch import Tensor

from anchordet.system.devices import is_eager_cpu


def can_use_cpu_kernels(input: Tensor) -> bool:
    return is_eager_cpu(input) and os.environ.get("ANCHORDET_CPU_KERNELS", "1").lower() not in ("0", "false")
