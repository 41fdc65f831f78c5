"""For a model with `model.sizes`: choose `model.size`, and the smallest sufficient `image_size`."""

from collections.abc import Callable
from typing import Any

from anchordet.config.autoconfig.scale import BoxSizes, round_size
from anchordet.config.schema import ModelSize

MIN_IMAGE_SIZE = 96
MIN_MEDIAN_BOX_PIXELS, MAX_MEDIAN_BOX_PIXELS = 22, 56  # the target range of `BoxSizes.median`, in pixels
MIN_SMALL_BOX_PIXELS = 10  # the target minimum of `BoxSizes.small`, whatever the median is
MIN_DETECTABLE_PIXELS = 8  # pixels; a smaller box lies within one of the finest cells
# The maximum `image_size` for each size. Up to 704, a 1080p JPEG can be decoded at half its size.
MAX_IMAGE_SIZES: dict[ModelSize, int] = {"full": 352, "slim": 704}


def choose_model_and_image_size(
    boxes: BoxSizes, size: ModelSize | None, image_size: int | None
) -> tuple[ModelSize, int]:
    """Return `size` and `image_size`, each chosen for `boxes` if it is None."""
    size = size or choose_model_size(boxes, lambda name: image_size or choose_real_time_image_size(boxes, name))
    return size, image_size or choose_real_time_image_size(boxes, size)


def choose_real_time_image_size(boxes: BoxSizes, size: ModelSize) -> int:
    """Return the smallest `image_size` that resolves `boxes`, up to the maximum for `size`."""
    target_size = min(
        max(MAX_IMAGE_SIZES["full"], MIN_MEDIAN_BOX_PIXELS / boxes.median),
        MAX_MEDIAN_BOX_PIXELS / boxes.median,
        boxes.native_image_size,
    )
    return round_size(
        max(target_size, min(MIN_SMALL_BOX_PIXELS / boxes.small, boxes.native_image_size)),
        MIN_IMAGE_SIZE,
        MAX_IMAGE_SIZES[size],
    )


def choose_model_size(boxes: BoxSizes, get_image_size: Callable[[ModelSize], int]) -> ModelSize:
    """`get_image_size` gives each size's affordable `image_size`. Small boxes gain more from pixels than layers."""
    full_size = get_image_size("full")
    is_too_coarse = boxes.median * full_size < MIN_MEDIAN_BOX_PIXELS or boxes.small * full_size < MIN_DETECTABLE_PIXELS
    return "slim" if is_too_coarse and get_image_size("slim") > full_size else "full"


def apply_model_size(model: dict[str, Any], size: ModelSize) -> dict[str, Any]:
    """Return the `model` config with the options of `model.sizes[size]`, whose sections fill only nulls."""
    values = model["sizes"][size]
    options = {key: value for key, value in values.items() if not isinstance(value, dict)}
    return fill_nulls(model | options | {"size": size}, values)


def fill_nulls(node: Any, values: Any) -> Any:
    """Return `node` with each null replaced by the entry of `values` at the same path."""
    if isinstance(node, dict) and isinstance(values, dict):
        return {key: fill_nulls(item, values.get(key)) for key, item in node.items()}
    return values if node is None else node
