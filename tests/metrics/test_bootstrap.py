from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

from anchordet.metrics import bootstrap
from anchordet.metrics.summary import compute_metrics
from anchordet.metrics.table import BoxTable
from tests.metrics.helpers import sample_scene


def copy_images(table, images):
    parts = [table[table.image == image] for image in images]
    return BoxTable.concatenate_tables([replace(part, image=0 * part.image + i) for i, part in enumerate(parts)])


@given(st.integers(0, 10_000), st.lists(st.integers(0, 3), min_size=1, max_size=6))
def test_weighted_resample_equals_copied_images(seed, images):
    detections, targets = sample_scene(seed)
    copied_targets = copy_images(targets, images)
    assume(not copied_targets.difficult.all())
    expected = compute_metrics(copy_images(detections, images), copied_targets, "abc", len(images), "voc07", False)
    weights = torch.tensor(np.bincount(images, minlength=4)[:, None]).float()
    scores = bootstrap.compute_resampled_scores(detections, targets, 3, weights)
    assert np.ravel([*scores.values()]) == pytest.approx([expected[k] for k in ("map", "ap50", "ap50_95")], abs=1e-5)


def test_intervals_are_independent_of_memory_limit(monkeypatch):
    detections, targets = sample_scene(0)
    arguments = [compute_metrics(detections, targets, "ab", 4, "voc07", False)], [detections], targets, 2
    (expected,) = bootstrap.compare_models(*arguments)
    monkeypatch.setattr(bootstrap, "MAX_WEIGHT_COUNT", 4 * 300)
    (batched,) = bootstrap.compare_models(*arguments)
    for key, interval in expected["intervals"].items():
        assert batched["intervals"][key] == pytest.approx(interval)
