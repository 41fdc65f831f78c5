"""Latency measurement."""

import time
from collections.abc import Callable, Sequence
from statistics import median
from timeit import timeit

MIN_ROUNDS, MAX_ROUNDS = 3, 25


def measure_latencies(
    calls: Sequence[Callable[[], object]], budget_seconds: float, clock: Callable[[], float] = time.perf_counter
) -> list[float]:
    """Return the median duration of each of `calls`, in seconds of `clock`, excluding one warm-up round.

    The calls are interleaved, so that background load affects them equally. After `MIN_ROUNDS`, no round starts
    later than `budget_seconds` from the start.
    """
    rounds: list[list[float]] = []
    deadline = time.perf_counter() + budget_seconds
    while len(rounds) <= MIN_ROUNDS or (len(rounds) <= MAX_ROUNDS and time.perf_counter() < deadline):
        rounds.append([timeit(call, timer=clock, number=1) for call in calls])
    return [median(durations) for durations in zip(*rounds[1:], strict=True)]
