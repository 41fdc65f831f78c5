"""A CSV table with a header and a row for each box, in zero-based pixels, fractions or percentages."""

import csv
import io
import re
from collections.abc import Collection
from itertools import islice
from math import degrees, pi
from typing import cast

from anchordet.data.formats.label_file import ExcludedFileError, LabelFile
from anchordet.data.formats.shapes import capture_errors, enclose_coordinates, enclose_rotated_box, parse_size
from anchordet.data.paths import find_split_keyword, get_stem
from anchordet.data.record import CROWD, DIFFICULT, PLAIN, Annotation, Box, FileReadError
from anchordet.data.text_files import read_prefix

SUFFIXES = (".csv", ".tsv")
# Titles are compared in lower case, without spaces or punctuation. Aliases are in order of precedence.
_COLUMN_ALIASES = {
    "image": "imagepath filepath path filename imagefilename imagename imagefile imgname image img file imageid frame",
    "class": "classname labelname categoryname class label category species object name type classid categoryid",
    "x1": "xmin x1 left xtl minx bboxx bboxleft x",
    "y1": "ymin y1 top ytl miny bboxy bboxtop y",
    "x2": "xmax x2 right xbr maxx",
    "y2": "ymax y2 bottom ybr maxy",
    "cx": "xcenter xcentre centerx centrex cx xc",
    "cy": "ycenter ycentre centery centrey cy yc",
    "w": "bboxwidth boxwidth bboxw w width",
    "h": "bboxheight boxheight bboxh h height",
    "width": "imagewidth imgwidth imgw",
    "height": "imageheight imgheight imgh",
    "rotation": "rotation",
    "angle": "angle theta",
    "split": "split subset set",
    "difficult": "difficult",
    "crowd": "iscrowd isgroupof",
}
_MAX_HEADER_ROWS = 10
_MAX_HEADER_BYTES = 20_000
_BOX_COLUMNS = ("x1", "y1", "x2", "y2", "x3", "y3", "x4", "y4", "cx", "cy", "w", "h")
# A unit follows a column's name in brackets, or as a last word.
_UNIT = re.compile(r"[(\[](.*)[)\]]|(%)|[\W_](px|pixels?|pct|percent(?:age)?|norm(?:ali[sz]ed)?|deg\w*|rad\w*)\s*$")
_PERCENT_UNIT = re.compile(r"%|pct|percent|\b0\W+100\b")
_AMBIGUOUS_ANGLE = (
    "its angle column may or may not rotate the boxes. If it does, clockwise about their centres, call it "
    "'rotation (deg)' or 'rotation (rad)'; otherwise give it any other name"
)
_LENGTH_UNIT = re.compile(r"[cmnuµμ]?m|in|inch(es)?|pt|ft")


def matches_format(file: LabelFile) -> bool:
    """Match every table. `read_annotations` excludes those without box columns."""
    return True


def read_annotations(file: LabelFile) -> list[Annotation]:
    path = file.path
    # Only the header search tolerates invalid bytes. `file.text` rejects a label table that is not UTF-8.
    prefix = read_prefix(path, _MAX_HEADER_BYTES).decode("utf-8-sig", errors="replace")
    if not prefix.strip() and find_split_keyword(get_stem(path)):
        raise FileReadError(path, "the file is empty")
    delimiter, header_index, columns = _find_header(prefix)
    if "class" not in columns:
        raise FileReadError(path, "the table has boxes, but no column called 'class' or 'label'")
    reader = csv.reader(io.StringIO(file.text, newline=None), delimiter=delimiter, skipinitialspace=True)
    annotations: dict[str, Annotation] = {}
    try:
        titles = [cell.strip() for cell in next(islice(reader, header_index, None))]
        units = _read_units(path, {key: titles[column] for key, column in columns.items()})
        rotations = []
        for cells in ([cell.strip() for cell in raw_cells] for raw_cells in reader):
            if not any(cells) or cells == titles:
                continue
            row = {key: cells[column] if column < len(cells) else "" for key, column in columns.items()}
            annotation = annotations.setdefault(row["image"], Annotation(path, row["image"], is_multi_image=True))
            with capture_errors(annotation, f"line {reader.line_num}: "):
                if any(cells[len(titles) :]):
                    raise ValueError("the row has more cells than the header")
                rotations.append(_add_row(annotation, row, units))
    except csv.Error as error:
        raise FileReadError(path, f"line {reader.line_num}: broken CSV: {error}") from error
    fractional = [abs(rotation) for rotation in rotations if rotation % 1]
    if not units.get("rotation") and len(set(fractional)) >= 5 and max(map(abs, rotations)) <= 2 * pi:
        cause = "no rotation exceeds 2 pi, so they may be radians; call the column 'rotation (rad)' or 'rotation (deg)'"
        raise FileReadError(path, cause)
    if _is_percent(units) or _has_fractions(annotations.values()):
        for annotation in annotations.values():
            annotation.is_normalised = True
            annotation.size = None
    return list(annotations.values())


def _has_fractions(annotations: Collection[Annotation]) -> bool:
    """Test the raw values too, since fractions in a wrong box format give corners above 1."""
    corners = [max(box) for annotation in annotations for box in annotation.boxes]
    raw_values = [max(box) for annotation in annotations for box in annotation.raw_boxes.values()]
    return any(values and max(values) <= 1.01 for values in (corners, raw_values))


def _split_title(title: str) -> tuple[str, str]:
    """Return the name in `title`, in lower case and without punctuation, and its unit."""
    match = _UNIT.search(title := title.lower())
    unit = "".join(filter(None, match.groups())).strip() if match else ""
    name = re.sub(r"[\W_]", "", _UNIT.sub("", title))
    return (f"c{name}", "") if name in ("x", "y") and re.search("cent(er|re)|mid", unit) else (name, unit)


def _read_units(path: str, titles: dict[str, str]) -> dict[str, str]:
    """Return the unit in each of `titles`, by column key. Percentages have the unit '%'."""
    units = {key: _split_title(title)[1] for key, title in titles.items()}
    units |= {key: "%" for key, unit in units.items() if _PERCENT_UNIT.search(unit)}
    # Beside two corners, `w` and `h` are not read.
    box_keys = [key for key in _BOX_COLUMNS if key in units and not (key in "wh" and "x2" in units)]
    for key in box_keys:
        if _LENGTH_UNIT.fullmatch(units[key]):
            raise FileReadError(
                path, f"the column '{titles[key]}' must be in pixels, fractions or percent of the image"
            )
    if len({units[key] == "%" for key in box_keys}) > 1:
        raise FileReadError(path, f"only some of {', '.join(titles[key] for key in box_keys)} are percentages")
    return units


def _is_percent(units: dict[str, str]) -> bool:
    return units.get("x1", units.get("cx")) == "%"


def _find_header(text: str) -> tuple[str, int, dict[str, int]]:
    """Return the delimiter, the index of the header row, and the index of each known column."""
    for delimiter in ",;\t|":
        rows = csv.reader(text.splitlines()[:_MAX_HEADER_ROWS], delimiter=delimiter)
        for row_index, cells in enumerate(rows):
            titles = [_split_title(cell)[0] for cell in cells]
            columns = {
                key: titles.index(matches[0])
                for key, aliases in _COLUMN_ALIASES.items()
                if (matches := [alias for alias in aliases.split() if alias in titles])
            }
            if {"x2", "y2"} <= columns.keys() and {"width", "height"} <= set(titles):
                # Beside two corners, these are the image's in TensorFlow's tables, and the box's in some others.
                columns = {"width": titles.index("width"), "height": titles.index("height")} | columns
            column_sets = ({"x1", "y1", "x2", "y2"}, {"x1", "y1", "w", "h"}, {"cx", "cy", "w", "h"})
            if "image" in columns and any(column_set <= columns.keys() for column_set in column_sets):
                columns |= {key: titles.index(key) for key in ("x3", "y3", "x4", "y4") if key in titles}
                return delimiter, row_index, columns
    raise ExcludedFileError("a table without columns such as filename, class, xmin, ymin, xmax, ymax")


def _add_row(annotation: Annotation, row: dict[str, str], units: dict[str, str]) -> float:
    """Add the row's box to `annotation`. Return its rotation, in the column's unit."""

    def parse_number(key: str) -> float:
        is_percent = units[key] == "%"
        text = row[key].removesuffix("%") if is_percent else row[key]
        if re.fullmatch(r"[1-9]\d{0,2},\d{3}", text):
            raise ValueError(f"'{text}' could have a decimal comma or a thousands separator; save plain numbers")
        try:
            return float(text.replace(",", ".")) / (100 if is_percent else 1)
        except ValueError:
            raise ValueError(f"a box needs numbers, but has '{text}' for {key}") from None

    if not row["image"]:
        raise ValueError("the row names no image")
    annotation.subset = row.get("split", "")
    if not any(row.get(key) for key in ("x1", "y1", "x2", "y2", "cx", "cy")):
        return 0  # a row without a box lists a background image
    if "x2" in row and "y2" in row and "x1" in row:
        x1, y1, x2, y2 = raw_box = tuple(map(parse_number, ("x1", "y1", "x2", "y2")))
        extra_corners = [digit for digit in "34" if f"x{digit}" in row]
        xs, ys = ([parse_number(f"{axis}{digit}") for digit in extra_corners] for axis in "xy")
        box = enclose_coordinates([x1, x2, *xs], [y1, y2, *ys])
    else:
        annotation.box_format = "cxcywh" if "cx" in row else "xywh"
        extra_corners = []
        keys = ("cx", "cy", "w", "h") if "cx" in row else ("x1", "y1", "w", "h")
        x, y, width, height = raw_box = tuple(map(parse_number, keys))
        x, y = (x - width / 2, y - height / 2) if "cx" in row else (x, y)
        box = enclose_coordinates([x, x + width], [y, y + height])
        # Rotated boxes are written as a position, a size and an angle. Beside corners, an angle is another property.
        if "rotation" not in row and _is_nonzero_number(row.get("angle", "")):
            raise FileReadError(annotation.file, _AMBIGUOUS_ANGLE)
    size = parse_size(row.get("width"), row.get("height"))
    if size and max(abs(size[0] - box[2] + box[0]), abs(size[1] - box[3] + box[1])) > 1.5:
        annotation.size = size
    rotation = parse_number("rotation") if row.get("rotation") and not extra_corners else 0
    if rotation:
        if max(box) <= 1.01 or _is_percent(units):
            raise ValueError("a rotated box must be in pixels")
        box = enclose_rotated_box(box, degrees(rotation) if units["rotation"].startswith("rad") else rotation)
    elif "rotation" not in row and not extra_corners and _is_nonzero_number(row.get("angle", "")):
        annotation.note = "the angle column is not read; if it rotates the box, call it 'rotation'"
    crowd, difficult = (row.get(key, "").lower() in ("1", "1.0", "true", "yes") for key in ("crowd", "difficult"))
    kind = CROWD if crowd else DIFFICULT if difficult else PLAIN
    annotation.add_object(row["class"], box, kind, None if rotation or extra_corners else cast(Box, raw_box))
    return rotation


def _is_nonzero_number(text: str) -> bool:
    return re.fullmatch(r"[-+]?[\d.,]*[1-9][\d.,]*(e[-+]?\d+)?°?", text) is not None
