"""Pre-labels, their manifest, and the labelling order."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from anchordet import UserError, run
from anchordet.data.demo import draw_dataset
from anchordet.data.discovery.prelabel_manifest import PRELABEL_PATHS, migrate_manifest
from anchordet.inference.outputs.label_priority import rank_for_labelling
from anchordet.inference.outputs.prelabel_writer import PrelabelWriter
from tests.helpers import (
    draw_scene,
    get_ids,
    make_voc_xml,
    read_records,
    write_file,
    write_image,
    write_labelled_image,
    write_pair,
)

NAMES = ("a b%20.jpg", "one/x.jpg", "two/x.jpg", "猫.jpg")


@pytest.fixture
def predict(trained, shapes):
    for index, name in enumerate(NAMES):
        write_file(f"all/new/images/{name}", (shapes / f"JPEGImages/train_{index:04}.jpg").read_bytes())
    Image.new("RGB", (90, 60), "white").save("all/new/images/empty.png")
    keys = {"ckpt": trained["ckpt"], "source": "all/new/images", "output_dir": "all/new", "draw": False}

    def run_command(*formats):
        run("predict", **keys, **dict.fromkeys(formats, True))
        return {Path(x["image"]).resolve(): x for x in json.loads(Path("all/new/predictions.json").read_text())}

    return run_command


@pytest.mark.parametrize("formats", [*((name,) for name in PRELABEL_PATHS), tuple(PRELABEL_PATHS)])
def test_the_readers_read_back_the_same_boxes(predict, formats):
    entries, records = predict(*formats), read_records("all/new")
    assert len(records) == 5
    assert sum(len(record.names) for record in records) >= 4
    for record in records:
        entry = entries[Path(record.image)]
        assert list(record.names) == entry["labels"]
        np.testing.assert_allclose(
            record.boxes.ravel(), np.ravel(entry["boxes"]), atol=0.51 if "voc" in formats else 0.02
        )
    with pytest.raises(UserError, match="may hold corrections"):
        predict(formats[-1])


def test_no_image_takes_the_name_of_the_class_list(predict):
    write_image("all/new/images/classes.jpg")
    with pytest.raises(UserError, match="class list"):
        predict("yolo")


def test_a_batch_joins_the_data_only_once_it_is_corrected(predict):
    write_file("all/old/a.xml", make_voc_xml(("circle", 11, 21, 30, 40)))
    write_image("all/old/a.jpg")
    predict(*PRELABEL_PATHS)
    assert len(read_records("all")) == 1
    write_file("all/new/labels/empty.txt", "0 0.5 0.5 0.2 0.2\n")
    for root, images in (("all", 6), ("all/new", 5)):
        records = read_records(root)
        assert len(records) == images
        assert next(record.names for record in records if record.image.endswith("empty.png")) == ("circle",)


def test_predictions_in_an_export_are_not_labels(predict):
    predict("label_studio")
    tasks = json.loads(Path("all/new/label_studio.json").read_text())
    tasks[0]["annotations"] = [{"result": tasks[0]["predictions"][0]["result"]}]
    write_file(
        "export/project.json", json.dumps([{"id": id, "annotations": []} | task for id, task in enumerate(tasks)])
    )
    shutil.copytree("all/new/images", "export/images")
    assert len(read_records("export")) == 1


def test_the_order_skips_duplicates_and_the_models_own_images(trained, shapes, capsys):
    draw_dataset(Path("more"), train=21, val=0)  # its first 17 are the images of `shapes`
    Image.open("more/JPEGImages/train_0020.jpg").save("more/JPEGImages/again.jpg", quality=80)
    run("predict", ckpt=trained["ckpt"], source="more/JPEGImages", coco=True, draw=False, output_dir="out")
    order = [Path(image).name for image in json.loads(Path("out/label_next.json").read_text())]
    assert sorted(name.replace("again", "train_0020") for name in order) == [f"train_{n:04}.jpg" for n in range(17, 21)]
    listed = [image["file_name"] for image in json.loads(Path("out/coco.json").read_text())["images"]]
    assert (listed[:4], len(listed)) == (order, 22)
    output = capsys.readouterr().out
    assert "(4 images)" in output
    assert "Not listed there: 18 images" in output


def test_the_frames_of_one_scene_are_interleaved_with_other_images():
    for index in range(3):
        frame = draw_scene(0)
        frame.paste("black", (20 + 4 * index, 20, 50 + 4 * index, 50))
        write_labelled_image(f"clip{index}.png", frame)
    for index in range(1, 10):
        write_labelled_image(f"other{index}.png", draw_scene(index))
    records = read_records()
    names = [records[index].id[:4] for index in rank_for_labelling(records, None)]
    assert (names[:10].count("clip"), names[10:]) == (1, ["clip"] * 2)


def write_prelabels(directory, stems, formats, name="dog"):
    """Write the output of `predict` for images in `directory`/images, with one box on each."""
    Path(directory).mkdir(parents=True, exist_ok=True)
    migrate_manifest(Path(directory))
    prelabels = PrelabelWriter(Path(directory), formats, [name], None)
    prelabels.check_no_overwrite(stems)
    result = FixedResult([name], np.array([[10.2, 20, 30, 40]], np.float32))
    images = [write_image(f"{directory}/images/{stem}.jpg") for stem in stems]
    for image in images if formats else ():
        prelabels.add_prediction(image, image.stem, result)
    prelabels.write_combined_files()
    values = {"width": 64, "height": 48, "labels": [name], "boxes": result.boxes.tolist()}
    write_file(f"{directory}/predictions.json", json.dumps([{"image": str(image)} | values for image in images]))


@dataclass
class FixedResult:
    labels: list[str]
    boxes: np.ndarray

    def __len__(self):
        return len(self.labels)


@pytest.mark.parametrize("has_manifest", [True, False])
@pytest.mark.parametrize("format", PRELABEL_PATHS)
def test_unmodified_prelabels_are_excluded_after_another_predict(format, has_manifest):
    write_pair("all/old", "a")
    write_prelabels("all/new", ["b", "c"], [format])
    if not has_manifest:
        Path("all/new/prelabels.jsonl").unlink()
    for stem in "de":
        write_prelabels("all/new", [stem], [])
        assert get_ids(read_records("all")) == ["a"]


@pytest.mark.parametrize("root", ["all", "all/new"])
def test_correcting_one_run_admits_no_other_run(root):
    write_prelabels("all/new", ["b", "c"], ["yolo"])
    write_prelabels("all/new", ["d"], ["yolo"])
    write_file("all/new/labels/b.txt", "")
    assert get_ids(read_records(root)) == get_ids(read_records(root, unlabelled="background")) == ["b", "c"]


def test_prelabels_among_a_datasets_own_labels_are_excluded():
    write_pair(".", "a", annotations="annotations", images="images")
    write_prelabels(".", ["b"], ["voc"])
    assert get_ids(read_records()) == ["a"]


def test_the_class_list_of_unmodified_prelabels_names_no_other_labels():
    write_labelled_image("old/a.jpg", draw_scene(0))
    write_prelabels("new", ["b"], ["yolo"])
    assert [record.names for record in read_records()] == [("0",)]


@pytest.mark.parametrize("format", PRELABEL_PATHS)
def test_control_characters_in_a_class_name_survive_prelabels(format):
    name = "\x1b[31m<red> & \x07"
    write_prelabels("new", ["a\x01"], [format], name)
    assert [record.names for record in read_records("new")] == [(name,)]
