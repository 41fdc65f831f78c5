"""Tests of `anchordet.data.discovery.dataset_source`."""

import json
import shutil
from pathlib import Path

import pytest

from anchordet import UserError
from anchordet.analysis.dataset_statistics import compute_dataset_statistics
from tests.data.builders import write_yolo_pairs
from tests.helpers import (
    DOG,
    get_ids,
    load_data,
    make_data_settings,
    make_voc_xml,
    read_records,
    run_command,
    write_file,
    write_image,
    write_pair,
)


def test_many_unlabelled_yolo_images_require_a_policy(capsys):
    write_yolo_pairs(*"abcdefghij")
    write_image("images/empty.jpg")
    assert len(read_records()) == 11
    load_data()
    assert "1 image with no label file" in capsys.readouterr().out
    for index in range(9):
        write_image(f"images/later{index}.jpg")
    with pytest.raises(UserError, match=r"10 of 20 images.*unlabelled=background.*unlabelled=skip"):
        load_data()
    assert [len(read_records(unlabelled=policy)) for policy in ("background", "skip")] == [20, 10]


def write_predictions(directory, name):
    entry = {"image": f"x/{name}.jpg", "width": 64, "height": 48, "labels": ["dog"], "boxes": [[10.2, 19.9, 30, 40]]}
    write_file(f"{directory}/predictions.json", json.dumps([entry]))
    write_file(f"{directory}/annotations/{name}.xml", make_voc_xml(DOG, extra=f"<filename>{name}.jpg</filename>"))
    write_image(f"{directory}/drawn/{name}.jpg")


def test_prelabels_are_read_only_when_requested_or_corrected():
    write_pair(".", "a")
    write_predictions("outputs/run", "a")
    write_predictions("batch", "b")
    write_image("batch/images/b.jpg")
    assert (get_ids(read_records()), get_ids(read_records("batch"))) == (["a"], ["b"])
    write_file("batch/annotations/b.xml", make_voc_xml(DOG, DOG, extra="<filename>b.jpg</filename>"))
    assert get_ids(read_records()) == ["a", "b"]


def test_every_file_is_counted():
    for split, name in (("train", "a"), ("train", "broken"), ("val", "b"), ("test", "c"), ("other", "d")):
        write_pair(split, name)
    write_file("train/Annotations/broken.xml", "<annotation>")
    write_image("train/JPEGImages/bare.jpg")
    write_file("logs/loss.txt", "1 0.5 0.4 0.3 0.2")
    write_file("classes.txt", "dog")
    files = compute_dataset_statistics(make_data_settings("data.root=."))[0]["files"]
    statuses = ("train", "validation", "test", "in no split", "with a problem", "without labels")
    assert files["images"] == dict.fromkeys(statuses, 1)
    others = ("with a problem", "listing classes or splits", "in no known label format")
    assert files["label_files"] == {"read": 4} | dict.fromkeys(others, 1)


@pytest.mark.slow
def test_check_fails_on_problems_but_not_on_test_labels_without_images():
    for split in ("train", "val", "test"):
        write_pair(f"data/{split}", "a")
    shutil.rmtree("data/test/JPEGImages")
    assert run_command("check", "data.root=data", "backbone=test_resnet").returncode == 0
    shutil.rmtree("data/val/JPEGImages")
    result = run_command("check", "data.root=data", "backbone=test_resnet", "output_dir=out")
    assert (result.returncode, result.stderr) == (1, "")
    assert Path("out/report.html").is_file()
