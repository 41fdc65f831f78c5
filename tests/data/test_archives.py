"""Tests of `anchordet.data.archives`."""

import shutil
import tarfile
import zipfile
from pathlib import Path

import pytest

from anchordet import UserError
from anchordet.data import archives
from tests.helpers import (
    get_ids,
    load_data,
    read_records,
    write_file,
    write_pair,
)


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache/anchordet"


@pytest.mark.parametrize("format", ["zip", "gztar"])
def test_an_archive_is_a_root_and_a_replaced_one_is_extracted_again(format, cache_directory):
    write_pair("export/train", "a")
    write_pair("export/valid", "b")
    archive = shutil.make_archive("pets", format, "export")
    data = load_data(archive)
    assert (get_ids(data.train), get_ids(data.val), data.settings.root) == (["a"], ["b"], archive)
    assert load_data(archive).train[0].image == data.train[0].image
    write_pair("export/train", "c")
    assert get_ids(load_data(shutil.make_archive("pets", format, "export")).train) == ["a", "c"]


@pytest.mark.parametrize(
    ("name", "size", "cause"),
    [("../a.txt", 1, "outside"), ("x\\..\\..\\a.txt", 1, "outside"), ("a.txt", 10**6, "100 times its size")],
)
def test_an_unsafe_zip_is_rejected_and_leaves_no_files(name, size, cause, cache_directory, monkeypatch):
    monkeypatch.setattr(archives, "RATIO_EXEMPT_BYTES", 1000)
    with zipfile.ZipFile("export.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(name, bytes(size))
    with pytest.raises(UserError, match=cause):
        read_records("export.zip")
    assert not list(cache_directory.iterdir())


def test_links_corrupt_archives_and_unknown_suffixes_are_rejected(cache_directory):
    write_pair(".", "a")
    Path("link").symlink_to("JPEGImages")
    with tarfile.open("links.tar", "w") as archive:
        archive.add("link")
    write_file("broken.zip", "not a zip")
    write_file("export.rar", "Rar!")
    for root, cause in (
        ("links.tar", "is a link"),
        ("broken.zip", "not a zip"),
        ("export.rar", "nor a file that ends"),
    ):
        with pytest.raises(UserError, match=cause):
            read_records(root)
