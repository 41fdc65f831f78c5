import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from anchordet import Detector, UserError, export, run
from anchordet.deployment import exporter, onnx_export
from anchordet.deployment.quantisation import quantise_model
from anchordet.inference.runtimes.sessions import open_session
from tests.helpers import QUICK

MANUAL = Path(__file__).parents[2] / "docs/export.md"


@pytest.fixture
def file(exported):
    return exported["ckpt"]


def test_the_file_scores_as_its_checkpoint_at_any_batch_size(trained, file):
    for batch_size in (1, 5):
        assert run("evaluate", ckpt=file, batch_size=batch_size)["ap"] == pytest.approx(trained["ap"], abs=1e-3)
    model = onnx.load(file)
    metadata = {entry.key: json.loads(entry.value) for entry in model.metadata_props}
    assert (metadata["classes"], metadata["threshold"]) == (list(trained["ap"]), trained["best_f1"]["threshold"])
    assert "NonMaxSuppression" in {node.op_type for node in model.graph.node}


@pytest.mark.parametrize("model", ["ssd300", "faster_rcnn"])  # between them, the parts of ssd7x7 and rpn too
def test_other_models_export(model, shapes):
    checkpoint = run("train", *QUICK, f"data.root={shapes}", model=model, epochs=2)["ckpt"]
    assert run("export", ckpt=checkpoint)["agreement"] > 0.95
    if model == "faster_rcnn":
        with pytest.raises(UserError, match="between its two stages"):
            run("export", ckpt=checkpoint, nms=False, fp16=True)


def test_export_reports_size_latency_and_both_scores(trained, exported, capsys):
    assert exported["megabytes"] == Path(exported["ckpt"]).stat().st_size / 1e6
    assert exported["checkpoint_ap50_95"] == pytest.approx(trained["ap50_95"], abs=1e-3)
    assert exported["ap50"] == pytest.approx(run("evaluate", ckpt=exported["ckpt"])["ap50"])
    capsys.readouterr()
    export._print_results(exported, (320, 240))
    printed = capsys.readouterr().out
    assert f"{exported['megabytes']:.1f} MB" in printed and f"{exported['latency_ms']:.1f} ms" in printed
    assert re.search(rf"model.onnx +{exported['ap50']:.3f} +{exported['ap50_95']:.3f}", printed)


@pytest.fixture
def cached_graph(file, monkeypatch):
    """Tracing is most of an export's time."""
    model = onnx.load(file)
    monkeypatch.setattr(onnx_export, "export_onnx", lambda *_: model)
    return model


@pytest.fixture
def _cached_quantisation(build_once, monkeypatch):
    def quantise_once(*arguments):
        return build_once("int8", lambda _: quantise_model(*arguments))

    monkeypatch.setattr(exporter, "quantise_model", quantise_once)


@pytest.mark.usefixtures("_cached_quantisation")
@pytest.mark.parametrize(
    ("requested", "seconds", "precision", "message"),
    [
        (True, [2, 1], "int8", "2.00 times as fast"),
        (True, [1, 2], "float32", "no faster"),
        ("always", [1, 2], "int8", "no faster"),
    ],
)
def test_int8_is_written_where_it_is_faster(
    trained, cached_graph, requested, seconds, precision, message, monkeypatch, capsys
):
    monkeypatch.setattr(exporter, "measure_latencies", lambda *_: seconds)
    result = run("export", ckpt=trained["ckpt"], int8=requested)
    assert message in capsys.readouterr().out
    assert (result["precision"], result["latency_ms"]) == (precision, 1000 * seconds[precision == "int8"])
    operators = {node.op_type for node in onnx.load(result["ckpt"]).graph.node}
    assert ("QuantizeLinear" in operators) == (precision == "int8")
    assert result["ap50"] == pytest.approx(trained["ap50"], abs=0.1)


def test_fp16_at_another_size(trained, exported, shapes):
    result = run("export", ckpt=trained["ckpt"], fp16=True, image_size=128)
    assert result["megabytes"] < 0.6 * exported["megabytes"]
    image_path = shapes / "JPEGImages/train_0000.jpg"
    (actual,) = Detector.load(result["ckpt"]).predict(image_path, 0)
    (expected,) = Detector.load(trained["ckpt"], "cpu", 128).predict(image_path, 0)
    assert actual.boxes.dtype == np.float32
    np.testing.assert_allclose(actual.boxes[0], expected.boxes[0], atol=0.5)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [("int8=true fp16=true", "either"), ("int8=true", "data.root="), ("frame=[0,4]", "frame"), ("image_size=8", "32")],
)
def test_keys_that_cannot_work_are_refused(keys, cause):
    with pytest.raises(UserError, match=cause):
        run("export", "ckpt=voc", *keys.split())


def test_the_shareable_checkpoint_predicts_and_fine_tunes_but_holds_no_run(trained, exported, shapes):
    path, image_path = Path(exported["shareable"]), shapes / "JPEGImages/train_0000.jpg"
    assert path.stat().st_size < 0.6 * Path(trained["ckpt"]).stat().st_size
    assert str(shapes.parent).encode() not in path.read_bytes()
    actual, expected = (Detector.load(ckpt, "cpu").predict(image_path)[0] for ckpt in (path, trained["ckpt"]))
    assert actual.to_json() == expected.to_json()
    assert run("train", f"data.root={shapes}", "trainer=cpu", init_from=path, epochs=0.1)["ap50"] > 0.3
    with pytest.raises(UserError, match="init_from="):
        run("train", resume=path)


def test_a_file_that_disagrees_is_not_written(trained, cached_graph):
    mean = next(tensor for tensor in cached_graph.graph.initializer if tensor.name.endswith("backbone.mean"))
    mean.raw_data = bytes(len(mean.raw_data))
    with pytest.raises(UserError, match="nothing was written"):
        run("export", ckpt=trained["ckpt"], output_dir="out")
    assert not Path("out").exists()


def test_the_manuals_snippet_needs_neither_torch_nor_anchordet(file, shapes):
    Path("model.onnx").symlink_to(file)
    Path("photo.jpg").symlink_to(shapes / "JPEGImages/train_0000.jpg")
    blocked = "import sys; sys.modules.update(dict.fromkeys(['torch', 'anchordet', 'onnx']))\n"
    snippet = re.search(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL)[1]
    lines = subprocess.check_output([sys.executable, "-c", blocked + snippet], text=True).splitlines()
    (expected,) = Detector.load(file).predict("photo.jpg", agnostic_nms=False)
    assert [line.split()[0] for line in lines] == expected.labels != []
    np.testing.assert_allclose([json.loads(line[line.index("[") :]) for line in lines], expected.boxes, atol=0.51)


def test_the_file_holds_no_path_and_its_sidecar_knows_the_data(file, shapes):
    assert str(shapes.parent).encode() not in Path(file).read_bytes()
    assert run("evaluate", ckpt=file, split="all")["left_out"] == 12
    Path("alone.onnx").write_bytes(Path(file).read_bytes())
    with pytest.raises(UserError, match=r"data\.root="):
        run("evaluate", ckpt="alone.onnx")
    assert run("evaluate", f"data.root={shapes}", ckpt="alone.onnx")["images"] == 5


def test_int8_keeps_the_mean_of_each_channel():
    """All but the largest weight of each kernel round to zero, which would lose a third of the output."""
    kernel = np.full((4, 8, 3, 3), 0.007, np.float32)
    kernel[:, 0, 1, 1] = 1
    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["" : 18]> net (float[1, 8, 9, 9] images) => (float[1, 4, 7, 7] out)'
        "{ [conv] out = Conv(images, kernel, bias) }"
    )
    weights = {"kernel": kernel, "bias": np.arange(4, dtype=np.float32) / 10}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(values, name) for name, values in weights.items())
    images = np.random.default_rng(0).random((6, 1, 8, 9, 9), np.float32)
    quantised = quantise_model(model, list(images[1:]), "neck.", "head.")
    assert "QuantizeLinear" in {node.op_type for node in quantised.graph.node}
    expected, actual = (
        open_session(one.SerializeToString()).run(None, {"images": images[0]})[0] for one in (model, quantised)
    )
    np.testing.assert_allclose(actual.mean((0, 2, 3)), expected.mean((0, 2, 3)), atol=0.02)
