"""Commands overwrite no results, and skip no part of their input."""

from pathlib import Path

import pytest

from anchordet import UserError, run
from anchordet.cli.output_directory import lock_output_directory
from anchordet.inference.outputs.file_predictor import FilePredictor
from tests.helpers import draw_scene, write_file
from tests.mock_detector import create_detector, read_entries, run_predict


def test_evaluate_replaces_only_its_own_results(trained):
    metrics = Path(trained["output_dir"], "metrics.json")
    before = metrics.read_bytes()
    with pytest.raises(UserError, match="training run"):
        run("evaluate", ckpt=trained["ckpt"], split="all", output_dir=trained["output_dir"])
    assert metrics.read_bytes() == before
    for _ in range(2):
        run("evaluate", ckpt=trained["ckpt"], output_dir="out")
    with pytest.raises(UserError, match="other results"):
        run("evaluate", ckpt=trained["ckpt"], split="train", output_dir="out")
    write_file("theirs/detections/dog.txt", "")
    with pytest.raises(UserError, match="other results"):
        run("evaluate", ckpt=trained["ckpt"], output_dir="theirs")


def test_evaluate_counts_trained_images_only_on_request(trained, shapes):
    unseen = run("evaluate", ckpt=trained["ckpt"], split="all")
    assert (unseen["images"], unseen["left_out"], unseen["trained_on"]) == (5, 12, 0)
    rescored = run("evaluate", f"data.root={shapes}", detections=f"{unseen['output_dir']}/detections", split="all")
    assert rescored["map"] == pytest.approx(unseen["map"])
    assert unseen["f1"] == pytest.approx(trained["best_f1"], abs=1e-3)
    seen = run("evaluate", ckpt=trained["ckpt"], split="train")
    assert (seen["images"], seen["trained_on"]) == (12, 12)
    assert seen["f1"]["threshold"] == trained["best_f1"]["threshold"] != seen["best_f1"]["threshold"]


def test_a_second_predict_in_the_same_directory_is_rejected(shapes):
    with lock_output_directory("out", "predict"), pytest.raises(UserError, match="Another predict"):
        run_predict(create_detector(), source=shapes)


def test_ctrl_c_keeps_the_partial_results_and_a_previous_file(shapes, monkeypatch):
    detector = create_detector([(0.1, 0.1, 0.5, 0.5, 0.95, 0), (0.6, 0.6, 0.9, 0.9, 0.5, 1)])
    original = FilePredictor.predict_files

    def predict_then_interrupt(self, files, _):
        yield from original(self, files[:3])
        raise KeyboardInterrupt

    monkeypatch.setattr(FilePredictor, "predict_files", predict_then_interrupt)
    for threshold in (0.9, 0):
        with pytest.raises(KeyboardInterrupt):
            run_predict(detector, source=shapes, threshold=threshold)
    assert len(read_entries()) == len(read_entries("out/predictions-stopped-1.json")) == 3
    assert all(score >= 0.9 for entry in read_entries() for score in entry["scores"])


def test_linked_directories_and_additional_pages_are_predicted():
    write_file("in/notes.txt", "")
    Path("elsewhere").mkdir()
    draw_scene(0).save("elsewhere/scan.tif", save_all=True, append_images=[draw_scene(1, (64, 48)), draw_scene(2)])
    Path("in/link").symlink_to(Path("elsewhere").resolve())
    Path("elsewhere/back").symlink_to(Path("in").resolve())
    run_predict(create_detector(), source="in")
    assert [(entry.get("page"), entry["width"]) for entry in read_entries()] == [(None, 192), (1, 64), (2, 192)]
    assert len(list(Path("out/drawn").rglob("*.jpg"))) == 3
