"""Exported files on other runtimes, other devices and the small install."""

import json
import os
import re
import subprocess
import sys
from importlib.metadata import distribution
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from PIL import Image

from anchordet import Detector, UserError
from anchordet.deployment.agreement import compute_agreement
from anchordet.inference import tiling
from anchordet.inference.runtimes import sessions
from anchordet.inference.runtimes.static_graph import run_static_graph
from anchordet.system.timing import measure_latencies
from benchmarks import deployment
from tests.helpers import draw_scene, write_file

MANUAL = (Path(__file__).parents[2] / "docs/export.md").read_text()
PLAIN = {"Conv", "Relu", "Add", "Sub", "Mul", "Div", "Exp", "Sigmoid", "Clip"}
PLAIN |= {"Resize", "Reshape", "Transpose", "Concat", "Slice"}


@pytest.fixture(scope="module")
def original():
    return Detector.load("voc", "cpu", 128)


@pytest.fixture
def photo(shapes):
    """Of the static graph's proportions."""
    Image.open(shapes / "JPEGImages/train_0000.jpg").crop((0, 0, 320, 192)).save("photo.jpg")
    return "photo.jpg"


def assert_same_detections(actual, expected):
    assert actual.labels[:3] == expected.labels[:3] != []
    np.testing.assert_allclose(actual.boxes[:3], expected.boxes[:3], atol=0.05)
    np.testing.assert_allclose(actual.scores[:3], expected.scores[:3], atol=1e-3)


def test_a_static_graph_has_fixed_shapes_and_plain_operators(static):
    graph = onnx.load(static["ckpt"]).graph
    assert {node.op_type for node in graph.node} <= PLAIN
    shapes = [[side.dim_value for side in port.type.tensor_type.shape.dim] for port in (*graph.input, *graph.output)]
    anchors = 12 * 20 + 6 * 10 + 3 * 5
    assert shapes == [[1, 3, 96, 160], [1, anchors, 4], [1, anchors, 20]]
    assert "ap50" not in static  # the shapes are none of its classes
    with pytest.raises(UserError, match="fixed at image_size=128"):
        Detector.load(static["ckpt"], image_size=256)


@pytest.mark.parametrize("runtime", ["onnxruntime", "openvino"])
def test_each_runtime_gives_the_checkpoints_boxes(runtime, static, original, exported, trained, photo):
    if not find_spec(runtime):
        pytest.skip(f"{runtime} is not installed")
    for path, checkpoint in ((static["ckpt"], original), (exported["ckpt"], Detector.load(trained["ckpt"], "cpu"))):
        detector = Detector.load(path, "cpu", runtime=runtime)
        assert detector.runtime == runtime
        images = [photo, Image.open(photo).transpose(Image.Transpose.FLIP_LEFT_RIGHT), photo]
        for actual, expected in zip(detector.predict(images, 0), checkpoint.predict(images, 0), strict=True):
            assert_same_detections(actual, expected)


def test_the_manuals_ncnn_program_gives_the_checkpoints_boxes(static, original, photo):
    pytest.importorskip("ncnn")
    Path("model.onnx").symlink_to(static["ckpt"])
    converter = Path(pytest.importorskip("pnnx").__file__).with_name("pnnx")
    subprocess.run([converter, "model.onnx", "fp16=0"], check=True, capture_output=True)
    names = {}
    exec(re.findall(r"```python\n(import base64.*?)```", MANUAL, re.DOTALL)[0], names)
    (expected,) = original.predict(photo, 0, agnostic_nms=False)
    np.testing.assert_allclose(names["boxes"][0, :3] * ([320, 192] * 2), expected.boxes[:3], atol=0.05)
    assert names["labels"][0, :3].tolist() == expected.class_ids[:3].tolist()


@pytest.mark.parametrize("size", [(90, 160), (400, 96), (160, 96)])
def test_other_proportions_are_padded_and_not_stretched(size):
    def find_red(images):
        ys, xs = np.nonzero(images[0, 0] - images[0, 1] > 128)
        return np.array([[[xs.min() / 160, ys.min() / 96, (xs.max() + 1) / 160, (ys.max() + 1) / 96]]]), xs, ys

    def network(images):
        box, xs, ys = find_red(images)
        assert images.shape == (1, 3, 96, 160) and abs(np.ptp(xs) - np.ptp(ys)) <= 1
        return box, np.ones((1, 1, 1))

    pixels = np.zeros((1, size[1], size[0], 3), np.uint8)
    pixels[0, 20:70, 30:80, 0] = 255
    parts = sessions.Runtime("network", network), sessions.Runtime("nms", lambda *candidates: candidates)
    boxes, *_ = run_static_graph(*parts, (96, 160), pixels)
    assert boxes[0, 0] * (size * 2) == pytest.approx([30, 20, 80, 70], abs=2)


def test_a_static_graph_for_large_frames_fits_every_tile():
    shapes = []

    def record(pixels):
        shapes.append(pixels.shape[1:3])
        return np.zeros((1, 1, 4)), np.zeros((1, 1)), np.zeros((1, 1), int)

    tiling.detect_in_tiles(record, np.zeros((1, 1504, 4000, 1), np.uint8), 160)
    assert len(shapes) == 8 and tiling.get_max_tile_shape((1504, 4000), 160) == tuple(np.max(shapes, 0))
    assert tiling.get_max_tile_shape((1504, 4000), None) == (1504, 4000)


def test_a_static_file_tiles_as_its_checkpoint(static, original, photo, monkeypatch):
    monkeypatch.setattr(tiling, "MAX_BATCH_PIXELS", 1)
    monkeypatch.setattr(tiling, "TILE_SIZE", 96)  # with their margins, both tiles are still the whole frame
    detector = Detector.load(static["ckpt"])
    assert detector.config["windows"] == original.config["windows"]
    assert compute_agreement(original.predict(photo, 0), detector.predict(photo, 0), 0.98, 0.002) == 1


@pytest.mark.parametrize(
    ("seconds", "expected"), [([2, 1], "openvino"), ([1, 2], "onnxruntime"), ([1, 0.95], "onnxruntime")]
)
def test_openvino_is_used_only_above_the_minimum_speedup(seconds, expected, exported, monkeypatch):
    monkeypatch.setattr(sessions, "has_openvino", lambda: True)
    monkeypatch.setattr(sessions, "create_openvino_runtime", lambda _: sessions.Runtime("openvino", lambda _: []))
    monkeypatch.setattr(sessions, "measure_latencies", lambda calls, _: [call() for call in calls] and seconds)
    assert Detector.load(exported["ckpt"], "cpu").runtime == expected


def test_a_broken_openvino_is_skipped_unless_requested(exported, monkeypatch):
    monkeypatch.setattr(sessions, "has_openvino", lambda: True)
    monkeypatch.setitem(sys.modules, "openvino", None)
    monkeypatch.setattr(sessions, "_get_openvino_core", sessions._get_openvino_core.__wrapped__)
    assert Detector.load(exported["ckpt"], "cpu").runtime == "onnxruntime"
    with pytest.raises(UserError, match="openvino"):
        Detector.load(exported["ckpt"], runtime="openvino")
    assert "openvino_telemetry" not in sys.modules


def test_ctrl_c_works_after_openvino_detectors_are_gone(exported):
    pytest.importorskip("openvino")
    script = f"""
import gc, signal
from anchordet import Detector
detectors = [Detector.load({exported["ckpt"]!r}, runtime="openvino") for _ in range(2)]
while detectors:
    del detectors[0]
    gc.collect()
signal.signal(signal.SIGINT, lambda *_: print("handled"))
signal.raise_signal(signal.SIGINT)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "handled\n"


def test_latencies_leave_out_the_warm_up():
    now, costs = [0], [iter([100, 3, 1, 2]), iter([100, 9, 7, 5])]
    calls = [lambda cost=cost: now.append(now[-1] + next(cost)) for cost in costs]
    assert measure_latencies(calls, 0, lambda: now[-1]) == [2, 7]


@pytest.mark.parametrize(
    ("available", "device", "requested"),
    [
        ("Tensorrt CUDA", "auto", ("CUDAExecutionProvider", {"device_id": 0})),
        ("Dml", "gpu:1", ("DmlExecutionProvider", {"device_id": 1})),
        ("CUDA", "cpu", sessions.CPU_PROVIDER),
        ("CoreML", "auto", sessions.CPU_PROVIDER),
        ("CoreML", "mps", ("CoreMLExecutionProvider", {})),
    ],
)
def test_gpu_providers_are_used_where_they_exist(available, device, requested, exported, photo, monkeypatch):
    requests = []

    class Session(onnxruntime.InferenceSession):
        def __init__(self, model, options, providers):
            super().__init__(model, options, [sessions.CPU_PROVIDER])
            requests.append(providers)
            self.get_providers = lambda: [name if isinstance(name, str) else name[0] for name in providers]

    names = [f"{name}ExecutionProvider" for name in (*available.split(), "CPU")]
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: names)
    monkeypatch.setattr(onnxruntime, "InferenceSession", Session)
    detector = Detector.load(exported["ckpt"], device)
    assert (requests[0][0], requests[0][-1]) == (requested, sessions.CPU_PROVIDER)
    assert detector.runtime == (
        "onnxruntime" if requested == sessions.CPU_PROVIDER else f"onnxruntime {available.split()[-1]}"
    )
    assert len(detector.predict(photo, 0)[0])


def test_a_cuda_provider_that_fails_to_load_is_reported(exported, monkeypatch):
    calls = []

    class CpuSession(onnxruntime.InferenceSession):
        def __init__(self, model, options, providers):
            super().__init__(model, options, [sessions.CPU_PROVIDER])
            calls.append("session")

    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [sessions.CUDA, sessions.CPU_PROVIDER])
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: calls.append("preload"))
    monkeypatch.setattr(onnxruntime, "InferenceSession", CpuSession)
    with pytest.raises(UserError, match="CUDAExecutionProvider failed to load"):
        Detector.load(exported["ckpt"], "gpu")
    assert calls == ["preload", "session"]
    with pytest.warns(UserWarning, match="The CPU is used"):
        assert Detector.load(exported["ckpt"], "auto").runtime == "onnxruntime"


def test_runtimes_are_imported_with_telemetry_off():
    """Mock packages stand for the runtimes, so that a failure sends nothing."""
    write_file("onnxruntime.py", "import os\nprint(os.environ.get('ORT_DISABLE_TELEMETRY'))")
    write_file("openvino_telemetry.py", "print('sent')")
    write_file("openvino.py", "try:\n    import openvino_telemetry\nexcept ImportError:\n    print('off')")
    script = "from anchordet.system.errors import *; import_optional('onnxruntime', '')\n"
    script += "import_optional('openvino', '')"
    environment = {key: value for key, value in os.environ.items() if key != "ORT_DISABLE_TELEMETRY"}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment, text=True) == "1\noff\n"


def test_the_manuals_programs_turn_telemetry_off_before_the_import():
    programs = [code for code in re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL) if "import onnxruntime" in code]
    assert [code.index("ORT_DISABLE_TELEMETRY") < code.index("import onnxruntime") for code in programs] == [True] * 2


def test_devices_and_runtimes_that_are_not_there(exported, monkeypatch):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [sessions.CPU_PROVIDER])
    with pytest.raises(UserError, match="onnxruntime-gpu"):
        Detector.load(exported["ckpt"], "gpu")
    for path, keys in ((exported["ckpt"], {"device": "tpu"}), (exported["ckpt"], {"runtime": "x"})):
        with pytest.raises(UserError, match=r"'(tpu|x)'"):
            Detector.load(path, **keys)
    with pytest.raises(UserError, match="is a checkpoint"):
        Detector.load("voc", runtime="openvino")


def test_the_small_install_predicts(exported, static, photo):
    """Python sees only the packages that the manual installs."""
    Path("site").mkdir()
    for package in re.search(r"^pip install (onnxruntime.*)$", MANUAL, re.MULTILINE)[1].split():
        installed = distribution(package)
        for name in {file.parts[0] for file in installed.files} - {".."}:
            Path("site", name).symlink_to(installed.locate_file(name))
    Path("site/anchordet").symlink_to(Path(sessions.__file__).parents[2])
    script = f"""
import json
from anchordet import Detector, UserError
for path in {[exported["ckpt"], static["ckpt"]]}:
    (actual,) = Detector.load(path).stream(iter(["photo.jpg"]), 0)
    assert actual.plot().size == (320, 192)
    assert len(Detector.load(path).predict("*.jpg")) == 1
    print(json.dumps(actual.to_json()))
try:
    Detector.load("last.ckpt")
except UserError as error:
    print(error)
"""
    alone = os.environ | {"PYTHONPATH": "site"}
    *lines, refusal = subprocess.check_output([sys.executable, "-S", "-c", script], env=alone, text=True).splitlines()
    for line, result in zip(lines, (exported, static), strict=True):
        assert json.loads(line) == Detector.load(result["ckpt"], "cpu").predict(photo, 0)[0].to_json()
    assert "pip install ." in refusal
    command = subprocess.run([sys.executable, "-S", "-m", "anchordet", "predict"], env=alone, capture_output=True)
    assert command.stderr.startswith(b"Error: `anchordet predict` needs the full install")


def test_the_benchmark_takes_both_kinds_of_file(exported, static, monkeypatch, capfd):
    draw_scene(0).save("a.jpg")
    monkeypatch.setattr(deployment, "measure_latencies", lambda calls, *_: [call() and 0.001 for call in calls])
    deployment.main([Path(exported["ckpt"]), Path(static["ckpt"])], "*.jpg", True, 2, "onnxruntime", False)
    printed = capfd.readouterr().out
    assert printed.count("1.00x") == printed.count("frames/s") == 2
