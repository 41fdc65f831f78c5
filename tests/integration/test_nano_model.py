"""The real-time model: training, export and JPEG decoding."""

from pathlib import Path

from PIL import Image

from anchordet import Detector, run
from anchordet.checkpoints.inheritance import compose_training_config
from anchordet.config.autoconfig.recipe import apply_recipe
from anchordet.config.composition import compose_request
from anchordet.config.overrides import quote_overrides
from anchordet.data.transforms.resizing import Resize
from anchordet.system.devices import Hardware
from tests.helpers import load_data, write_image


def test_a_slim_model_is_timed_learns_and_survives_int8(shapes):
    keys = (
        "model=nano",
        "model.size=slim",
        "image_size=160",
        "batch_size=4",
        "trainer=cpu",
        "trainer.precision=32-true",
    )
    trained = run("train", *keys, f"data.root={shapes}", epochs=30, latency_ms=10_000)
    assert trained["ap50"] > 0.3
    exported = run("export", ckpt=trained["ckpt"], int8="always")
    assert exported["megabytes"] < 4
    assert exported["ap50"] > exported["checkpoint_ap50"] - 0.15
    assert all(Detector.load(model["ckpt"]).engine.resize.fast_decode for model in (trained, exported))
    assert Detector.load(exported["ckpt"]).config["model"]["size"] == "slim"
    for keys, widths in (((), [32, 64]), (("model=nano", "model.size=full"), [64, 96, 128])):
        requested = compose_training_config(
            compose_request("train", quote_overrides([f"init_from={trained['ckpt']}", *keys]))
        )[0]
        assert (
            apply_recipe(requested, load_data(shapes).train, Hardware("cpu")).model.network["neck"]["widths"] == widths
        )


def test_a_large_jpeg_is_decoded_no_larger_than_it_is_needed(monkeypatch):
    write_image(path := Path("frame.jpg"), (1920, 1080))
    decoded, resize = [], Image.Image.resize
    monkeypatch.setattr(Image.Image, "resize", lambda image, *rest: decoded.append(image.size) or resize(image, *rest))
    assert [Resize(side, True, 32, True).load_image(path)[1] for side in (320, 640, 768, 896)] == [(1920, 1080)] * 4
    assert decoded == [(480, 270), (960, 540), (960, 540), (1920, 1080)]
