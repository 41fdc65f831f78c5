"""Synchronised batch norm computes the same function."""

from types import SimpleNamespace

import pytest
import torch
from lightning.pytorch.plugins import TorchSyncBatchNorm

from anchordet import UserError
from anchordet.training.sync_batchnorm import replace_sync_batchnorm_plugin
from tests.helpers import build_test_network


def make_strategy(device):
    return SimpleNamespace(_layer_sync=TorchSyncBatchNorm(), root_device=torch.device(device))


def test_sync_batchnorm_keeps_timms_activations():
    network, images = (
        build_test_network("model=fpn", "backbone=mobilenet", "image_size=64").eval(),
        torch.rand(1, 3, 64, 64),
    )
    expected, layer_types = network.backbone(255 * images), [type(layer) for layer in network.modules()]
    replace_sync_batchnorm_plugin(strategy := make_strategy("cuda"))
    network = strategy._layer_sync.apply(network)
    assert not any(isinstance(layer, torch.nn.BatchNorm2d) for layer in network.modules())
    torch.testing.assert_close(network.backbone(255 * images), expected, rtol=0, atol=0)

    state = {name: tensor + 1 for name, tensor in network.state_dict().items()}
    network.load_state_dict(state, assign=True)  # replaces the tensors, as a move to another device does
    network = strategy._layer_sync.revert(network)
    assert [type(layer) for layer in network.modules()] == layer_types
    torch.testing.assert_close(network.state_dict(), state)


def test_sync_batchnorm_on_cpus_is_refused():
    with pytest.raises(UserError, match="needs GPUs"):
        replace_sync_batchnorm_plugin(make_strategy("cpu"))
