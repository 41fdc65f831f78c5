import os
import pickle
import shutil
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from hypothesis import settings

from anchordet import Detector, run
from anchordet.data.demo import draw_dataset
from anchordet.inference.runtimes import sessions
from tests.helpers import SMALL_AUTO

IS_XDIST_WORKER = "PYTEST_XDIST_WORKER" in os.environ
INTEGRATION_DIRECTORY = Path(__file__).parent / "integration"
SLOW_FIXTURES = {"trained", "exported", "static"}

settings.register_profile("quick", max_examples=30, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # some tests import onnxruntime directly

if IS_XDIST_WORKER:  # one core for each worker
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


@pytest.hookimpl(tryfirst=True)  # before `-m` deselects
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.is_relative_to(INTEGRATION_DIRECTORY) or SLOW_FIXTURES.intersection(item.fixturenames):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True)
def _isolate_test(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _disable_runtime_benchmark(monkeypatch):
    """`runtime=auto` times OpenVINO against ONNX Runtime, so its choice would depend on the machine's load."""
    monkeypatch.setattr(sessions, "has_openvino", lambda: False)


@pytest.fixture(scope="session")
def build_once(tmp_path_factory):
    """`build_once(name, build)` returns the picklable result of `build(directory)`, which only one xdist worker calls.

    The workers share the directory, so tests must not write to it.
    """
    root = tmp_path_factory.getbasetemp().parent if IS_XDIST_WORKER else tmp_path_factory.getbasetemp()

    def get_result(name, build):
        directory = root / f"shared-{name}"
        result_path = root / f"shared-{name}.pickle"
        with FileLock(root / f"shared-{name}.lock"):
            if not result_path.exists():
                shutil.rmtree(directory, ignore_errors=True)  # the output of a failed build
                directory.mkdir()
                result_path.write_bytes(pickle.dumps(build(directory)))
            return pickle.loads(result_path.read_bytes())

    return get_result


@pytest.fixture(scope="session")
def shapes(build_once):
    """The root of a VOC dataset with 12 training and 5 validation images of 320 x 240."""

    def write_dataset(root):
        draw_dataset(root, train=12, val=5)
        return root

    return build_once("shapes", write_dataset)


@pytest.fixture(scope="session")
def trained(shapes, build_once):
    """The result of `train` for the default model, fine-tuned on `shapes` for 60 steps."""
    overrides = (*SMALL_AUTO, f"data.root={shapes}", "epochs=20")
    return build_once("trained", lambda directory: run("train", *overrides, output_dir=directory))


@pytest.fixture(scope="module")
def detector(trained):
    return Detector.load(trained["ckpt"], "cpu")


@pytest.fixture
def photo(shapes):
    return shapes / "JPEGImages/train_0000.jpg"


@pytest.fixture(scope="session")
def exported(trained, build_once):
    """The result of `export` for `trained`."""
    return build_once("exported", lambda directory: run("export", ckpt=trained["ckpt"], output_dir=directory))


@pytest.fixture(scope="session")
def static(shapes, build_once):
    """The result of `export` for the pretrained VOC detector, as a static graph of height 96 and width 160."""
    overrides = (f"data.root={shapes}", "nms=false", "image_size=128", "frame=[160,96]")
    return build_once("static", lambda directory: run("export", *overrides, ckpt="voc", output_dir=directory))
