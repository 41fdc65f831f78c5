import json
from pathlib import Path

import pytest

from anchordet import UserError, run
from anchordet.reports.comparison import format_verdict, shorten_names
from tests.helpers import DOG, QUICK, make_voc_xml, write_file


@pytest.fixture
def result_directories():
    """Write 60 images with one dog each. The result directory `N` detects N of them."""
    for image in range(60):
        write_file(f"data/val/{image}.xml", make_voc_xml(DOG))
    for detected_count in (10, 30, 31, 38):
        write_file(
            f"{detected_count}/dog.txt",
            "".join(f"{image} {1 - image / 100} 11 21 30 40\n" for image in range(detected_count)),
        )


@pytest.mark.slow
def test_paired_bootstrap_separates_gain_from_noise(result_directories, capsys):
    result = run("evaluate", "data.root=data", "detections=[30,30,31,38,10]", "protocol=voc12", output_dir="out")
    first, *others = result["models"]
    gains = [model["gains"]["map"] for model in others]
    assert [gain["verdict"] for gain in gains] == ["within noise", "within noise", "better", "worse"]
    assert gains[0]["interval"] == [0, 0]
    assert gains[2]["value"] == pytest.approx(8 / 60)
    assert first["intervals"]["map"] == pytest.approx([0.5 - 0.127, 0.5 + 0.127], abs=0.02)  # the binomial interval
    assert others[2]["intervals"]["map"][0] < first["intervals"]["map"][1]  # the unpaired intervals overlap
    assert json.loads(Path("out/model-4/metrics.json").read_text())["map"] == others[2]["map"]
    assert "38 is better than 30 (1) in mAP (+0.133) and AP50-95 (+0.133); 10 is worse than" in result["verdict"]
    assert result["verdict"] in capsys.readouterr().out


@pytest.mark.parametrize(
    ("paths", "expected"),
    [
        (["runs/a/checkpoints/last.ckpt", "runs/b/checkpoints/last.ckpt"], ["a", "b"]),
        (["runs/a/checkpoints/last.ckpt", "runs/a/checkpoints/best.ckpt"], ["last.ckpt", "best.ckpt"]),
        (["a/checkpoints/last.ckpt", "b/model.onnx", "voc"], ["a/last.ckpt", "b/model.onnx", "voc"]),
        (["x/results", "results"], ["x/results", "results"]),
        (["a", "a"], ["a (1)", "a (2)"]),
    ],
)
def test_short_names_keep_differing_path_components(paths, expected):
    assert shorten_names(paths) == expected


def test_verdict_lists_metrics_that_disagree():
    gains = {"map": {"value": 0.01, "verdict": "within noise"}, "ap50_95": {"value": -0.2, "verdict": "worse"}}
    verdict = format_verdict([{"short_name": "old"}, {"short_name": "new", "gains": gains}], 50)
    assert verdict == "new is within noise of old in mAP (+0.010), but worse than it in AP50-95 (-0.200)."


@pytest.mark.slow
def test_comparison_overwrites_only_identical_request(result_directories):
    for _ in range(2):
        result = run("evaluate", "data.root=data", detections=["30", "38"], protocol="coco", output_dir="out")
    assert list(result["models"][1]["gains"]) == ["ap50", "ap50_95"]
    write_file("other/model-2/notes.txt", "")
    for output_directory in ("out", "other"):
        with pytest.raises(UserError, match="other results"):
            run("evaluate", "data.root=data", detections=["30", "31"], output_dir=output_directory)
    for value, message in (("[]", "at least 1 item"), ("30,31", "in brackets")):
        with pytest.raises(UserError, match=message):
            run("evaluate", f"detections={value}")


def test_models_are_compared_on_common_classes_and_unseen_images(trained, shapes):
    swapped = ("data.train_split=val", "data.val_split=train", "data.classes=[triangle,circle]")
    other_checkpoint = run("train", *QUICK, f"data.root={shapes}", "model=fpn_lite", *swapped, epochs=0.5)["ckpt"]
    with pytest.raises(UserError, match="trained on every image"):
        run("evaluate", ckpt=[trained["ckpt"], other_checkpoint])
    first, second = run("evaluate", ckpt=[trained["ckpt"], other_checkpoint], count_trained=True)["models"]
    assert (first["trained_on"], second["trained_on"]) == (0, 5)
    assert first["ap"] == pytest.approx({name: trained["ap"][name] for name in ("circle", "triangle")}, abs=1e-3)
    assert list(second["ap"]) == list(first["ap"])
    with pytest.raises(UserError, match="include none of the model's"):
        run("evaluate", ckpt=[trained["ckpt"], "voc"])
