"""The compression of a teacher's features."""

import pytest
import torch

from anchordet.training.distillation.cached import TARGET_CHANNELS, PcaProjection


@pytest.mark.parametrize("channels", [8, 200])
def test_compression_keeps_what_differs_between_images_and_drops_position(channels):
    position, kinds = 10 * torch.randn(channels, 1, 1) * torch.linspace(0, 1, 16), torch.randn(2, channels, 1, 1)
    maps = [(position + kinds[i % 2]).expand(-1, 16, -1) for i in range(4)]
    one, other = (PcaProjection(maps)(features).float().flatten(0, 1) for features in maps[:2])
    assert one.shape == (256, TARGET_CHANNELS)
    assert torch.cosine_similarity(one, one[:1]).min() > 0.99
    assert torch.cosine_similarity(one, other).max() < -0.99
