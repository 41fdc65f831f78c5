"""The real-time model's size and scale, and latency_ms."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from anchordet import UserError
from anchordet.checkpoints.format import Checkpoint
from anchordet.checkpoints.transfer import transfer_weights
from anchordet.config.autoconfig import model_size
from anchordet.config.autoconfig.recipe import apply_recipe
from anchordet.config.autoconfig.scale import BoxSizes
from anchordet.data.dataset import TrainingData
from anchordet.system.devices import Hardware
from anchordet.training import latency
from anchordet.training.resolution import resolve_config
from tests.helpers import compose_config, make_voc_xml, read_records, write_file, write_image

CPU = Hardware("cpu")


def create_records(side):
    """Images of 1280 pixels that have one box of `side`."""
    write_image("JPEGImages/a.png", (1280, 1280))
    write_file("Annotations/a.xml", make_voc_xml(("dog", 1, 1, side, side), size=(1280, 1280)))
    return read_records() * 20


def resolve_nano(side, *keys):
    requested = compose_config("model=nano", "data.root=.", "intensity_range=per_image", *keys)
    return resolve_config(requested, None, TrainingData(create_records(side), [], ["dog"]), CPU)


@pytest.mark.parametrize(
    ("side", "size", "image_size"), [(448, "full", 160), (128, "full", 352), (70, "slim", 416), (25, "slim", 704)]
)
def test_smaller_boxes_get_more_pixels_and_then_a_slimmer_network(side, size, image_size):
    config = resolve_nano(side)
    assert (config.model.size, config.image_size, config.context) == (size, image_size, None)
    assert config.model.network["neck"]["widths"] == config.model.sizes[size]["network"]["neck"]["widths"]


def test_keys_override_the_rules():
    config = resolve_nano(25, "model.size=full", "image_size=320", "model.network.neck.up=[0,0,0]")
    assert (config.model.size, config.image_size, config.model.network["neck"]["up"]) == ("full", 320, [0, 0, 0])


@given(st.floats(0.001, 1), st.floats(20, 6000), st.sampled_from(["full", "slim"]))
def test_the_scale_is_bounded_and_never_falls_for_smaller_boxes(typical, native, size):
    sizes = [
        model_size.choose_real_time_image_size(BoxSizes(box, box, box, native), size) for box in (typical, typical / 2)
    ]
    assert model_size.MIN_IMAGE_SIZE <= sizes[0] <= sizes[1] <= model_size.MAX_IMAGE_SIZES[size]
    assert sizes[0] % 32 == 0


@pytest.mark.parametrize("size", ["full", "slim"])
def test_every_weight_comes_from_the_pretrained_checkpoint(size):
    starter = Checkpoint.load("voc")
    config = apply_recipe(compose_config("model=nano", f"model.size={size}"), create_records(100), CPU)
    state = transfer_weights(config, starter.classes, starter)[0].state_dict()
    for name, tensor in state.items():
        assert torch.equal(tensor, starter.weights[name][tuple(map(slice, tensor.shape))].to(tensor.dtype)), name
    assert (len(state) == len(starter.weights)) == (size == "full")


@pytest.fixture
def _mock_latency(monkeypatch):
    """The full network takes 10 ms at 320 pixels, and the slim one 4."""
    times = {"full": 10, "slim": 4}
    monkeypatch.setattr(
        latency, "_create_timer", lambda config, _: lambda side: times[config.model.size] * (side / 320) ** 2
    )


@pytest.mark.usefixtures("_mock_latency")
@pytest.mark.parametrize(
    ("side", "keys", "size", "image_size"),
    [
        (128, "latency_ms=11", "full", 320),
        (128, "latency_ms=2", "slim", 224),
        (40, "latency_ms=11", "slim", 512),
        (40, "latency_ms=11 model.size=full", "full", 320),
        (128, "latency_ms=5 image_size=320", "slim", 320),
        (448, "latency_ms=1000", "full", 288),
    ],
)
def test_the_latency_picks_the_size_and_scale(side, keys, size, image_size, capsys):
    config = resolve_nano(side, *keys.split())
    assert (config.model.size, config.image_size) == (size, image_size)
    printed = " ".join(capsys.readouterr().out.split())
    assert f"the {size} network at image_size={image_size} takes" in printed
    assert "Its cost: " in printed


@pytest.mark.usefixtures("_mock_latency")
def test_a_latency_that_cannot_be_met_or_used_is_refused(monkeypatch):
    with pytest.raises(UserError, match=r"model.size=slim at image_size=96, takes 0.4 ms"):
        resolve_nano(128, "latency_ms=0.1")
    with pytest.raises(UserError, match="needs model=nano"):
        resolve_nano(128, "model=ssd7x7", "latency_ms=10")
    monkeypatch.setattr(latency, "detect_external_launcher", lambda: (2, 1))
    with pytest.raises(UserError, match="Each process"):
        resolve_nano(128, "latency_ms=10")
