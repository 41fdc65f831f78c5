"""Read a blocking source, such as a camera, in a background thread."""

from collections import deque
from collections.abc import Generator, Iterable
from threading import Condition, Thread

STOP_TIMEOUT_SECONDS = 1.0  # for the reader thread to finish, which a stalled source prevents


class PrefetchQueue[Item]:
    """A thread reads `capacity` items of `source` ahead. It then blocks, or with `drop` discards the oldest item."""

    def __init__(self, source: Iterable[Item], capacity: int, drop: bool) -> None:
        self._source = source
        self._drop = drop
        self._items: deque[Item] = deque(maxlen=capacity)
        self._condition = Condition()
        self._is_closed = False
        self._error: BaseException | None = None

    def read_batches(self) -> Generator[list[Item], None, None]:
        """Yield the items that arrived since the previous batch. An error of the source is raised after its items."""
        reader = Thread(target=self._read_source, name="anchordet-source", daemon=True)
        reader.start()
        try:
            while batch := self._take_batch():
                yield batch
        finally:
            self._close_queue()
            reader.join(STOP_TIMEOUT_SECONDS)
        if self._error:
            raise self._error

    def _take_batch(self) -> list[Item]:
        with self._condition:
            self._condition.wait_for(lambda: self._items or self._is_closed)
            batch = list(self._items)
            self._items.clear()
            self._condition.notify_all()
        return batch

    def _read_source(self) -> None:
        try:
            for item in self._source:
                with self._condition:
                    self._items.append(item)
                    self._condition.notify_all()
                    self._condition.wait_for(
                        lambda: self._drop or self._is_closed or len(self._items) != self._items.maxlen
                    )
                    if self._is_closed:
                        return
        except BaseException as error:
            self._error = error
        finally:
            self._close_queue()

    def _close_queue(self) -> None:
        with self._condition:
            self._is_closed = True
            self._condition.notify_all()
