"""Time cases in interleaved rounds. Each case has its own process, which isolates its peak memory."""

import multiprocessing
import os
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from multiprocessing.connection import Connection

import torch

from benchmarks.setting import Setting

Round = Callable[[], float]  # runs the workload once, and returns its throughput
Case = Callable[[Setting], Round]

# Linux counts a parent's peak memory towards its child's, so a minimal intermediate process starts the command.
_MEASURE_SCRIPT = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run([sys.executable, "-m", *sys.argv[1:]], stdout=subprocess.DEVNULL, check=True)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1e6)
"""
_command_peaks: list[float] = []


def create_timed_round(workload: Callable[[], object], item_count: float) -> Round:
    """Return a round that calls `workload`, which processes `item_count` items."""

    def run_round() -> float:
        start = time.perf_counter()
        workload()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return item_count / (time.perf_counter() - start)

    return run_round


def run_command(module: str, *arguments: object) -> tuple[float, float]:
    """Run `python -m module` with `arguments`. Return its wall time in seconds and its peak memory in GB."""
    command = [sys.executable, "-c", _MEASURE_SCRIPT, module, *map(str, arguments)]
    seconds, memory = map(float, subprocess.check_output(command).split())
    _command_peaks.append(memory)
    return seconds, memory


def _serve_rounds(prepare: Case, setting: Setting, warm_up: bool, pipe: Connection) -> None:
    with open(os.devnull, "w") as devnull, redirect_stdout(devnull), suppress(EOFError):
        run_round = prepare(setting)
        pipe.send(warm_up and run_round())
        while pipe.recv():
            pipe.send(run_round())
        # If the case ran a command, report that child's peak memory, which excludes the preparation.
        pipe.send(max(_command_peaks, default=resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6))


def run_benchmark(cases: dict[str, Case], setting: Setting, warm_up: bool = True) -> None:
    """Print each case's median throughput, range and peak memory, and the first case's throughput over it."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["benchmarks.registry"])
    pipes = {}
    throughputs = {name: [] for name in cases}
    try:
        for name, prepare in cases.items():
            pipes[name], child_pipe = context.Pipe()
            context.Process(target=_serve_rounds, args=(prepare, setting, warm_up, child_pipe)).start()
            child_pipe.close()
            pipes[name].recv()
        for _ in range(setting.config.rounds):
            for name, pipe in pipes.items():
                pipe.send(True)
                throughputs[name].append(pipe.recv())
        reference = statistics.median(next(iter(throughputs.values())))
        for name, pipe in pipes.items():
            pipe.send(False)
            median = statistics.median(throughputs[name])
            span = f"({min(throughputs[name]):.4g} to {max(throughputs[name]):.4g})"
            print(f"  {name:<28}{median:>9.4g} {span:<22}{pipe.recv():5.1f} GB {reference / median:7.2f}x")
    finally:
        for pipe in pipes.values():
            pipe.close()
