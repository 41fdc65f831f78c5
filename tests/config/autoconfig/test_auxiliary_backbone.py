"""The choice of the auxiliary backbone."""

import pytest

from anchordet.config.autoconfig.auxiliary_backbone import DINOV2_BASE, DINOV2_SMALL
from anchordet.data.dataset import TrainingData
from anchordet.data.settings import DataSettings
from anchordet.system.devices import Hardware
from anchordet.training.resolution import resolve_config
from tests.helpers import compose_config, draw_scene, make_voc_xml, read_records, write_file


def resolve_context(*overrides, side=100, images=300, grey=False, hardware="cpu"):
    """The context for 640-pixel images that have one box of `side`."""
    draw_scene(0, (640, 640)).convert("L" if grey else "RGB").save(write_file("JPEGImages/a.png", b""))
    write_file("Annotations/a.xml", make_voc_xml(("dog", 1, 1, side, side), size=(640, 640)))
    dataset = TrainingData(read_records() * images, [], ["dog"], DataSettings("."))
    requested = compose_config("model=auto", "data.root=.", "intensity_range=per_image", *overrides)
    return resolve_config(requested, None, dataset, Hardware(hardware)).context


def test_a_longer_run_gets_a_better_auxiliary_backbone():
    assert resolve_context("epochs=1") is None
    assert resolve_context("epochs=40").backbone == DINOV2_SMALL.name
    assert resolve_context("epochs=200").backbone == DINOV2_BASE.name
    assert resolve_context("minutes=0.01") is None
    assert resolve_context("minutes=60").backbone == DINOV2_BASE.name
    assert resolve_context("epochs=200", side=60).image_size > resolve_context("epochs=200", side=300).image_size


@pytest.mark.parametrize("case", [{"grey": True}, {"side": 15}, {"key": "context=null"}])
def test_there_is_no_auxiliary_backbone_where_it_would_not_help(case):
    assert resolve_context("epochs=200", case.pop("key", "seed=0"), **case) is None


def test_features_are_kept_only_on_a_cpu_and_only_if_they_fit():
    assert resolve_context("epochs=200").cached
    assert not resolve_context("epochs=200", hardware="cuda").cached
    large = resolve_context("epochs=200", images=20_000)
    assert (large.backbone, large.cached) == (DINOV2_SMALL.name, False)


def test_a_named_auxiliary_backbone_is_used_whatever_the_budget():
    context = resolve_context("epochs=1", f"context.backbone={DINOV2_BASE.name}", "context.image_size=280", grey=True)
    assert (context.backbone, context.image_size) == (DINOV2_BASE.name, 280)
