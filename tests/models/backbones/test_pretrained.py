"""Where pretrained weights may come from, their licences, and what `check` and `train` say about a backbone."""

import re
from pathlib import Path

import pytest
import timm
from huggingface_hub import constants

from anchordet import UserError, run
from anchordet.config.builder import build_network
from anchordet.models.backbones import pretrained, vgg
from tests.helpers import compose_config, draw_scene, write_labelled_image

TIMM_BACKBONE = "anchordet.models.TimmBackbone"


@pytest.fixture
def timm_calls(monkeypatch):
    """Records (name, pretrained) for each timm model, and simulates a machine without a network."""
    create_model, calls = timm.create_model, []

    def create_offline(name, pretrained=False, **options):
        calls.append((name, pretrained))
        if pretrained or ":" in name:
            raise OSError("no route to host")
        return create_model(name, **options)

    monkeypatch.setattr(timm, "create_model", create_offline)
    return calls


def make_config(*overrides):
    return compose_config("model=fpn_lite", "backbone=test_resnet", "image_size=64", *overrides)


def nest_backbone(name):
    return {"_target_": TIMM_BACKBONE, "name": name, "strides": [16], "image_size": 64, "pretrained": True}


ROUTES = {
    "backbone": lambda config, name: config.backbone.update(name=name),
    "features": lambda config, name: config.model.features.update(name=name),
    "argument": lambda config, name: config.model.features.update(dilated_top=nest_backbone(name)),
    "network": lambda config, name: config.model.network["head"].update(unused=[nest_backbone(name)]),
    "positional": lambda config, name: config.model.network.update(
        neck={"_target_": TIMM_BACKBONE, "_args_": [name], "strides": [16], "image_size": 64}
    ),
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("address", ["local-dir:weights", "hf-hub:owner/model", "test_resnet.x/../y"])
def test_a_config_cannot_give_timm_an_address(route, address, timm_calls):
    ROUTES[route](config := make_config(), address)
    with pytest.raises(UserError, match="any timm model's name"):
        build_network(config, 1, pretrained=False)
    assert address not in [name for name, _ in timm_calls]


def test_building_for_a_checkpoint_downloads_nothing(timm_calls, monkeypatch):
    monkeypatch.setattr(vgg, "load_vgg16_weights", lambda: pytest.fail("VGG16's weights were requested"))
    config = make_config()
    vgg16 = {"_target_": "anchordet.models.Vgg16", "strides": [8], "image_size": 64, "pretrained": True}
    config.model.features.update(pretrained=True, dilated_top=[nest_backbone("test_efficientnet"), vgg16])
    build_network(config, 1, pretrained=False)
    assert set(timm_calls) == {("test_resnet", False), ("test_efficientnet", False)}


def test_the_hub_timeout_is_capped_during_a_download(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 10**9)
    with pretrained.translate_download_errors("name"):
        assert constants.HF_HUB_ETAG_TIMEOUT == pretrained.MAX_TIMEOUT_SECONDS
    assert constants.HF_HUB_ETAG_TIMEOUT == 10**9


def test_missing_weights_name_the_key_that_avoids_them(timm_calls):
    with pytest.raises(UserError, match=r"(?s)huggingface\.co.*backbone\.pretrained=false"):
        build_network(make_config(), 1, pretrained=True)
    with pytest.raises(UserError, match=r"(?s)test_vit.*huggingface\.co.*context=null"):
        build_network(compose_config("context.backbone=test_vit", "context.image_size=64"), 1, False, True)
    with pytest.raises(UserError, match=r"Choices: test_resnet\.r160_in1k"):
        build_network(make_config("backbone.name=test_resnet.typo"), 1, pretrained=True)


@pytest.mark.parametrize(
    ("overrides", "message_count"),
    [
        (["backbone.name=convnextv2_atto"], 1),
        (["backbone.name=convnextv2_atto", "backbone.pretrained=false"], 0),
        ([], 0),
    ],
)
def test_a_non_commercial_backbone_says_so_once(overrides, message_count, capsys):
    pretrained.log_licence_restriction.cache_clear()
    for _ in range(2):
        build_network(make_config(*overrides), 1, pretrained=False)
    assert capsys.readouterr().err.count("non-commercial use only (timm lists 'cc-by-nc-4.0')") == message_count


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["backbone=test_vit", "backbone.pretrained=false"], r"context\.backbone=test_vit, or use model=fpn"),
        (["backbone=convnext_atto_rms"], r"^timm has no pretrained weights.*backbone\.pretrained=false$"),
        (["trainer.max_step=3"], r"trainer\.max_steps"),
        (["init_from=voc", "backbone=resnet18"], "Add backbone=mobilenetv4"),
        (["teacher=absent.ckpt"], "absent.ckpt is not a file"),
    ],
)
def test_check_refuses_what_train_refuses(overrides, expected, shapes, timm_calls):
    messages = []
    for command in ("check", "train"):
        with pytest.raises(UserError, match=expected) as error:
            run(command, f"data.root={shapes}", *overrides)
        messages.append(str(error.value))
    assert messages[0] == messages[1]
    assert not Path("outputs").exists()


def test_check_says_that_train_would_stop_without_training_objects(shapes, capsys):
    run("check", f"data.root={shapes}", "data.train_split=val")
    assert "train would stop, since there are no objects in the 0 training images" in capsys.readouterr().out


def write_scenes(box_side=0.4, mode="RGB"):
    for index in range(30):
        write_labelled_image(f"data/{index}.png", draw_scene(index).convert(mode), (0, 0.5, 0.5, box_side, box_side))


def get_context_line(capsys, *overrides):
    run("check", "data.root=data", "trainer=cpu", *overrides)
    return next(iter(re.findall("Context: .*", capsys.readouterr().out)), None)


@pytest.mark.parametrize("key", ["minutes", "epochs", "trainer.max_steps"])
def test_the_announced_budget_is_enough_for_dinov2(key, capsys):
    write_scenes()
    line = get_context_line(capsys, f"{key}={1 if 'steps' in key else 0.001}")
    assert "no DINOv2, since this run is too short" in line
    assert "auxiliary backbone vit_" in get_context_line(capsys, re.search(rf"{key}=[\d.]+", line)[0])


@pytest.mark.parametrize(("options", "reason"), [({"mode": "L"}, "greyscale"), ({"box_side": 0.03}, "too small")])
def test_data_that_does_not_suit_dinov2_is_named(options, reason, capsys):
    write_scenes(**options)
    assert reason in get_context_line(capsys, "minutes=100")
    assert get_context_line(capsys, "context=null") is None


@pytest.mark.slow
def test_train_says_why_it_uses_no_dinov2(shapes, capsys):
    run("train", f"data.root={shapes}", "trainer=cpu", "trainer.max_steps=1", "batch_size=2", "image_size=96")
    assert "no DINOv2, since this run is too short" in capsys.readouterr().out


@pytest.mark.slow
def test_the_demo_is_not_advised_to_train_longer_for_dinov2(capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    run("check")
    assert "no DINOv2, since the demo set needs none" in capsys.readouterr().out
