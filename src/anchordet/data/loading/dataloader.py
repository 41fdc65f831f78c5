"""DataLoaders of whole batches, whose workers survive a stop signal and a full /dev/shm."""

import os
import pickle
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from lightning_utilities import apply_to_collection
from torch import Generator, Tensor
from torch.utils.data import DataLoader, Dataset, DistributedSampler, get_worker_info

from anchordet.data.record import FileReadError
from anchordet.system.errors import UserError

SHUTDOWN_TIMEOUT_SECONDS = 60
# Python's default on Linux, forkserver, runs a script without a `__main__` guard again in each worker.
WORKER_START_METHOD = "fork" if sys.platform == "linux" else None


@dataclass
class _BatchDataset(Dataset[Any]):
    build_batch: Callable[[Any], Any]
    length: int

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, key: Any) -> Any:
        try:
            return self.build_batch(key)
        except FileReadError as error:  # returned, since a DataLoader would wrap it in a worker's traceback
            return UserError(f"{error}. It was readable when the run began.")


class _KeySampler(DistributedSampler[Any]):
    """The batches are already sharded, and Lightning does not replace a DistributedSampler."""

    def __init__(self, batches: _BatchDataset, get_keys: Callable[[], Iterable[Any]]) -> None:
        super().__init__(batches, num_replicas=1, rank=0, shuffle=False)
        self.get_keys = get_keys

    def __iter__(self) -> Iterator[Any]:
        yield from self.get_keys()


def create_batch_loader(
    build_batch: Callable[[Any], Any],
    length: int,
    worker_count: int,
    pin_memory: bool,
    get_keys: Callable[[], Iterable[Any]] | None = None,
) -> DataLoader[Any]:
    """Return a loader of `build_batch(key)` for `length` keys. Pass each of its items to `unpack_batch`.

    The keys count from 0, unless `get_keys` yields them. It runs in the main process in every epoch, so its keys
    can carry the progress of the run to the workers.
    """
    batches = _BatchDataset(build_batch, length)
    return DataLoader(
        batches,
        sampler=_KeySampler(batches, get_keys or partial(range, length)),
        num_workers=worker_count,
        persistent_workers=worker_count > 0,
        multiprocessing_context=WORKER_START_METHOD if worker_count else None,
        pin_memory=pin_memory,
        generator=Generator(),  # otherwise each epoch would advance the global generator
        collate_fn=_pack_batch,
        worker_init_fn=_defer_stop_signals,
    )


def unpack_batch(batch: Any) -> Any:
    """Reverse `_pack_batch`, and raise the error that a worker returned in place of a batch."""
    if isinstance(batch, UserError):
        raise batch
    return pickle.loads(batch) if isinstance(batch, bytes) else batch


def _pack_batch(batches: list[Any]) -> Any:
    """Move a batch to shared memory here: in the worker's queue, a full /dev/shm would drop it and hang the loader."""
    (batch,) = batches
    try:
        return apply_to_collection(batch, Tensor, Tensor.share_memory_) if get_worker_info() else batch
    except RuntimeError:
        return pickle.dumps(batch)  # goes through the pipe instead


def _defer_stop_signals(worker_id: int) -> None:
    """Ctrl-C and a scheduler's SIGTERM reach the workers too, but the run needs them until it has saved."""

    def schedule_exit(*_: object) -> None:
        timer = threading.Timer(SHUTDOWN_TIMEOUT_SECONDS, os._exit, [0])
        timer.daemon = True
        timer.start()

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, schedule_exit)
