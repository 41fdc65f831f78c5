"""Training, exporting and resuming with an auxiliary backbone (`context`)."""

import time
from pathlib import Path

import pytest
import torch

from anchordet import Detector, UserError, run
from anchordet.checkpoints.format import Checkpoint
from anchordet.checkpoints.transfer import transfer_weights
from anchordet.data.loading import datamodule
from anchordet.data.loading.feature_store import FeatureStore
from tests.helpers import draw_scene, load_data, load_weights
from tests.mock_gpu import mock_gpus

CONTEXT = ("model=auto", "context.backbone=test_vit", "context.image_size=96", "image_size=192", "batch_size=4")
CPU = ("trainer=cpu", "trainer.precision=32-true", "logger=none")


@pytest.fixture(scope="module", autouse=True)
def _disable_download():
    """The tiny transformer keeps seeded random weights."""
    import timm

    def create_model(name, pretrained=False, **options):
        if name != "test_vit":
            return create(name, pretrained, **options)
        with torch.random.fork_rng():
            torch.manual_seed(0)
            return create(name, **options)

    create = timm.create_model
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(timm, "create_model", create_model)
        yield


@pytest.fixture(scope="module")
def tuned(shapes, build_once, _disable_download):
    keys = (*CONTEXT, *CPU, f"data.root={shapes}", "epochs=10")
    return build_once("auxiliary", lambda directory: run("train", *keys, output_dir=directory))


@pytest.mark.parametrize(
    ("keys", "message"),
    [(("context.backbone=resnet18",), "plain vision transformer"), (("context.backbone=hf-hub:a/b",), "Unknown")],
)
def test_an_auxiliary_backbone_must_be_a_transformer_of_timms(shapes, keys, message):
    with pytest.raises(UserError, match=message):
        run("train", "model=auto", *CPU, *keys, f"data.root={shapes}", "backbone.pretrained=false", epochs=1)


def test_a_new_auxiliary_backbone_leaves_the_pretrained_boxes_as_they_were(tuned):
    starter, images = Checkpoint.load("voc"), 255 * torch.rand(1, 3, 96, 160)
    network = transfer_weights(Checkpoint.load(tuned["ckpt"]).config, starter.classes, starter)[0].eval()
    plain = starter.build_network().eval()
    torch.testing.assert_close(*(x.compute_outputs(x.backbone(images), (96, 160))[:2] for x in (network, plain)))


def test_the_transformer_sees_a_frame_at_its_own_size(tuned):
    context = Checkpoint.load(tuned["ckpt"]).build_network().backbone.context
    assert context(torch.zeros(1, 3, 192, 384)).shape[2:] == (96 // 16, 2 * 96 // 16)


def test_slow_features_leave_time_for_training(shapes, monkeypatch):
    now = time.monotonic
    delays = []

    def delay_batch(batch):
        delays.append(100 * (len(delays) < 3))  # the three batches of feature extraction
        return batch

    monkeypatch.setattr(time, "monotonic", lambda: now() + sum(delays))
    monkeypatch.setattr(datamodule, "unpack_batch", delay_batch)
    done = run("train", *CONTEXT, *CPU, f"data.root={shapes}", minutes=2, epochs=1)
    assert sum(delays) > 120
    assert Checkpoint.load(done["ckpt"]).step == 3


def test_the_auxiliary_backbone_is_learnt_from_and_travels_in_the_checkpoint(tuned):
    assert tuned["ap50"] > 0.4
    assert load_weights(tuned["ckpt"])["neck.context.outputs.0.weight"].any()
    assert run("evaluate", ckpt=tuned["ckpt"], trainer="cpu")["ap50_95"] == pytest.approx(tuned["ap50_95"], abs=1e-4)


def test_an_exported_auxiliary_backbone_takes_any_shape(tuned):
    pytest.importorskip("onnxscript")
    ours, exported = (Detector.load(path, "cpu") for path in (tuned["ckpt"], run("export", ckpt=tuned["ckpt"])["ckpt"]))
    for size in ((300, 200), (100, 400)):
        a, b = (detector.predict(draw_scene(1, size), 0)[0] for detector in (ours, exported))
        assert a.scores[:3] == pytest.approx(b.scores[:3], abs=1e-3)


@pytest.mark.parametrize("cached", [True, False])
def test_a_resumed_run_ends_as_an_uninterrupted_one(shapes, cached):
    keys = (*CONTEXT, *CPU, f"data.root={shapes}", f"context.cached={cached}", "epochs=2")
    early = ("+callbacks.early._target_=lightning.pytorch.callbacks.ModelCheckpoint", "+callbacks.early.dirpath=early")
    early += ("+callbacks.early.every_n_train_steps=4", "+callbacks.early.save_top_k=-1")
    whole = run("train", *keys, *early)
    resumed = run("train", resume=next(Path("early").iterdir()), output_dir="again", trust="lightning")
    torch.testing.assert_close(load_weights(resumed["ckpt"]), load_weights(whole["ckpt"]), rtol=0, atol=0)


def test_an_auxiliary_backbone_exports_as_a_static_float16_graph(tuned):
    pytest.importorskip("onnxscript")
    exported = run("export", ckpt=tuned["ckpt"], nms=False, fp16=True)
    assert exported["ap50"] == pytest.approx(exported["checkpoint_ap50"], abs=0.05)


def test_two_processes_train_with_an_auxiliary_backbone(shapes):
    two = run("train", *CONTEXT, *CPU, f"data.root={shapes}", devices=2, epochs=2)
    assert load_weights(two["ckpt"])["neck.context.outputs.0.weight"].any()
    assert run("evaluate", ckpt=two["ckpt"], trainer="cpu")["ap50"] == pytest.approx(two["ap50"], abs=0.01)


@pytest.mark.parametrize("cached", ["null", "true"])
def test_an_auxiliary_backbone_trains_and_predicts_on_a_gpu(shapes, cached):
    keys = ("trainer=gpu", "trainer.workers=0", "trainer.benchmark=false", f"context.cached={cached}")
    with mock_gpus():
        ckpt = run("train", *CONTEXT, *keys, f"data.root={shapes}", epochs=0.7)["ckpt"]
        assert run("evaluate", ckpt=ckpt, trainer="gpu")["images"] == 5
    assert Checkpoint.load(ckpt).config.context.cached == (cached == "true")


def test_init_from_keeps_the_auxiliary_backbone_and_what_it_learnt(tuned, shapes):
    keys = (*CPU, f"data.root={shapes}", "epochs=0.1", "optimiser.lr=0", "context.image_size=64")
    again, name = run("train", *keys, init_from=tuned["ckpt"]), "neck.context.outputs.0.weight"
    assert Checkpoint.load(again["ckpt"]).config.context.backbone == "test_vit"
    assert torch.equal(load_weights(again["ckpt"])[name], load_weights(tuned["ckpt"])[name])


def test_a_coarse_level_caches_the_features_that_prediction_computes(shapes, monkeypatch):
    cached = {}
    write_maps = FeatureStore.write_maps

    def record_maps(store, key, maps):
        cached[key.image_index] = maps
        write_maps(store, key, maps)

    monkeypatch.setattr(FeatureStore, "write_maps", record_maps)
    keys = (*CONTEXT, *CPU, f"data.root={shapes}", "windows.coarse_scales=[0.5]", "trainer.max_steps=2")
    detector, computed = Detector.load(run("train", *keys)["ckpt"], "cpu"), []
    detector.engine.auxiliary_backbone.register_forward_hook(lambda _, __, features: computed.append(features[0]))
    levels = cached[0]
    detector.predict(load_data(shapes).train[0].image)
    assert len(levels) == 2
    for maps, features in zip(levels, computed, strict=True):
        torch.testing.assert_close(maps.float(), features.permute(1, 2, 0), atol=0.02, rtol=0.01)
