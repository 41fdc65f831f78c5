"""Classes keep their declared ids, in the model and in pre-labels."""

import json
from pathlib import Path

import numpy as np
import pytest

from anchordet import Detector, UserError, run
from anchordet.data.dataset import build_dataset_index
from anchordet.data.label_map import LabelMap
from anchordet.evaluation.result_files import find_result_files, read_results, write_results
from anchordet.metrics.table import BoxTable
from tests.helpers import DOG, QUICK, load_data, make_data_settings, read_records, write_file, write_image, write_pair


def get_model_classes(root="."):
    data = load_data(root)
    return data.label_map.get_model_classes(data.classes)


def write_yolo(class_ids, root="."):
    for name in "abcd":
        write_image(f"{root}/images/{name}.jpg")
        write_file(f"{root}/labels/{name}.txt", "".join(f"{class_id} 0.5 0.5 0.4 0.4\n" for class_id in class_ids))


@pytest.mark.parametrize(
    ("file", "content", "class_ids", "expected"),
    [
        ("data.yaml", "names: [without_mask, with_mask]", [1, 0], ["without_mask", "with_mask"]),
        ("data.yaml", "names: {2: ant, 0: zebra}", [0, 2], ["zebra", "1", "ant"]),
        ("classes.txt", "zebra\nunused\nunused\nant", [3, 0], ["zebra", "unused", "unused (2)", "ant"]),
        ("notes.md", "", [10, 2], list(map(str, range(11)))),
    ],
)
def test_a_yolo_class_keeps_its_id(file, content, class_ids, expected):
    write_yolo(class_ids)
    write_file(file, content)
    assert get_model_classes() == expected


@pytest.mark.parametrize(
    ("file", "content", "expected"),
    [
        ("classes.txt", "zebra\nyak\ndog", ["zebra", "yak", "dog", "ant"]),
        ("labels.txt", "__ignore__\n_background_\nzebra\ndog", ["zebra", "dog", "ant"]),
        ("labelmap.txt", "# label:color\nbackground:0,0,0::\nzebra:1,1,1::", ["zebra", "ant", "dog"]),
        ("map.pbtxt", "item { id: 2 name: 'ant' }\nitem { name: 'zebra' id: 1 }", ["zebra", "ant", "dog"]),
        ("tool/coco.names", "person\nbicycle", ["ant", "dog", "zebra"]),
    ],
)
def test_a_class_list_orders_named_labels(file, content, expected):
    for name in "abcd":
        write_pair(".", name, *((label, *DOG[1:]) for label in ("dog", "zebra", "ant")))
    write_file(file, content)
    assert get_model_classes() == expected


def test_coco_categories_are_ordered_by_id_and_keep_it():
    categories = [(17, "ant", "pets"), (0, "pets", "none"), (3, "zebra", "pets"), (9, "unused", "pets")]
    document = {
        "images": [{"id": name, "file_name": write_image(f"{name}.jpg").name} for name in "abcd"],
        "categories": [dict(zip(("id", "name", "supercategory"), row, strict=True)) for row in categories],
        "annotations": [{"image_id": n, "category_id": c, "bbox": [1, 2, 9, 9]} for n in "abcd" for c in (17, 3)],
    }
    write_file("all.json", json.dumps(document))
    assert get_model_classes() == ["zebra", "unused", "ant"]
    assert load_data().label_map.get_coco_ids(["ant", "new"]) == {"zebra": 3, "unused": 9, "ant": 17, "new": 18}


def test_cvat_labels_keep_their_order():
    labels = "".join(f"<label><name>{name}</name></label>" for name in ("zebra", "ant"))
    boxes = "".join(f'<box label="{name}" xtl="1" ytl="1" xbr="9" ybr="9"/>' for name in ("ant", "zebra"))
    images = "".join(f'<image name="{write_image(f"{name}.jpg")}">{boxes}</image>' for name in "abcd")
    write_file("all.xml", f"<annotations><meta><task><labels>{labels}</labels></task></meta>{images}</annotations>")
    assert get_model_classes() == ["zebra", "ant"]


@pytest.mark.parametrize(
    ("declared", "labelled", "source_classes", "expected"),
    [
        ([], ["ant", "cat", "dog"], ["cat", "dog"], ["cat", "dog", "ant"]),
        (["ant", "dog", "cat"], ["ant", "dog", "cat"], ["cat", "dog"], ["cat", "dog", "ant"]),
        ([], ["ant", "dog"], ["cat", "dog", "yak"], ["cat", "dog", "ant"]),
        (["bolt", "axle"], ["bolt", "axle"], ["cat", "dog"], ["bolt", "axle"]),
        (list(map(str, range(500))), ["7", "300"], [], ["7", "300"]),
    ],
)
def test_model_classes_keep_the_ids_of_a_source_checkpoint(declared, labelled, source_classes, expected):
    assert LabelMap(declared).get_model_classes(labelled, source_classes) == expected


@pytest.mark.slow
def test_a_subset_model_writes_the_datasets_ids_and_fine_tuning_keeps_its_own():
    write_yolo([0, 2], "data")
    write_file("data/data.yaml", "names: [zebra, '${unused', ant]")
    keys = (*QUICK, "model=fpn_lite", "data.root=data", "trainer.max_steps=1")
    checkpoint = run("train", *keys, "data.classes=[ant]")["ckpt"]
    run("predict", ckpt=checkpoint, source="data/images/a.jpg", threshold=0, yolo=True, coco=True, output_dir="out")
    assert Path("out/labels/classes.txt").read_text().split() == ["zebra", "${unused", "ant"]
    assert {line.split()[0] for line in Path("out/labels/a.txt").read_text().splitlines()} == {"2"}
    assert {item["category_id"] for item in json.loads(Path("out/coco.json").read_text())["annotations"]} == {3}
    assert Detector.load(run("train", *keys, init_from=checkpoint)["ckpt"]).classes == ["ant", "zebra", "${unused"]


def test_result_files_hold_any_class_name():
    classes = ["猫" * 90, "猫" * 89 + "狗", "\x1b[31mred"]
    boxes = np.array([[1.0, 2, 10, 20], [2, 3, 10, 20], [3, 4, 10, 20]])
    write_results(
        Path("out"),
        "val",
        BoxTable.from_detections(np.zeros(3, int), np.arange(3), boxes, np.ones(3)),
        ["a"],
        classes,
        False,
    )
    restored = read_results(find_result_files(Path("out"), "val"), ["a"], classes)
    assert restored.boxes[restored.label.argsort()].tolist() == boxes.tolist()


def test_the_unlabelled_policy_and_directory_are_independent():
    write_yolo([0])
    for index in range(5):
        write_image(f"images/empty{index}.jpg")
    write_image("footage/a.png")
    with pytest.raises(UserError, match=r"unlabelled=skip.*data\.unlabelled_dir=.*footage"):
        load_data(".", "data.unlabelled=footage")
    settings = make_data_settings("data.root=.", "data.unlabelled=background", "data.unlabelled_dir=footage")
    assert (len(build_dataset_index(settings).read_records("all")), settings.unlabelled_path) == (9, "footage")
    assert len(read_records(unlabelled="skip")) == 4
