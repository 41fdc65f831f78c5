"""Tests of `anchordet.data.formats.registry`."""

import json

import pytest

from anchordet.data.formats.registry import FORMAT_MODULES
from tests.data.builders import (
    read_objects,
)
from tests.helpers import DOG_BOX, collect_problems, get_ids, make_data_settings, read_records, write_file, write_image


@pytest.fixture(autouse=True)
def _register_box_list(monkeypatch):
    monkeypatch.setitem(FORMAT_MODULES, "box_list", "tests.data.formats.box_list")


def test_one_table_entry_adds_a_format():
    for name in "ab":
        write_image(f"images/{name}.jpg")
    write_file("all.json", json.dumps({"box_list": {"a.jpg": [["dog", *DOG_BOX]], "b.jpg": []}}))
    assert read_objects() == {"a": [("dog", *DOG_BOX)], "b": []}
    assert make_data_settings("data.format=box_list").format == "box_list"
    assert get_ids(read_records(format="box_list")) == ["a", "b"]


@pytest.mark.parametrize("suffix", [".boxes", ".txt"])
def test_a_new_format_may_have_any_suffix(suffix, monkeypatch):
    monkeypatch.setattr("tests.data.formats.box_list.SUFFIXES", (suffix,))
    write_image("images/a.jpg")
    write_file(f"all{suffix}", json.dumps({"box_list": {"a.jpg": [["dog", *DOG_BOX]]}}))
    assert read_objects() == read_objects(f"all{suffix}") == {"a": [("dog", *DOG_BOX)]}


@pytest.mark.parametrize(
    ("content", "cause"), [([], "a box_list field is"), ({"a.jpg": [["dog"]]}, "(a.jpg): not enough")]
)
def test_parse_errors_of_a_new_format_are_problems(content, cause):
    write_image("a.jpg")
    write_file("all.json", json.dumps({"box_list": content}))
    (problem,) = collect_problems()
    assert cause in problem
