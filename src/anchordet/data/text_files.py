"""Read a label file's bytes or lines, within the size limits, and normalise the names in it."""

import os
import re
import unicodedata
from functools import lru_cache

from anchordet.data.record import FileReadError

MAX_TEXT_BYTES = 64 << 20
MAX_DATASET_BYTES = 2 << 30  # for one file that describes many images
_INVALID_IN_XML = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
_XML_ESCAPE = re.compile(r"_x(00[01][0-9A-F]|D[89A-F][0-9A-F]{2}|FFFE)_")


def escape_for_xml(text: str) -> str:
    """Write the code points that XML 1.0 forbids as `_xHHHH_`, the convention of Office Open XML."""
    return _INVALID_IN_XML.sub(lambda match: f"_x{ord(match[0]):04X}_", text)


@lru_cache(maxsize=1 << 16)
def normalise_class_name(name: str) -> str:
    """Reverse `escape_for_xml`, and drop the invisible characters that spreadsheets and web pages leave in a name."""
    name = _XML_ESCAPE.sub(lambda match: chr(int(match[1], 16)), name)
    return " ".join(unicodedata.normalize("NFC", re.sub("[\0\u200b\ufeff]", "", name)).split())


def read_bytes(path: str, limit: int = MAX_TEXT_BYTES) -> bytes:
    """Raise FileReadError if `path` is unreadable or larger than `limit` bytes."""
    try:
        with open(path, "rb", buffering=0) as file:
            if os.fstat(file.fileno()).st_size > limit:
                raise FileReadError(path, f"the file is over the limit of {limit >> 20:,} MiB")
            return file.read()
    except OSError as error:
        raise FileReadError(path, error.strerror) from error


def read_prefix(path: str, length: int = 4096) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read(length)
    except OSError as error:
        raise FileReadError(path, error.strerror) from error


def read_text(path: str, limit: int = MAX_TEXT_BYTES) -> str:
    try:
        return read_bytes(path, limit).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise FileReadError(path, "not UTF-8 text; save it as UTF-8") from error


def read_lines(path: str, limit: int = MAX_TEXT_BYTES) -> list[str]:
    """Return the stripped lines. Blank lines are kept, so that indices correspond to line numbers."""
    return [line.strip() for line in read_text(path, limit).splitlines()]
