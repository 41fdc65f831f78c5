"""Let a command complete its output files before a signal terminates the process."""

import ctypes
import signal
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress
from types import FrameType
from typing import Any, Self

# The signals that terminate by default and do not report a crash. SIGBREAK exists only on Windows.
_SIGNAL_NAMES = "SIGINT SIGTERM SIGHUP SIGQUIT SIGUSR1 SIGUSR2 SIGALRM SIGVTALRM SIGPROF SIGXCPU SIGPWR SIGBREAK"


class SignalGuard:
    """Defers terminating signals until the block waits in `iterate_items`, unwinds it, then delivers the signal again.

    A signal that the process ignores or handles itself is not deferred, nor is any signal outside the main thread,
    nor a second SIGINT.
    """

    def __init__(self) -> None:
        self._previous_handlers: dict[int, Any] = {}
        self._pending_signal: int | None = None
        self._is_interruptible = False

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for signal_number in (getattr(signal, name) for name in _SIGNAL_NAMES.split() if hasattr(signal, name)):
                if _has_default_handler(signal_number):
                    self._previous_handlers[signal_number] = signal.signal(signal_number, self._handle_signal)
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        for signal_number, handler in self._previous_handlers.items():
            signal.signal(signal_number, handler)
        if self._pending_signal is None or isinstance(error, KeyboardInterrupt):
            return
        with suppress(OSError):  # after SIGHUP there is no terminal
            sys.stdout.flush()
        signal.raise_signal(self._pending_signal)

    def iterate_items[Item](self, items: Iterable[Item]) -> Iterator[Item]:
        """Yield `items`. A signal interrupts the wait for the next item, but never the caller's work on one."""
        iterator = iter(items)
        while True:
            try:
                self._is_interruptible = True
                self._raise_pending_signal()
                item = next(iterator)
            except StopIteration:
                return
            finally:
                self._is_interruptible = False
            yield item

    def _handle_signal(self, signal_number: int, _: FrameType | None) -> None:
        if self._pending_signal == signal_number == signal.SIGINT:
            raise KeyboardInterrupt
        self._pending_signal = self._pending_signal or signal_number
        if self._is_interruptible:
            self._raise_pending_signal()

    def _raise_pending_signal(self) -> None:
        if self._pending_signal is not None:
            self._is_interruptible = False
            raise KeyboardInterrupt if self._pending_signal == signal.SIGINT else SystemExit(128 + self._pending_signal)


def _has_default_handler(signal_number: int) -> bool:
    if signal.getsignal(signal_number) is signal.default_int_handler:
        return True
    # signal.getsignal misses a handler that C code installed, such as faulthandler.register's.
    get_native_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
    return get_native_handler(signal_number) is None
