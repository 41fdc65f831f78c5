import importlib
import pkgutil
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image

import benchmarks
from anchordet.data.discovery.dataset_index import DatasetIndex
from anchordet.inference.runtimes.sessions import Runtime
from benchmarks import baseline_onnx, baselines, components
from benchmarks.harness import run_benchmark
from benchmarks.samples import write_split
from benchmarks.setting import BenchmarkConfig, Setting
from tests.helpers import build_test_network, load_data, sample_boxes


@pytest.mark.slow
@pytest.mark.parametrize("model", ["ssd7x7", "rpn", "ssd300", "faster_rcnn"])
def test_baseline_trains_same_layers(model):
    network = build_test_network(f"model={model}", *["image_size=64"] * (model != "ssd300"))
    network.freeze_backbone(3)
    baseline = baselines.build_baseline(model, network, 64, 3)
    if model != "ssd300":  # whose forward pass has a test of its own
        target = {"boxes": 64 * sample_boxes(2), "labels": torch.tensor([1, 2])}
        assert sum(baseline([torch.rand(3, 64, 64)], [target]).values()) > 0
    trainable_counts = [
        sum(p.numel() for p in module.parameters() if p.requires_grad) for module in (network, baseline)
    ]
    assert trainable_counts[1] == pytest.approx(
        trainable_counts[0], rel=0.002
    )  # its second stage has offsets for each class


def prepare_mock_case(throughputs, setting):
    return iter(throughputs).__next__


@pytest.mark.slow
def test_benchmark_excludes_warm_up_and_compares_medians(shapes, tmp_path, capsys):
    cases = {"fast": partial(prepare_mock_case, [1000, 6, 9, 5]), "slow": partial(prepare_mock_case, [1000, 2, 1, 4])}
    run_benchmark(cases, Setting(BenchmarkConfig(root=shapes), tmp_path))
    fast, slow = (line.split() for line in capsys.readouterr().out.splitlines())
    assert (fast[:5], fast[-1]) == (["fast", "6", "(5", "to", "9)"], "1.00x")
    assert (slow[:5], slow[-1]) == (["slow", "2", "(1", "to", "4)"], "3.00x")


def test_mosaic_keeps_every_box_in_its_tile(shapes, tmp_path):
    source = load_data(shapes).train[0]
    (record,) = DatasetIndex(write_split([source], tmp_path / "train", 1, "crowded")).read_records("all")
    assert len(record.names) == 64 * len(source.names)
    assert record.normalised_boxes[-1] * 8 - 7 == pytest.approx(source.normalised_boxes[-1], abs=0.01)


def test_yolo_baseline_removes_padding_and_applies_nms(monkeypatch):
    def find_red(images):
        assert images.shape == (1, 3, 64, 96)
        ys, xs = np.nonzero(images[0, 0] - images[0, 1] > 0.5)
        box = [(xs.min() + xs.max() + 1) / 2, (ys.min() + ys.max() + 1) / 2, np.ptp(xs) + 1, np.ptp(ys) + 1]
        return [np.array([[[*box, 0.1, 0.9], [*box, 0.1, 0.8], [5, 5, 4, 4, 0.2, 0.1]]], np.float32).transpose(0, 2, 1)]

    monkeypatch.setattr(baseline_onnx, "open_session", lambda _: None)
    monkeypatch.setattr(baseline_onnx, "wrap_session", lambda _: Runtime("red", find_red))
    (image := Image.new("RGB", (192, 100))).paste("red", (40, 20, 100, 60))
    image.save("red.png")
    (prediction,) = baseline_onnx.Yolo("any.onnx", 96, ["cat", "dog"]).predict("red.png")
    assert (prediction.labels, prediction.boxes.tolist()) == (["dog"], [[40, 20, 100, 60]])


@pytest.mark.slow
def test_every_module_imports():
    names = [f"benchmarks.{module.name}" for module in pkgutil.iter_modules(benchmarks.__path__)]
    assert "benchmarks.accuracy" in names
    assert all(importlib.import_module(name).__doc__ for name in names)


@pytest.mark.slow
@pytest.mark.parametrize("use_anchordet", [True, False])
def test_augmentation_case_runs(use_anchordet, shapes, tmp_path, monkeypatch):
    monkeypatch.setattr(components, "keep_freed_memory", lambda: None)  # these two would affect later tests
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    assert components.prepare_augmentation(use_anchordet, Setting(BenchmarkConfig(root=shapes), tmp_path))() > 0
