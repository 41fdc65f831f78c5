"""The learning rate schedule."""

import pytest

from anchordet.training.schedule import compute_lr_factor
from tests.helpers import compose_config


def test_schedules():
    assert compute_lr_factor(0, 0, 0.05, None) < 0.02 < 0.99 < compute_lr_factor(50, 0.05, 0.05, None)
    assert compute_lr_factor(500, 0.75, 0.05, None, "linear") == pytest.approx(0.25)
    assert compute_lr_factor(500, 0.5, 0.05, None) == pytest.approx(0.5)
    drops = compose_config("experiment=tutorial").optimiser.drops
    rates = [compute_lr_factor(100, (epoch + 0.01) / 230, 0, drops) for epoch in (149, 150, 189, 190)]
    assert rates == pytest.approx([1, 0.1, 0.1, 0.01])
