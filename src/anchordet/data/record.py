"""The one record type that every format is read into."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

MAX_BOXES = 5000
PLAIN, DIFFICULT, CROWD = 0, 1, 2
ANY_CLASS = "\uffff"  # a Unicode noncharacter; marks a region ignored for every class, such as KITTI's DontCare

Box = tuple[float, float, float, float]  # x1, y1, x2, y2: zero-based, right edge exclusive


class Problem(NamedTuple):
    file: str
    cause: str


class FileReadError(Exception):
    """Raised with a file and a cause."""

    @property
    def problem(self) -> Problem:
        return Problem(str(self.args[0]), self.args[1])

    def __str__(self) -> str:
        return ": ".join(self.problem)


@dataclass(frozen=True, eq=False)
class ClassList:
    """The classes that a file declares, in order."""

    names: tuple[str, ...]
    coco_ids: tuple[int, ...] = ()  # one for each name, or empty
    is_nameless: bool = False  # the labels have class ids and no names, so each name is its id as text


@dataclass(slots=True)
class Annotation:
    """The parsed labels of one image, before validation against that image."""

    file: str
    image: str = ""  # the image's name or path, as the file states it
    size: tuple[int, int] | None = None  # the width and height that the file states
    names: list[str] = field(default_factory=list)
    boxes: list[Box] = field(default_factory=list)
    kinds: list[int] = field(default_factory=list)
    is_normalised: bool = False  # boxes are fractions of the image
    is_multi_image: bool = (
        False  # the file describes many images, so `image` identifies this one, not the stem of `file`
    )
    subset: str = ""  # the split that the file states for this image
    error: str = ""  # why the annotation cannot be used
    note: str = ""  # a warning: what the format module skipped or assumed
    format: str = ""  # a key of `FORMAT_MODULES`; set by `LabelReader`
    class_list: ClassList | None = None  # shared by the annotations that use the same declaration
    raw_boxes: dict[int, Box] = field(default_factory=dict)  # the four numbers as written, by index into `boxes`
    box_format: str = "xyxy"  # the meaning of `raw_boxes`: xyxy, xywh or cxcywh
    is_upright: bool = False  # the boxes are upright, even if `size` is that of the image before EXIF rotation

    def add_object(self, name: object, box: Box, kind: int = PLAIN, raw_box: Box | None = None) -> None:
        """Append an object. `kind` is PLAIN, DIFFICULT or CROWD; `raw_box` has the file's values, in `box_format`."""
        if not isinstance(name, str | int | float) or not str(name).strip():
            raise ValueError("an object's class name is empty")
        if raw_box is not None:
            self.raw_boxes[len(self.boxes)] = raw_box
        self.names.append(str(name))
        self.boxes.append(box)
        self.kinds.append(kind)

    @property
    def location(self) -> str:
        return f"{self.file} ({self.image})" if self.is_multi_image and self.image else self.file


@dataclass(frozen=True, slots=True)
class Record:
    """One image and its validated objects."""

    id: str
    file: str  # the location of the annotation
    image: str | None  # None only when result files are scored without images
    digest: bytes  # of the decoded pixels, so a new name or new metadata does not change it
    width: int  # upright; 0 if there is no image and the annotation states no size
    height: int
    names: tuple[str, ...]
    boxes: NDArray[np.float32]  # (objects, 4), upright pixels
    kinds: NDArray[np.uint8]  # PLAIN, DIFFICULT or CROWD
    thumbnail: bytes = field(default=b"", repr=False)  # greyscale and square, for deduplication

    @property
    def normalised_boxes(self) -> NDArray[np.float32]:
        return np.divide(self.boxes, [self.width, self.height] * 2, dtype=np.float32)

    @property
    def difficult(self) -> NDArray[np.bool_]:
        """(objects,) mask, which includes crowd regions."""
        return self.kinds != PLAIN

    @property
    def crowd(self) -> NDArray[np.bool_]:
        return self.kinds == CROWD
