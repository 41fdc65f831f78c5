"""Step 5: validate an annotation against its image, and convert it to a record."""

import hashlib

import numpy as np
from numpy.typing import NDArray

from anchordet.data.images.decoding import ImageMetadata
from anchordet.data.record import MAX_BOXES, Annotation, FileReadError, Record
from anchordet.data.text_files import normalise_class_name

NOTED_CLIP_FRACTION = 0.25  # a box that loses more of its width or height to clipping gets a note


def make_record(
    record_id: str, annotation: Annotation, image: str | None, metadata: ImageMetadata | None, wrong_size: str
) -> tuple[Record, str | None]:
    """Return the record and a warning, if any. Raise FileReadError if `annotation` is invalid.

    `metadata` describes the file `image`; both are None if it is missing. `wrong_size` is `data.wrong_size`.
    """
    if len(annotation.boxes) > MAX_BOXES:
        raise FileReadError(annotation.location, f"{len(annotation.boxes):,} boxes are over the limit of {MAX_BOXES:,}")
    boxes = np.array(annotation.boxes, np.float64).reshape(-1, 4)
    if not np.isfinite(boxes).all():
        raise FileReadError(annotation.location, "a box has a coordinate that is not a finite number")
    size = metadata.size if metadata else annotation.size or (0, 0)
    note = None
    if annotation.is_normalised:
        if metadata is None:
            raise FileReadError(annotation.location, "its image is missing")
        boxes *= size * 2
    if metadata:
        boxes, note = _convert_to_upright_pixels(boxes, annotation, metadata, wrong_size)

    if not annotation.is_normalised and min(size) > 8 and len(boxes) and _has_normalised_boxes(annotation):
        raise FileReadError(
            annotation.location, "its boxes lie within one pixel: they are likely fractions of the image, not pixels"
        )
    limits = np.array(size * 2) if min(size) else np.full(4, np.inf)
    is_outside = (boxes[:, :2] >= limits[:2]) | (boxes[:, 2:] < 0) | ((boxes[:, 2:] == 0) & (boxes[:, :2] < -1))
    if is_outside.any():
        name = annotation.names[is_outside.any(1).argmax()]
        raise FileReadError(annotation.location, f"a '{name}' box lies wholly outside its {size[0]} x {size[1]} image")
    sides = boxes[:, 2:] - boxes[:, :2]
    boxes = boxes.clip(0, limits)
    if (is_clipped := sides - (boxes[:, 2:] - boxes[:, :2]) > np.maximum(2, NOTED_CLIP_FRACTION * sides)).any():
        name = annotation.names[is_clipped.any(1).argmax()]
        note = note or f"a '{name}' box passes the edge of its {size[0]} x {size[1]} image, and was clipped"
    # A zero width or height becomes one pixel, as with VOC's inclusive corners.
    boxes[:, 2:] = np.where(boxes[:, 2:] > boxes[:, :2], boxes[:, 2:], np.minimum(boxes[:, :2] + 1, limits[2:]))

    digest = metadata.digest if metadata else hashlib.sha256(record_id.encode(errors="replace")).digest()[:8]
    names = tuple(map(normalise_class_name, annotation.names))
    kinds = np.array(annotation.kinds, np.uint8)
    thumbnail = metadata.thumbnail if metadata else b""
    if metadata and metadata.page_count > 1:
        note = f"its image has {metadata.page_count} pages, and only the first is used"
    record = Record(
        record_id, annotation.location, image, digest, *size, names, boxes.astype(np.float32), kinds, thumbnail
    )
    return record, note or annotation.note or None


def get_coordinate_size(
    annotation: Annotation, metadata: ImageMetadata | None, wrong_size: str
) -> tuple[int, int] | None:
    """Return the (width, height) that the boxes refer to, or None if it is unknown or the stated size is invalid."""
    if metadata is None or annotation.size is None:
        return metadata.size if metadata else annotation.size
    if metadata.orientation >= 5 and annotation.size == metadata.size[::-1]:
        return metadata.size if annotation.is_upright else annotation.size
    if annotation.size == metadata.size or wrong_size == "keep":
        return metadata.size
    return annotation.size if wrong_size == "scale" else None


def _has_normalised_boxes(annotation: Annotation) -> bool:
    return all(0 < box[2] < 2 and 0 < box[3] < 2 for box in annotation.boxes) and any(
        value % 1 for box in annotation.boxes for value in box
    )


def _convert_to_upright_pixels(
    boxes: NDArray, annotation: Annotation, metadata: ImageMetadata, wrong_size: str
) -> tuple[NDArray, str | None]:
    """Return the (N, 4) `boxes` in the pixels of the upright image, and a warning, if any."""
    stated_size = annotation.size
    width, height = metadata.size
    can_verify_rotation = metadata.orientation >= 5 and width != height and stated_size is not None
    if can_verify_rotation and stated_size == (height, width):
        return boxes if annotation.is_upright else _apply_exif_orientation(boxes, metadata), None
    if stated_size is not None and stated_size != metadata.size and len(boxes):
        mismatch = f"it states a size of {stated_size[0]} x {stated_size[1]}, but its image is {width} x {height}"
        if wrong_size == "scale":
            return boxes * ([width / stated_size[0], height / stated_size[1]] * 2), f"{mismatch}; boxes were scaled"
        if wrong_size == "keep":
            return boxes, f"{mismatch}; boxes were kept as they are"
        raise FileReadError(
            annotation.location,
            f"{mismatch} (data.wrong_size=scale if it was resized after labelling, =keep if the size is wrong)",
        )
    if metadata.orientation > 1 and not can_verify_rotation and len(boxes) and not annotation.is_upright:
        return boxes, "its image has an EXIF rotation that its size cannot confirm; boxes are taken as drawn upright"
    return boxes, None


def _apply_exif_orientation(boxes: NDArray, metadata: ImageMetadata) -> NDArray:
    """EXIF's orientations 5 to 8 swap the axes, then mirror none, x, both or y."""
    boxes = boxes[:, [1, 0, 3, 2]]
    if metadata.orientation in (6, 7):
        boxes[:, [0, 2]] = metadata.size[0] - boxes[:, [2, 0]]
    if metadata.orientation in (7, 8):
        boxes[:, [1, 3]] = metadata.size[1] - boxes[:, [3, 1]]
    return boxes
