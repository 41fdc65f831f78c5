"""Run a function in one process for each device."""

import multiprocessing
import os
import pickle
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.multiprocessing import ProcessExitedException, ProcessRaisedException

from anchordet.system.console import suppress_library_logs
from anchordet.system.devices import Hardware, find_hardware
from anchordet.system.errors import UserError
from anchordet.system.memory import keep_freed_memory


def detect_external_launcher() -> tuple[int, int] | None:
    """Return (processes per node, node count) if torchrun or SLURM's srun started this process, otherwise None."""
    if "LOCAL_WORLD_SIZE" in os.environ:
        device_count = int(os.environ["LOCAL_WORLD_SIZE"])
        return device_count, int(os.environ["WORLD_SIZE"]) // device_count
    task_count, node_count = (int(os.environ.get(name, 1)) for name in ("SLURM_STEP_NUM_TASKS", "SLURM_NNODES"))
    return (task_count // node_count, node_count) if task_count > 1 else None


def find_job_hardware(accelerator: str, devices: Any, node_count: int) -> Hardware:
    """Like `find_hardware`, but an external launcher's process and node counts override the arguments."""
    device_count, node_count = detect_external_launcher() or (devices, node_count)
    return find_hardware(accelerator, devices if isinstance(devices, list) else device_count, node_count)


def launch_processes[T](
    function: Callable[..., T], arguments: tuple[Any, ...], device_count: int, node_count: int = 1
) -> list[T]:
    """Call `function(*arguments)` in `device_count` processes, and return this node's results by local rank.

    The processes get torchrun's environment variables, and all terminate if one fails. Lightning's launchers either
    re-run the command line, which breaks sweeps and notebooks, or kill their processes on Ctrl-C before those save.
    """
    if device_count * node_count == 1 or detect_external_launcher():
        return [function(*arguments)]
    environment = {
        "WORLD_SIZE": str(device_count * node_count),
        "LOCAL_WORLD_SIZE": str(device_count),
        "TORCHELASTIC_RUN_ID": "none",
    }
    if node_count == 1:
        with socket.create_server(("127.0.0.1", 0)) as server:
            environment |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(server.getsockname()[1]), "NODE_RANK": "0"}
    elif not {"MASTER_ADDR", "MASTER_PORT", "NODE_RANK"} <= os.environ.keys():
        raise UserError("Several nodes need torchrun, srun, or MASTER_ADDR, MASTER_PORT and NODE_RANK set on each.")

    with tempfile.TemporaryDirectory() as directory:
        stop_semaphore = multiprocessing.get_context("spawn").Semaphore(0)
        Path(directory, "task").write_bytes(pickle.dumps((function, arguments)))
        process_arguments = directory, environment, device_count, stop_semaphore
        context = torch.multiprocessing.spawn(_run_process, process_arguments, device_count, join=False)
        try:
            with suppress_library_logs("torch.multiprocessing.spawn", warning_module="torch"):
                _join_processes(context, stop_semaphore)
        except (ProcessExitedException, ProcessRaisedException) as error:
            errors = (pickle.loads(path.read_bytes()) for path in sorted(Path(directory).glob("error-*")))
            message = f"The job ended because {error}. A training run can be continued with resume="
            raise next(errors, UserError(message)) from None
        return [pickle.loads(Path(directory, f"result-{rank}").read_bytes()) for rank in range(device_count)]


def _join_processes(context: Any, stop_semaphore: Any) -> None:
    while True:
        try:
            if context.join(grace_period=5):
                return
        except KeyboardInterrupt:
            for _ in context.pids():
                stop_semaphore.release()  # on Windows, os.kill would terminate the process before it saves


def _relay_stop_signal(stop_semaphore: Any) -> None:
    stop_semaphore.acquire()
    signal.raise_signal(signal.SIGTERM)


def _run_process(
    local_rank: int, directory: str, environment: dict[str, str], device_count: int, stop_semaphore: Any
) -> None:
    os.environ.update(environment)
    node_rank = int(os.environ["NODE_RANK"])
    rank = node_rank * device_count + local_rank
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(local_rank), GROUP_RANK=str(node_rank))
    torch.set_num_threads(max(1, torch.get_num_threads() // device_count))
    keep_freed_memory()
    threading.Thread(target=_relay_stop_signal, args=(stop_semaphore,), daemon=True).start()
    try:
        function, arguments = pickle.loads(Path(directory, "task").read_bytes())
        Path(directory, f"result-{local_rank}").write_bytes(pickle.dumps(function(*arguments)))
    except (UserError, OSError, KeyboardInterrupt) as error:
        Path(directory, f"error-{local_rank}").write_bytes(pickle.dumps(error))
        sys.exit(1)
