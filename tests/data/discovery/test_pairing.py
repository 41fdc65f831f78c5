"""Matching annotations to images."""

import json
from pathlib import Path

import pytest

from anchordet.analysis.dataset_statistics import compute_dataset_statistics
from tests.data.builders import LINE, REGION, make_coco, make_task, write_yolo_pairs
from tests.helpers import (
    DOG,
    collect_problems,
    get_ids,
    make_data_settings,
    make_voc_xml,
    read_records,
    write_file,
    write_image,
    write_pair,
)


@pytest.mark.parametrize(
    ("stem", "uploaded"), [("p0", "p0"), ("my photo (1)", "my_photo_1"), ("café & co", "café__co")]
)
def test_an_upload_pairs_with_its_original_and_takes_its_stem(stem, uploaded):
    write_image(f"images/{stem}.jpg")
    write_file("all.json", json.dumps([make_task(REGION, image=f"/data/upload/1/8f2c1ab0-{uploaded}.jpg")]))
    write_file(f"labels/8f2c1ab0-{uploaded}.txt", "0 0.5 0.5 0.2 0.2")
    assert get_ids(read_records(format="label_studio")) == get_ids(read_records(format="yolo")) == [stem]


def test_two_originals_of_one_upload_name_are_a_problem():
    write_image("a b.jpg")
    write_image("a_b.jpg")
    write_file("all.json", json.dumps([make_task(REGION, image="/data/upload/1/8f2c1ab0-a_b.jpg")]))
    assert "several images could be meant" in collect_problems()[0]


@pytest.mark.parametrize(
    ("stated", "actual", "is_paired"),
    [
        ("cam2/a.jpg", "cam1/a.jpg", False),
        ("north/a.jpg", "images/south/a.jpg", False),
        ("/mnt/site/cam2/a.jpg", "cam1/a.jpg", False),
        ("train/a.jpg", "val/a.jpg", False),
        ("cam2/a.jpg", "site/cam2/a.jpg", True),
        ("cam2/a.jpg", "images/a.jpg", True),
        ("data/a.jpg", "batch/a.jpg", True),
        ("C:\\Users\\me\\shots\\a.jpg", "batch/a.jpg", True),
    ],
)
def test_a_stated_directory_is_not_replaced_by_another(stated, actual, is_paired):
    write_image(actual)
    write_file("all.json", make_coco({"bbox": [1, 2, 3, 4]}, images=[stated]))
    problems = collect_problems()
    assert len(problems) == (not is_paired)
    assert all(f"{actual} has the same name" in problem for problem in problems)


@pytest.mark.parametrize("is_other_labelled", [True, False])
@pytest.mark.parametrize("pattern", ["{day}", "{day}/{kind}", "{kind}/{day}"])
def test_a_missing_image_is_not_replaced_on_a_name_collision(pattern, is_other_labelled):
    def format_path(day, kind):
        return pattern.format(day=day, kind=kind)

    for day in ("day1", "day2"):
        for name in "ab":
            write_pair(".", name, annotations=format_path(day, "labels"), images=format_path(day, "images"))
    Path(format_path("day2", "images"), "a.jpg").unlink()
    if not is_other_labelled:
        Path(format_path("day1", "labels"), "a.xml").unlink()
    (problem,) = collect_problems()
    assert problem.startswith(f"{format_path('day2', 'labels')}/a.xml: its image is missing")


def test_a_filename_tag_does_not_match_a_labelled_image():
    write_pair(".", "a")
    write_file("Annotations/gone.xml", make_voc_xml(DOG, extra="<filename>a.jpg</filename>"))
    (problem,) = collect_problems()
    assert "gone.xml" in problem
    assert "Annotations/a.xml" in problem


def test_a_mask_in_the_label_directory_is_ambiguous():
    write_yolo_pairs("a")
    write_image("labels/a.png")
    assert "several images could be meant" in collect_problems()[0]


def test_a_coco_path_selects_the_directory():
    for name in ("day1/a.jpg", "day1/b.jpg", "day2/a.jpg"):
        write_image(f"images/{name}")
    write_file("all.json", make_coco({"bbox": [1, 2, 3, 4]}, images=["day2/a.jpg", "day1/a.jpg", "day2/b.jpg"]))
    (problem,) = collect_problems()
    assert "(day2/b.jpg): its image is missing" in problem
    data = compute_dataset_statistics(make_data_settings("data.root=."))[1]
    assert [Path(record.image).parent.name for record in data if record.names] == ["day2"]


@pytest.mark.parametrize(
    ("image", "label"), [("shelf 1", "shelf%201"), ("caf\u00e9", "cafe\u0301"), ("IMG_1", "img_1")]
)
def test_file_names_are_normalised(image, label):
    write_image(f"images/{image}.jpg")
    write_file(f"labels/{label}.txt", LINE)
    assert [record.names for record in read_records()] == [("0",)]


def test_two_formats_are_merged_unless_they_conflict():
    write_yolo_pairs("a", "b")
    write_file("classes.txt", "dog")
    write_pair(".", "c", annotations="annotations", images="new")
    write_file("annotations/a.xml", make_voc_xml(DOG))
    assert get_ids(read_records()) == ["a", "b", "c"]
    write_file("annotations/a.xml", make_voc_xml(("dog", 1, 1, 9, 9)))
    (problem,) = collect_problems()
    assert all(part in problem for part in ("annotations/a.xml", "labels/a.txt", "data.format=yolo"))
    assert get_ids(read_records(format="yolo")) == ["a", "b"]
