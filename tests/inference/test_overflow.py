"""Prediction gives every box above the threshold, however few rows the network's output has."""

from dataclasses import asdict
from importlib.util import find_spec

import numpy as np
import onnx
import pytest
import torch
from PIL import Image

from anchordet import Detector
from anchordet.boxes import PostProcessor
from anchordet.data.transforms.resizing import Resize
from anchordet.deployment import onnx_export
from anchordet.inference.overflow import POSTPROCESSOR_TARGET, add_overflow, postprocess_candidates, sort_detections
from anchordet.inference.runtimes.engine import Engine
from anchordet.inference.runtimes.onnx_candidates import add_candidate_outputs
from anchordet.inference.runtimes.sessions import create_openvino_runtime, open_session, wrap_session
from anchordet.inference.runtimes.static_graph import run_static_graph
from anchordet.inference.runtimes.torch_engine import run_network
from anchordet.inference.tiling import detect_in_tiles
from anchordet.metrics.iou import compute_iou
from anchordet.models.detectors import two_stage
from tests.helpers import QUICK, build_test_network

ANCHORS_PER_OBJECT = 6


def build_candidates(object_count):
    """Return a grid's true boxes, and (1, A, 4) boxes and (1, A, 2) scores with several anchors on each object."""
    corners = torch.cartesian_prod(torch.arange(20), torch.arange(20))[:object_count] / 20 + 0.005
    targets = torch.cat([corners, corners + 0.04], 1)
    boxes = targets.repeat(ANCHORS_PER_OBJECT, 1) + 0.001 * torch.randn(ANCHORS_PER_OBJECT * object_count, 4)
    is_class = torch.arange(object_count).repeat(ANCHORS_PER_OBJECT)[:, None] % 2 == torch.arange(2)
    return targets.numpy(), boxes[None], (is_class * (0.5 + 0.4 * torch.rand(len(boxes), 1)))[None]


def get_settings(postprocessor):
    return asdict(postprocessor) | {"_target_": POSTPROCESSOR_TARGET}


def run_postprocessor(postprocessor, boxes, scores):
    return [*(column.numpy() for column in postprocessor(boxes, scores)), boxes, scores]


@pytest.mark.parametrize("refine", [False, True])
def test_the_numpy_postprocessor_equals_the_networks(refine):
    corners = 0.9 * torch.rand(400, 2) - 0.05
    boxes, scores = torch.cat([corners, corners + 0.25 * torch.rand(400, 2)], 1), torch.rand(400, 3) ** 4
    postprocessor = PostProcessor(0.01, 0.6, 1200, min_size=0.02, refine=refine)
    expected = [column[0].numpy() for column in postprocessor(boxes[None], scores[None])]
    actual = sort_detections(postprocess_candidates(boxes.numpy(), scores.numpy(), asdict(postprocessor), 0.2))
    assert len(actual[1]) == (expected[1] >= 0.2).sum() > 200
    for column, expected_column in zip(actual, expected, strict=True):
        np.testing.assert_allclose(column, expected_column[: len(column)], atol=1e-4)


@pytest.mark.parametrize("object_count", [20, 95, 100, 101, 400])
@pytest.mark.parametrize(("refine", "shortlist"), [(False, None), (True, None), (True, 1)])
def test_each_object_has_one_box_and_the_networks_rows_are_unchanged(object_count, refine, shortlist):
    targets, *candidates = build_candidates(object_count)
    postprocessor = PostProcessor(0.01, 0.6, 100, refine=refine, shortlist=shortlist)
    limited = run_postprocessor(postprocessor, *candidates)
    boxes, scores, labels = (column[0] for column in add_overflow(limited, get_settings(postprocessor), 0.4))
    ious = compute_iou(targets[:, None], boxes[scores > 0])
    assert ious.shape == (object_count, object_count) and ious.max(1).min() > 0.8
    assert (labels[ious.argmax(1)] == np.arange(object_count) % 2).all()
    assert (np.diff(scores) <= 0).all()
    assert {tuple(box) for box in limited[0][limited[1] > 0]} <= set(map(tuple, boxes))


def test_the_detector_returns_every_box_above_the_users_threshold():
    postprocessor, (_, boxes, scores) = PostProcessor(0.01, 0.6, 100), build_candidates(300)
    config = {"model": {"network": {"postprocessor": get_settings(postprocessor)}}}
    output = run_postprocessor(postprocessor, boxes, scores / 10)
    detector, image = (
        Detector(Engine(lambda _: output, Resize(32), ["a", "b"], 0.04, config, None, 1)),
        Image.new("RGB", (9, 9)),
    )
    assert len(detector.predict(image)[0]) == len(next(detector.stream(iter([image])))) == 300
    assert len(detector.predict(image, max_detections=150)[0]) == 150
    config["model"]["proposals"] = True
    assert len(detector.predict(image)[0]) == 100


def test_a_tiled_frame_keeps_the_boxes_of_all_tiles():
    def detect_corner_grid(pixels):
        """100 boxes of 4 pixels, far from the seams."""
        corners = 300 + 10 * np.array(list(np.ndindex(10, 10)))
        boxes = np.hstack([corners, corners + 4]) / (pixels.shape[2:0:-1] * 2)
        return boxes[None], np.ones((1, 100)), np.zeros((1, 100), int)

    assert np.count_nonzero(detect_in_tiles(detect_corner_grid, np.zeros((1, 2048, 2048, 1), np.uint8), 160)[1]) == 400


@pytest.mark.parametrize("shortlist", [None, 2])
@pytest.mark.slow
def test_onnx_graphs_recover_the_checkpoints_boxes(shortlist):
    def build_network():
        torch.manual_seed(0)
        network = build_test_network(*QUICK, "model=ssd7x7").eval()
        network.postprocessor = PostProcessor(0.01, 0.6, 3, refine=True, shortlist=shortlist)
        torch.nn.init.normal_(network.head.scores[0].weight, std=0.05)
        return network

    network, pixels = build_network(), torch.randint(256, (1, 64, 64, 3), dtype=torch.uint8)
    settings = get_settings(network.postprocessor)
    expected = add_overflow(run_network(network, pixels), settings, 0.02)
    assert np.count_nonzero(expected[1]) > 20

    model = onnx_export.export_onnx(network, Resize(64)).SerializeToString()
    extended = add_candidate_outputs(model)
    assert len(onnx.load_from_string(extended).graph.output) == 5
    runtimes = [
        wrap_session(open_session(extended)),
        *([create_openvino_runtime(extended)] if find_spec("openvino") else []),
    ]
    outputs = [runtime.run(pixels.numpy()) for runtime in runtimes]
    if shortlist:
        graphs = onnx_export.export_static_onnx(build_network(), (64, 64))
        parts = (wrap_session(open_session(graph.SerializeToString())) for graph in graphs)
        outputs.append(run_static_graph(*parts, (64, 64), pixels.numpy()))
    for output in outputs:
        np.testing.assert_allclose(add_overflow(output, settings, 0.02)[1], expected[1], atol=1e-4)


@pytest.mark.parametrize(("object_score", "is_crowded"), [(0.0, True), (1.0, False)])
def test_a_crowded_image_gets_more_proposals(object_score, is_crowded, monkeypatch):
    monkeypatch.setattr(two_stage, "OBJECT_SCORE", object_score)
    keys = ("model=faster_rcnn", "model.network.proposer.keep=4", "model.network.roi_head.hidden=8")
    output = run_network(
        build_test_network(*QUICK, *keys, classes=1).eval(), torch.randint(256, (1, 64, 64, 3), dtype=torch.uint8)
    )
    assert (np.count_nonzero(output[1]) > 4) == is_crowded
