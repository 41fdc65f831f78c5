"""Tests of `anchordet.data.formats.huggingface`."""

import json

import pytest

from tests.data.builders import read_objects
from tests.helpers import DOG_BOX, collect_problems, write_file, write_image

CARD = """---
dataset_info:
  features:
  - name: objects
    sequence:
    - name: category
      dtype:
        class_label:
          names: {'0': cat, '1': dog}
---
# Pets
"""


@pytest.mark.parametrize(
    "objects",
    [
        {"bbox": [[10, 20, 20, 20]], "categories": ["dog"]},
        {"bbox": [[10, 20, 20, 20]], "category": [1], "id": [5], "area": [400]},
        [{"bbox": [10, 20, 20, 20], "label": "dog"}],
    ],
)
def test_hugging_face_metadata_is_read(objects):
    rows = {"a": objects, "empty": {"bbox": [], "categories": []}, "unlabelled": None}
    for name in rows:
        write_image(f"data/train/{name}.jpg")
    lines = (json.dumps({"file_name": f"{name}.jpg", "objects": value}) for name, value in rows.items())
    write_file("data/train/metadata.jsonl", "\r\n".join(lines))
    write_file("README.md", CARD)
    write_file("log.jsonl", '{"loss": 1}')
    assert read_objects() == {"a": [("dog", *DOG_BOX)], "empty": []}


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"file_name": "a.jpg"', "line 1: broken JSON"),
        ("", "the file is empty"),
        ('{"image": "a.jpg"}', "line 1: expected an object with a 'file_name'"),
        ('{"file_name": "a.jpg", "objects": {"bbox": [[1, 2, 3, 4]], "category": []}}', "differ in length"),
    ],
)
def test_invalid_hugging_face_metadata_is_reported(line, cause):
    write_image("a.jpg")
    write_file("metadata.jsonl", line)
    assert cause in collect_problems()[0]
