"""The recipe's choice of `image_size` and the `windows.*` keys."""

import numpy as np
import pytest

from anchordet import UserError
from anchordet.config.autoconfig.recipe import apply_recipe
from anchordet.data.record import Record
from anchordet.system.devices import Hardware
from tests.helpers import compose_config


def resolve_config(size, sides, *overrides, hardware="cpu"):
    """Return the config for images of `size` with one square box of each of `sides`, whose class is its side."""
    boxes = np.array([[0, 0, side, side] for side in sides], np.float32)
    record = Record("a", "a", "a", b"", *size, tuple(map(str, sides)), boxes, np.zeros(len(sides), np.uint8))
    return apply_recipe(compose_config("model=auto", *overrides), [record] * 10, Hardware(hardware))


def test_the_scale_follows_the_boxes():
    large, medium = resolve_config((2000, 2000), [1500]), resolve_config((2000, 2000), [150])
    assert large.image_size == large.windows.size == 288
    assert large.windows.mosaic == large.windows.wide == 0 < medium.windows.wide
    assert 90 <= 150 * medium.image_size / 2000 <= 110
    assert medium.windows.size < medium.image_size / 2
    assert resolve_config((2000, 2000), [40]).windows.mosaic > 0
    one_rare_small_class = resolve_config((2000, 2000), [400] * 30 + [20])
    assert 20 * one_rare_small_class.image_size / 2000 >= 13
    assert resolve_config((640, 640), [4]).image_size == resolve_config((640, 640), [40]).image_size == 960
    assert resolve_config((5472, 3648), [15]).image_size == 4096


@pytest.mark.parametrize(("names", "settles"), [(("a", "a", "b", "b"), True), (("a", "b", "a", "b"), False)])
def test_nano_settles_if_each_class_keeps_its_size(names, settles):
    boxes = np.array([[0, 0, side, side] for side in (40, 44, 200, 220)], np.float32)
    record = Record("a", "a", "a", b"", 640, 480, names, boxes, np.zeros(4, np.uint8))
    assert (apply_recipe(compose_config("model=nano"), [record], Hardware("cpu")).windows.settle > 0) == settles


def test_explicit_keys_override_the_recipe():
    config = resolve_config(
        (2000, 2000), [150], "image_size=800", "windows.size=320", "windows.mosaic=0", "batch_size=3"
    )
    assert (config.image_size, config.windows.size, config.windows.mosaic, config.batch_size) == (800, 320, 0, 3)
    assert resolve_config((500, 500), [90], hardware="cuda").batch_size > resolve_config((500, 500), [90]).batch_size
    with pytest.raises(UserError, match="rules out cache_features"):
        resolve_config((500, 500), [90], "cache_features=true")
