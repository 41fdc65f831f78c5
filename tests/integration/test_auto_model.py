"""model=auto through every command, and the parts and weights that only it has."""

from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image

from anchordet import Detector, UserError, run
from anchordet.checkpoints.format import VOC_CHECKPOINT_PATH, Checkpoint
from anchordet.data.loading.batch_builder import CropBatchBuilder
from anchordet.deployment.agreement import compute_agreement
from anchordet.inference import tiling
from anchordet.models import MobileBackbone
from anchordet.models.kernels.conv_bn import fuse_conv_bn
from anchordet.training import schedule
from benchmarks.accuracy import run_benchmark
from tests.helpers import SMALL_AUTO, build_test_network, compose_config, load_weights
from tests.training.weight_check import CHECK_SYNCHRONISATION


def get_first_image(root):
    return sorted((root / "JPEGImages").iterdir())[0]


def test_the_pretrained_checkpoint_learns_new_classes_in_a_few_steps(trained):
    assert trained["ap50"] > 0.7
    assert 0.45 < trained["ap50_95"] < trained["ap50"]
    assert run("evaluate", ckpt=trained["ckpt"], trainer="cpu")["ap50_95"] == pytest.approx(
        trained["ap50_95"], abs=0.01
    )


def test_the_best_checkpoint_is_chosen_by_ap50_95(trained):
    best = torch.load(Path(trained["ckpt"]).with_name("best.ckpt"), weights_only=True)["callbacks"]["BestCheckpoint"]
    assert best["monitor"] == "val/ap50_95"
    assert best["best_model_score"] == pytest.approx(trained["ap50_95"])


@pytest.mark.parametrize("int8", [False, True])
def test_an_exported_file_scores_as_its_checkpoint(trained, int8):
    onnx = pytest.importorskip("onnx")
    exported = run("export", ckpt=trained["ckpt"], int8=int8 and "always")["ckpt"]
    assert any(node.op_type == "QuantizeLinear" for node in onnx.load(exported).graph.node) == int8
    assert Detector.load(exported).config["windows"] == Detector.load(trained["ckpt"]).config["windows"]
    assert run("evaluate", ckpt=exported)["ap50_95"] == pytest.approx(trained["ap50_95"], abs=0.1 if int8 else 0.01)


def test_tiles_find_what_one_pass_finds(trained, shapes, monkeypatch):
    size = Checkpoint.load(trained["ckpt"]).config.image_size
    detector, sheet = Detector.load(trained["ckpt"], "cpu", 3 * size), Image.new("RGB", (3 * size, 3 * size))
    for number, path in enumerate(sorted((shapes / "JPEGImages").iterdir())[:9]):
        sheet.paste(Image.open(path).resize((size, size)), (number % 3 * size, number // 3 * size))
    whole = detector.predict(sheet, 0.3)
    monkeypatch.setattr(tiling, "MAX_BATCH_PIXELS", 1)
    monkeypatch.setattr(tiling, "TILE_SIZE", 2 * size)
    tiled = detector.predict(sheet, 0.3)
    assert len(whole[0]) >= 9
    assert abs(len(tiled[0]) - len(whole[0])) <= 1
    assert compute_agreement(whole, tiled, 0.9, 0.1) == 1


def test_two_processes_train_on_crops(shapes):
    two = run("train", *SMALL_AUTO, CHECK_SYNCHRONISATION, f"data.root={shapes}", devices=2, epochs=10)
    assert two["images"] == 5
    assert two["ap50"] > 0.3
    assert run("evaluate", ckpt=two["ckpt"], trainer="cpu")["ap50"] == pytest.approx(two["ap50"], abs=0.01)


def test_voc_is_a_ready_detector(shapes):
    detector = Detector.load("voc", "cpu")
    assert len(detector.classes) == 20
    assert len(detector.predict(get_first_image(shapes), 0)[0])
    assert Checkpoint.load("voc").config.model == compose_config("model=auto").model
    assert VOC_CHECKPOINT_PATH.stat().st_size < 15e6
    with pytest.raises(UserError, match="init_from=voc"):
        run("train", resume="voc")


def test_init_from_voc_is_what_auto_does(shapes):
    keys = (*SMALL_AUTO[1:], f"data.root={shapes}", "epochs=1")
    plain, named = (load_weights(run("train", *keys, start)["ckpt"]) for start in ("model=auto", "init_from=voc"))
    torch.testing.assert_close(plain, named, rtol=0, atol=0)


def test_the_norms_keep_their_statistics_at_the_end(trained):
    steps, counts = Checkpoint.load(trained["ckpt"]).step, "neck.edges.layer.norm.num_batches_tracked"
    assert load_weights(trained["ckpt"])[counts] - load_weights("voc")[counts] == pytest.approx(0.7 * steps, abs=1.5)


def test_crops_settle_at_the_same_step_with_workers(shapes):
    keys = (*SMALL_AUTO, f"data.root={shapes}", "trainer.max_steps=4", "windows.settle=0.4")
    expected, actual = (load_weights(run("train", *keys, f"trainer.workers={count}")["ckpt"]) for count in (0, 2))
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)
    with pytest.raises(AssertionError):
        torch.testing.assert_close(load_weights(run("train", *keys, "windows.settle=0")["ckpt"]), expected)


def test_crops_settle_by_the_time_limit_too(shapes, monkeypatch):
    fractions = []
    build_batch = CropBatchBuilder.build_training_batch
    monkeypatch.setattr(
        CropBatchBuilder, "build_training_batch", lambda *args: fractions.append(args[-1]) or build_batch(*args)
    )
    monkeypatch.setattr(schedule, "compute_fraction_done", lambda trainer, _: trainer.global_step / 4)
    run("train", *SMALL_AUTO, f"data.root={shapes}", minutes=10)
    assert fractions == [0, 0.25, 0.5, 0.75]


def test_check_shows_the_scale(shapes, capsys):
    run("check", *SMALL_AUTO, f"data.root={shapes}")
    assert "so it trains on crops of" in " ".join(capsys.readouterr().out.split())


def test_folding_changes_neither_maps_nor_gradients():
    name = compose_config("model=auto").backbone["name"]
    torch.manual_seed(1)
    backbone = MobileBackbone(name, [4, 8, 16, 32], 64, pretrained=False)
    plain = timm.create_model(name, features_only=True, out_indices=[1, 2, 3, 4]).eval()
    for ours, theirs in zip(backbone.body.state_dict().values(), plain.state_dict().values(), strict=True):
        theirs.copy_(ours.uniform_(0.5, 1) if ours.ndim == 1 else ours)
    x = torch.randn(2, 3, 64, 96, requires_grad=True)
    results = [(maps, torch.autograd.grad(maps[-1].mean(), x)) for maps in (backbone.maps(x), plain(x))]
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)
    fuse_conv_bn(backbone)
    assert not any(isinstance(layer, torch.nn.BatchNorm2d) for layer in backbone.modules())
    torch.testing.assert_close(backbone.maps(x), results[1][0], rtol=1e-3, atol=1e-3)


def test_anchors_keep_their_pixels_at_any_image_size():
    for size in (224, 1024):
        network = build_test_network("model=auto", f"image_size={size}").eval()
        anchors = network.compute_outputs(network.backbone(torch.zeros(1, 3, 70, 100)), (70, 100))[2]
        assert ((anchors[0, :, 2] - anchors[0, :, 0]) * 100).round().unique().tolist() == [32, 64, 128]


def test_the_benchmark_scores_a_baselines_files(trained, shapes):
    run("evaluate", ckpt=trained["ckpt"], trainer="cpu", output_dir=f"baseline/{shapes.name}")
    rows = run_benchmark([shapes], 0.01, Path("baseline"))
    assert rows[shapes.name][3:] == pytest.approx((trained["ap50"], trained["ap50_95"]), abs=0.02)
    assert np.array_equal(rows["mean"], rows[shapes.name])
