"""Which of a backbone's weights train."""

import pytest
import torch
from lightning.pytorch import Trainer

from anchordet import DetectionData, DetectionModule, run
from anchordet.checkpoints.format import Checkpoint


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ("frozen=0 backbone.pretrained=false", True),
        ("frozen=2 backbone.pretrained=false", True),
        ("frozen=0", True),
        ("frozen=2", False),
    ],
)
def test_large_depthwise_kernels_are_frozen_only_in_a_partly_frozen_pretrained_backbone(keys, expected, shapes):
    module, data = DetectionModule("auto", "context=null", "augment.flip=true", *keys.split()), DetectionData(shapes)
    Trainer(accelerator="cpu", barebones=True, limit_val_batches=0).validate(module, data, verbose=False)
    weights = list(module.network.backbone.parameters())
    assert {weight.requires_grad for weight in weights if weight.shape[1:] == (1, 5, 5)} == {expected}
    assert all(weight.requires_grad for weight in weights) is ("frozen=0" in keys)


def test_a_run_whose_large_kernels_were_frozen_resumes(shapes):
    keys = ("context=null", "backbone.pretrained=false", "image_size=64", "batch_size=2", "trainer=cpu")
    first = run("train", f"data.root={shapes}", *keys, "++backbone.train_large_kernels=false", "trainer.max_steps=1")
    content = torch.load(first["ckpt"])
    del content["hyper_parameters"]["backbone"]["train_large_kernels"]  # as in format 2
    torch.save(content, first["ckpt"])
    resumed = Checkpoint.load(run("train", "trainer.max_steps=2", resume=first["ckpt"])["ckpt"])
    large_kernels = [name for name, weight in resumed.weights.items() if weight.shape[1:] == (1, 5, 5)]
    assert (resumed.step, len(large_kernels)) == (2, 6)
    assert all(torch.equal(resumed.weights[name], content["state_dict"][f"network.{name}"]) for name in large_kernels)
