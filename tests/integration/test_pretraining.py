"""The pretraining experiments."""

import numpy as np
import pytest
import torch

from anchordet import Detector, UserError, run
from anchordet.checkpoints.format import Checkpoint
from tests.helpers import (
    load_weights,
)

SMALL_RUN = (
    "distillation.backbone=test_vit",
    "+distillation.pretrained=false",
    "image_size=96",
    "windows.size=64",
    "batch_size=4",
    "trainer=cpu",
    "trainer.precision=32-true",
)


def test_coco_pretraining_resumes_exactly_and_predicts_without_its_teacher(shapes):
    overrides = (
        "experiment=coco_pretrain",
        *SMALL_RUN,
        "trainer.cache_images=true",
        f"data.root={shapes}",
        "epochs=1.4",
    )
    complete = run("train", *overrides)["ckpt"]
    stop = ("+callbacks.stop._target_=tests.helpers.StopAt", "+callbacks.stop.step=2")
    interrupted = run("train", *overrides, *stop)["ckpt"]
    assert not torch.equal(
        load_weights(interrupted)["head.scores.0.weight"], load_weights(complete)["head.scores.0.weight"]
    )
    run("train", "callbacks.stop.step=99", resume=interrupted, trust="tests.helpers")
    torch.testing.assert_close(load_weights(interrupted), load_weights(complete))
    assert np.isfinite(Detector.load(complete, "cpu").predict(shapes / "JPEGImages/val_0000.jpg", 0)[0].boxes).all()


def test_distillation_is_rejected_for_a_model_without_crops(shapes):
    with pytest.raises(UserError, match="distillation needs model=auto"):
        run("train", "model=ssd7x7", "+distillation={backbone:test_vit,fraction:0.5}", f"data.root={shapes}")


def test_voc_pretraining_makes_a_checkpoint_with_the_weight_names_of_the_shipped_one(shapes):
    overrides = (f"data.root={shapes}", "backbone.pretrained=false", "epochs=0.6")
    path = run("train", "experiment=voc_pretrain", *SMALL_RUN, *overrides)["ckpt"]
    checkpoint = Checkpoint.load(path)
    assert checkpoint.config.model.starter is None
    assert checkpoint.config.distillation.fraction > 0
    assert checkpoint.classes == ["circle", "square", "triangle"]
    assert all(tensor.isfinite().all() for tensor in checkpoint.weights.values())
    assert checkpoint.weights.keys() == load_weights("voc").keys()
