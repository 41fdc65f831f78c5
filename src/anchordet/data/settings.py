"""The `data.*` keys."""

import os
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from anchordet.data.formats.registry import FORMAT_MODULES
from anchordet.system.errors import UserError, make_choice_error

_CHOICES: dict[str, Collection[str]] = {
    "format": FORMAT_MODULES,
    "box_format": ("xyxy", "xywh", "cxcywh"),
    "wrong_size": ("stop", "scale", "keep"),
}
_UNLABELLED_POLICIES = ("auto", "background", "skip")


@dataclass
class DataSettings:
    root: Any = None  # a directory, a data.yaml, an annotation file, or a list of these; None is the demo set
    train_split: str | None = None
    val_split: str | None = None
    classes: Any = None  # a name or a list of names
    format: str | None = None
    skip_bad: bool = False
    wrong_size: str = "stop"
    unlabelled: str = "auto"  # the policy for images without a label file; a directory is moved to `unlabelled_dir`
    years: list[int] = field(default_factory=list)
    archives: list[Any] = field(default_factory=list)  # each has a `url` and an `md5`
    unlabelled_dir: str | None = None  # images and videos for a teacher to label
    box_format: str | None = None  # overrides the meaning of each box's four numbers

    def __post_init__(self) -> None:
        for key, choices in _CHOICES.items():
            if (value := getattr(self, key)) not in (*choices, getattr(DataSettings, key)):
                raise make_choice_error(f"data.{key}", str(value), choices)
        message = f"data.unlabelled_dir={self.unlabelled_dir} does not exist."
        if self.unlabelled not in _UNLABELLED_POLICIES:
            message = f"data.unlabelled={self.unlabelled} is neither a directory nor {', '.join(_UNLABELLED_POLICIES)}."
            self.unlabelled_dir = self.unlabelled
            self.unlabelled = "auto"
        # The path in a checkpoint is absolute, and need not exist on this machine.
        if (path := self.unlabelled_path) is not None and not (os.path.isabs(path) or os.path.exists(path)):
            raise UserError(message)
        if self.root is not None and not (self.roots and all(self.roots)):
            raise UserError("data.root= is empty; it needs a path.")

    @property
    def is_demo(self) -> bool:
        """Whether no dataset is named, so that the demo set is used."""
        return self.root is None and not self.archives

    @property
    def roots(self) -> list[str]:
        return _convert_to_strings(self.root)

    @property
    def unlabelled_path(self) -> str | None:
        return None if self.unlabelled_dir is None else os.path.expanduser(self.unlabelled_dir)

    @property
    def selected_classes(self) -> list[str]:
        return _convert_to_strings(self.classes)


def _convert_to_strings(value: Any) -> list[str]:
    if value is None:
        return []
    is_sequence = hasattr(value, "__iter__") and not isinstance(value, str)
    return [str(item) for item in value] if is_sequence else [str(value)]
