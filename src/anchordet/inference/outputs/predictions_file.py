"""Write `predictions.json` incrementally, so that it is valid JSON however the command ends."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from io import FileIO
from itertools import count
from pathlib import Path
from typing import Any

from anchordet.system.console import format_count, log_error
from anchordet.system.files import encode_utf8, explain_write_errors, write_all

TRAILER = b"\n]\n"
EMPTY_CONTENT = b"[" + TRAILER


@dataclass
class _JsonArrayFile:
    """A JSON array on disk that is complete after each `append_entry`, also after one that fails."""

    path: Path
    file: FileIO
    entry_count: int = 0
    trailer_offset: int = 1

    def __post_init__(self) -> None:
        with explain_write_errors(self.path):
            write_all(self.file, EMPTY_CONTENT)

    def append_entry(self, entry: dict[str, Any]) -> None:
        line = encode_utf8(f"{',' if self.entry_count else ''}\n{json.dumps(entry, ensure_ascii=False)}")
        with explain_write_errors(self.path):
            try:
                self.file.seek(self.trailer_offset)
                write_all(self.file, line + TRAILER)
            except BaseException:  # the previous trailer's bytes are allocated already, so they fit on a full disk
                self.file.truncate(self.trailer_offset + len(TRAILER))
                self.file.seek(self.trailer_offset)
                write_all(self.file, TRAILER)
                raise
        self.trailer_offset += len(line)
        self.entry_count += 1


@contextmanager
def open_predictions_file(directory: Path) -> Iterator[Callable[[dict[str, Any]], None]]:
    """Yield `append_entry(entry)`. An interrupted command keeps its entries, without replacing a previous run's.

    The file exists from the start: it marks the other files of `directory` as predictions, which discovery ignores.
    """
    path = final_path = directory / "predictions.json"
    if path.exists() and path.stat().st_size > len(EMPTY_CONTENT):
        candidates = (directory / f"predictions-stopped-{number}.json" for number in count(1))
        path = next(candidate for candidate in candidates if not candidate.exists())
    array = None
    try:
        with open(path, "wb", buffering=0) as file:
            array = _JsonArrayFile(path, file)
            yield array.append_entry
    except BaseException:
        if array and array.entry_count:
            with suppress(OSError):  # stderr may be a closed terminal, or a file on the full disk
                log_error(f"Stopped early. {path} has the results of {format_count(array.entry_count, 'image')}.")
        elif array is None or path != final_path:
            path.unlink(missing_ok=True)
        raise
    path.replace(final_path)
