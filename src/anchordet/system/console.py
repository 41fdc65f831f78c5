"""Console output. User text is never interpreted as markup or as terminal escape sequences."""

import logging
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.table import Table
from rich.text import Text

from anchordet.system.escaping import escape_controls

LOG_INTERVAL_SECONDS = 20
# With Jupyter detection, each line would be a separate output block.
console = Console(markup=False, highlight=False, emoji=False, force_jupyter=False)


def is_first_process() -> bool:
    """Return whether this process has rank 0, or is not part of a distributed job."""
    ranks = (os.environ[name] for name in ("RANK", "LOCAL_RANK", "NODE_RANK", "SLURM_PROCID") if name in os.environ)
    return next(ranks, "0") == "0"


def _escape_text(text: object) -> str:
    """Escape control characters, and characters that the console's encoding lacks."""
    return escape_controls(str(text)).encode(console.encoding, "backslashreplace").decode(console.encoding)


def log_info(text: str) -> None:
    """Print `text` to stdout, on rank 0 only."""
    if is_first_process():
        console.print(_escape_text(text), soft_wrap=True)


def log_error(text: str) -> None:
    """Print `text` to stderr, on every rank."""
    print(escape_controls(text), file=sys.stderr, flush=True)


@contextmanager
def suppress_library_logs(*logger_names: str, warning_module: str = "") -> Iterator[None]:
    """Set the named loggers to level ERROR, and ignore warnings of modules whose name starts with `warning_module`."""
    with warnings.catch_warnings(), ExitStack() as stack:
        warnings.filterwarnings("ignore", module=warning_module)
        for logger in map(logging.getLogger, logger_names):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        yield


def format_count(count: int, noun: str) -> str:
    """Return a phrase such as "1 image" or "1,200 images"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Print `rows` under `header`. The first column is left-aligned, and the others are right-aligned."""
    table = Table(box=None)
    for index, title in enumerate(header):
        table.add_column(Text(_escape_text(title)), justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text(_escape_text(cell)) for cell in row))
    console.print(table)


@contextmanager
def show_progress(title: str, total: float | None, show_eta: bool = True) -> Iterator[Callable[..., None]]:
    """Yield `advance(amount, detail="")`. `total` is the sum of all amounts, or None if it is unknown.

    A terminal shows a progress bar. Redirected output gets one line every `LOG_INTERVAL_SECONDS`.
    """
    is_interactive = console.is_terminal and is_first_process()
    progress = Progress(
        TextColumn("{task.fields[title]}", markup=False),
        BarColumn(20),
        TaskProgressColumn(),
        TextColumn("{task.description}", markup=False),
        *([TimeRemainingColumn()] if show_eta else []),
        console=console,
        transient=True,
        disable=not is_interactive,
    )
    task_id = progress.add_task("", total=total, title=_escape_text(title))
    last_log_time = time.monotonic()

    def advance_progress(amount: float, detail: str = "") -> None:
        nonlocal last_log_time
        progress.update(task_id, advance=amount, description=_escape_text(detail))
        if not is_interactive and time.monotonic() - last_log_time > LOG_INTERVAL_SECONDS:
            last_log_time = time.monotonic()
            task = progress.tasks[0]
            status = f"{task.percentage:.0f}% {detail}" if total else detail or f"{task.completed:,.0f}"
            log_info(f"{title} {status}".rstrip())

    with progress if is_interactive else nullcontext():
        yield advance_progress
