"""The feature store's content and its disk limits."""

from types import SimpleNamespace

import pytest
import torch

from anchordet import UserError
from anchordet.data.loading.feature_store import FeatureKey, FeatureStore


def test_maps_of_any_shape_are_read_back_also_between_writes(tmp_path):
    store = FeatureStore(tmp_path)
    expected = {}
    for index, kind in enumerate(("teacher", "auxiliary", "teacher")):
        key = FeatureKey(kind, index)
        expected[key] = [torch.randn(5, 3, 2 + index).permute(1, 2, 0).half(), torch.randn(1, 2, 5).half()]
        store.write_maps(key, expected[key])
        torch.testing.assert_close({key: store.read_maps(key) for key in expected}, expected, rtol=0, atol=0)
    assert [key.image_index for key in store.keys["teacher"]] == [0, 2]
    assert not list(tmp_path.iterdir())


def test_processes_on_one_disk_divide_its_free_space(tmp_path, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=8e9))
    arguments = [torch.zeros(10, 10, 500)], 10_000  # 1 GB of float16
    assert [FeatureStore(tmp_path, count).check_capacity(*arguments) for count in (1, 2, 7)] == [4, 2, 1]
    with pytest.raises(UserError, match=r"need 8\.0 GB"):
        FeatureStore(tmp_path, 8).check_capacity(*arguments)
