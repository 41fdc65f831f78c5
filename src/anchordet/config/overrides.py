"""Convert shell arguments and Python keywords to Hydra overrides.

Hydra's grammar rejects ordinary paths and names, such as `data (1)/x` and `epoch=3.ckpt`, so these are quoted.
Two shorthands are expanded: `backbone=TIMM_NAME`, and keys that need no `+`.
"""

import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib.resources import files
from pathlib import Path
from typing import Any

from hydra.core.override_parser.types import Quote, QuotedString

SWEEP_FLAGS = {"-m", "--multirun"}
PATH_LIST_KEYS = {"data.root", "ckpt", "detections", "source"}  # one path, or [one,another]
PATH_KEYS = {"output_dir", "resume", "init_from", "teacher", "data.unlabelled", "data.unlabelled_dir"}
TEXT_KEYS = {*PATH_LIST_KEYS, *PATH_KEYS, "split", "data.train_split", "data.val_split"}
NAME_LIST_KEYS = {"data.classes", "classes", "trust"}  # one,another or [one,another]
_QUOTED_PATTERN = r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*\""""
_SEARCH_PATH_PATTERN = r"^(?:(?:--config-dir|-cd|--config-path|-cp)[=\n](.*)|hydra\.searchpath=\[(.*)\])$"


def quote_overrides(arguments: list[str]) -> list[str]:
    """Return the shell's `arguments` in Hydra's override grammar. Flags pass through unchanged."""
    is_sweep = not SWEEP_FLAGS.isdisjoint(arguments)
    # The Trainer has more arguments than the config lists, and a checkpoint's sections have keys of their own.
    has_checkpoint = any(argument.startswith(("resume=", "init_from=")) for argument in arguments)
    open_sections = ("trainer.", "model.network.", "callbacks.", "logger.") if has_checkpoint else ("trainer.",)
    overrides = []
    for argument in arguments:
        key, _, value = argument.partition("=")
        name = key.lstrip("+")
        if name.startswith(open_sections):
            overrides.append(f"++{argument.lstrip('+')}")
        elif name == "backbone" and "," not in value and not _has_backbone_config(value, arguments):
            overrides += ["backbone=timm", f"backbone.name={_quote_text(value)}"]
        else:
            overrides.append(f"{key}={quoted}" if (quoted := _quote_value(name, value, is_sweep)) else argument)
    return overrides


def _quote_value(key: str, value: str, is_sweep: bool) -> str | None:
    """Return the quoted `value`, or None if it needs no quoting. An existing path is never split into items."""
    if value == "null":
        return None
    is_path = os.path.exists(os.path.expanduser(value))
    is_path_list = key in PATH_LIST_KEYS and not is_path and re.fullmatch(rf"\[(?:{_QUOTED_PATTERN}|[^][])*+\]", value)
    if is_path_list or (key in NAME_LIST_KEYS and not (is_sweep and "],[" in value)):
        return f"[{_quote_items(value.removeprefix('[').removesuffix(']'))}]"
    if key in TEXT_KEYS:
        return _quote_items(value) if is_sweep and not is_path else _quote_text(value)
    return _quote_text(value) if key == "threshold" and ":" in value and "${" not in value else None


def _has_backbone_config(name: str, arguments: list[str]) -> bool:
    """Return whether backbone/`name`.yaml is built in, or on a search path that `arguments` add."""
    locations = ["pkg://anchordet.conf"]
    for directory, search_path in re.findall(_SEARCH_PATH_PATTERN, "\n".join(arguments), re.MULTILINE):
        locations += [directory] if directory else [item.strip("'\"") for item in _split_items(search_path)]
    with suppress(ImportError):  # Hydra reports a missing package
        roots = (files(url[6:]) if url.startswith("pkg://") else Path(url.removeprefix("file://")) for url in locations)
        return any((root / "backbone" / f"{name}.yaml").is_file() for root in roots)
    return True


def convert_to_overrides(keys: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    """Yield a `key=value` argument for each of `keys`. Nested mappings give dotted keys, which start with `prefix`."""
    for key, value in keys.items():
        if key == "threshold" and isinstance(value, Mapping):
            # JSON, since a class name may hold any character. The escaped $ cannot start an interpolation.
            text = json.dumps({str(name): str(score) for name, score in value.items()}).replace("$", r"\u0024")
            yield f"threshold={text if value else 'null'}"
        elif isinstance(value, Mapping):
            yield from convert_to_overrides(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}={_format_value(value)}"


def _format_value(value: Any) -> str:
    if isinstance(value, list | tuple):
        items = (
            _quote_text(str(item)) if isinstance(item, str | os.PathLike) else _format_value(item) for item in value
        )
        return f"[{','.join(items)}]"
    return "null" if value is None else str(value)


def _split_items(text: str) -> list[str]:
    """Split `text` at the commas outside quotes."""
    return [item.strip() for item in re.findall(rf"\s*(?:{_QUOTED_PATTERN})\s*(?=,|$)|[^,]+", text)]


def _quote_items(text: str) -> str:
    return ",".join(map(_quote_text, _split_items(text)))


def _quote_text(text: str) -> str:
    if os.path.exists(os.path.expanduser(text)):
        text = text.replace("${", r"\${")  # an existing file's name is not an interpolation
    elif re.fullmatch(_QUOTED_PATTERN, text):
        return text
    return QuotedString(text, Quote.single).with_quotes()
