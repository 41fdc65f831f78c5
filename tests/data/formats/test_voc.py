"""VOC XML variants, invalid files, and equivalence with COCO and YOLO."""

import json
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from anchordet.data.discovery.dataset_index import DatasetIndex
from anchordet.data.record import CROWD, DIFFICULT, PLAIN
from tests.helpers import DOG, DOG_BOX, make_voc_xml, read_records, write_file, write_image

VALID_XML = make_voc_xml(DOG)
BOX = "<bndbox><xmin>1</xmin><ymin>1</ymin><xmax>5</xmax><ymax>5</ymax></bndbox>"


def insert_object_tags(tags):
    return VALID_XML.replace("<object>", f"<object>{tags}")


def read_single_record(content):
    write_file("a.xml", content)
    write_image("a.jpg")
    return read_records()[0]


EQUIVALENT_FILES = {
    "decimals": make_voc_xml(("dog", "11.0", " 21.00 ", "3e1", 40.0)),
    "swapped corners": make_voc_xml(("dog", 30, 40, 11, 21)),
    "upper-case tags": VALID_XML.upper().replace("DOG", "dog"),
    "any order": "<annotation><object><bndbox><ymax>40</ymax><xmax>30</xmax><xmin>11</xmin><ymin>21</ymin></bndbox>"
    "<name>dog</name></object><size><height>48</height><width>64</width></size></annotation>",
    "empty difficult": insert_object_tags("<difficult/>"),
    "no size": make_voc_xml(DOG, size=None),
    "size 0": make_voc_xml(DOG, size=(0, 0)),
    "decimal size": make_voc_xml(DOG, size=(64.0, 48.0)),
    "stale filename": make_voc_xml(DOG, extra="<filename>IMG_0001.png</filename>"),
    "parts": insert_object_tags(f"<part><name>head</name>{BOX}</part>"),
    "other names": make_voc_xml(DOG, extra="<owner><name>someone</name></owner>"),
    "attributes": insert_object_tags("<attributes><attribute><name>pose</name></attribute></attributes>"),
    "BOM and CRLF": "\ufeff" + VALID_XML.replace("\n", "\r\n"),
    "UTF-16": VALID_XML.encode("utf-16"),
    "blank first line": '\n<?xml version="1.0"?>' + VALID_XML,
    "comments": insert_object_tags("<!-- checked -->"),
    "padded name": make_voc_xml((" dog\n", *DOG[1:])),
    "namespace": VALID_XML.replace("<annotation>", '<annotation xmlns="urn:labels">'),
}


@pytest.mark.parametrize("content", EQUIVALENT_FILES.values(), ids=EQUIVALENT_FILES)
def test_xml_variants_give_the_same_record(content):
    record = read_single_record(content)
    assert (record.names, record.boxes.tolist(), record.kinds.tolist()) == (("dog",), [DOG_BOX], [PLAIN])
    assert (record.width, record.height) == (64, 48)


@pytest.mark.parametrize(("encoding", "name"), [("GBK", "红 灯"), ("windows-1251", "кот"), ("Shift_JIS", "ねこ")])
def test_declared_encodings(encoding, name):
    content = f'<?xml version="1.0" encoding="{encoding}"?>' + make_voc_xml((name, *DOG[1:]))
    assert read_single_record(content.encode(encoding)).names == (name,)


@pytest.mark.parametrize(
    ("corners", "box"),
    [((0, 0, 70, 50), [0, 0, 64, 48]), ((5, 5, 5, 5), [4, 4, 5, 5]), ((1.5, 2.25, 9.5, 9), [0.5, 1.25, 9.5, 9])],
)
def test_boxes_are_clipped_and_keep_subpixel_values(corners, box):
    assert read_single_record(make_voc_xml(("dog", *corners))).boxes.tolist() == [box]


def test_difficult_and_no_objects():
    assert read_single_record(insert_object_tags("<difficult>1</difficult>")).kinds.tolist() == [DIFFICULT]
    assert read_single_record(make_voc_xml()).boxes.shape == (0, 4)


INVALID_FILES = {
    "broken XML": VALID_XML[:60],
    "wholly outside": make_voc_xml(("dog", 70, 10, 90, 20)),
    "four numbers": make_voc_xml(("dog", "11,5", 21, 30, 40)),
    "not a finite": make_voc_xml(("dog", "nan", 21, 30, 40)),
    "no <name>": make_voc_xml(("", *DOG[1:])),
    "no <bndbox>": "<annotation><object><name>dog</name></object></annotation>",
    "must be 0 or 1": insert_object_tags("<difficult>maybe</difficult>"),
    "not a VOC annotation": "<annotations/>",
    "over the limit of 5,000": make_voc_xml(*[DOG] * 5001),
    "over the limit of 16 MiB": VALID_XML + " " * (16 << 20),
    "states a size of 128 x 96": make_voc_xml(DOG, size=(128, 96)),
    "entities": '<!DOCTYPE a [<!ENTITY e SYSTEM "secret.txt">]>' + make_voc_xml(("&e;", *DOG[1:])),
}


@pytest.mark.parametrize("cause", INVALID_FILES)
def test_an_invalid_file_is_reported_with_its_cause(cause, tmp_path):
    write_file("secret.txt", "dog")
    write_file("a.xml", INVALID_FILES[cause])
    write_image("a.jpg")
    index = DatasetIndex(tmp_path)
    assert index.read_records("all") == []
    ((file, actual),) = index.problems
    assert file == str(tmp_path / "a.xml")
    assert cause in actual


@pytest.mark.parametrize(("policy", "box"), [("scale", [5, 10, 15, 20]), ("keep", DOG_BOX)])
def test_wrong_size_scales_or_keeps_boxes(policy, box):
    write_file("a.xml", make_voc_xml(DOG, size=(128, 96)))
    write_image("a.jpg")
    assert read_records(wrong_size=policy)[0].boxes.tolist() == [box]


def make_coco_with_crowds(objects, names, file_name="a.jpg"):
    return json.dumps(
        {
            "images": [{"id": 7, "file_name": file_name, "width": 64, "height": 48}],
            "categories": [{"id": 10 + i, "name": name} for i, name in enumerate(names)],
            "annotations": [
                {"image_id": 7, "category_id": 10 + label, "bbox": [x, y, w, h], "iscrowd": crowd}
                for label, x, y, w, h, crowd in objects
            ],
        }
    )


objects = st.tuples(st.integers(0, 2), st.integers(0, 31), st.integers(0, 23), st.integers(1, 32), st.integers(1, 24))


@given(st.lists(objects, max_size=6))
def test_voc_coco_and_yolo_read_the_same(boxes):
    names = ["no", "traffic light", "猫"]
    with tempfile.TemporaryDirectory() as directory:
        root = Path(directory)
        write_image(root / "images/a.jpg")
        write_file(root / "a.xml", make_voc_xml(*((names[c], x + 1, y + 1, x + w, y + h) for c, x, y, w, h in boxes)))
        write_file(root / "labels.json", make_coco_with_crowds([(*item, 0) for item in boxes], names))
        lines = (f"{c} {(x + w / 2) / 64} {(y + h / 2) / 48} {w / 64} {h / 48}\r\n" for c, x, y, w, h in boxes)
        write_file(root / "labels/a.txt", "".join(lines))
        write_file(root / "data.yaml", f"names: [{', '.join(names)}]")
        for format in ("voc", "coco", "yolo"):
            (record,) = read_records(root, format=format)
            assert record.names == tuple(names[item[0]] for item in boxes)
            expected = [value for _, x, y, w, h in boxes for value in (x, y, x + w, y + h)]
            assert record.boxes.ravel().tolist() == pytest.approx(expected, abs=1e-4)


@given(st.sampled_from(["a.xml", "a.txt"]), st.integers(0, 200), st.binary(max_size=4), st.integers(0, 20))
def test_corruption_gives_a_valid_record_or_a_problem(name, offset, inserted_bytes, deleted_count):
    content = VALID_XML.encode() if name == "a.xml" else b"0 0.5 0.5 0.25 0.25\n" * 10
    with tempfile.TemporaryDirectory() as directory:
        write_file(Path(directory, name), content[:offset] + inserted_bytes + content[offset + deleted_count :])
        write_image(Path(directory, "a.jpg"))
        index = DatasetIndex(Path(directory))
        records = index.read_records("all")
    assert len(records) + len(index.problems) == 1
    for record in records:
        assert ((record.normalised_boxes >= 0) & (record.normalised_boxes <= 1)).all()
        assert (record.boxes[:, 2:] > record.boxes[:, :2]).all()


def test_coco_crowds_and_splits(tmp_path):
    for split, crowd in (("train", 0), ("val", 1)):
        write_image(f"{split}2017/a.jpg")
        write_file(
            f"annotations/instances_{split}2017.json", make_coco_with_crowds([(0, 10, 20, 20, 20, crowd)], ["dog"])
        )
    (record,) = DatasetIndex(tmp_path).read_records("val")
    assert (record.image, record.kinds.tolist()) == (str(tmp_path / "val2017/a.jpg"), [CROWD])
