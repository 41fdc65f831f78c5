"""The key reference of `anchordet COMMAND --help`, built from the comments in conf/. Imports no torch."""

import json
import re
import shutil
import textwrap
from collections.abc import Iterator
from importlib.resources import files
from typing import Any

from omegaconf import OmegaConf

from anchordet.config.composition import CONFIG_PACKAGE, compose_request
from anchordet.config.key_hints import TRAINING_COMMANDS

# Files that a command's own file includes, each with the prefix of its keys. The first comment on a key is used.
INCLUDED_FILES = {"data/folder": "data.", "train": "", "model/auto": "", "trainer/auto": "trainer.", "common": ""}
GROUP_SECTIONS = ("model", "backbone", "callbacks", "logger")  # their keys depend on the selected config
KEY_LINE = re.compile(r"(?P<indent> *)(?P<key>\w+):(?P<value>.*?)(?: +# *(?P<comment>.*))?")
KEY_COLUMN_WIDTH = 30
COMMENT_INDENT = " " * (KEY_COLUMN_WIDTH + 4)


def read_key_comments(file_name: str, prefix: str = "") -> dict[str, str]:
    """Map each dotted key of a YAML file to its trailing comment, which may continue on indented comment lines."""
    comments: dict[str, str] = {}
    path: list[str] = []
    for line in (files(CONFIG_PACKAGE) / f"{file_name}.yaml").read_text("utf-8").splitlines():
        if match := KEY_LINE.fullmatch(line):
            path[len(match["indent"]) // 2 :] = [match["key"]]
            comments[prefix + ".".join(path)] = match["comment"] or ""
        elif path and re.match(" +#", line):
            comments[prefix + ".".join(path)] += " " + line.lstrip(" #")
    return {key: comment.strip() for key, comment in comments.items()}


def describe_keys(command: str) -> list[tuple[str, str]]:
    """Return (`key=default`, comment) for each key of `command`, in the order of the files."""
    values: Any = OmegaConf.to_container(compose_request(command).values)
    defaults = dict(_flatten_section({key: value for key, value in values.items() if key not in GROUP_SECTIONS}))
    sources = [read_key_comments(command), *(read_key_comments(*source) for source in INCLUDED_FILES.items())]
    keys = dict.fromkeys(key for comments in sources for key in comments if key in defaults)
    return [
        (key + _format_default(defaults[key]), next(filter(None, (comments.get(key) for comments in sources)), ""))
        for key in sorted(keys, key=lambda key: key != ("data.root" if command in TRAINING_COMMANDS else "ckpt"))
    ]


def format_keys(command: str) -> list[str]:
    """Return a paragraph for each key of `command`, wrapped to the terminal's width."""
    width = max(shutil.get_terminal_size((120, 24)).columns, 60)
    return [
        textwrap.fill(f"  {argument:<{KEY_COLUMN_WIDTH}}  {comment}", width, subsequent_indent=COMMENT_INDENT)
        for argument, comment in describe_keys(command)
    ]


def _flatten_section(section: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted leaves, without Hydra's keys and without interpolations, which repeat another key."""
    for key, value in section.items():
        if isinstance(value, dict) and value:
            yield from _flatten_section(value, f"{prefix}{key}.")
        elif not key.startswith("_") and not str(value).startswith("${"):
            yield prefix + key, value


def _format_default(value: Any) -> str:
    return f"={value if isinstance(value, str) else json.dumps(value, separators=(',', ':'))}"
