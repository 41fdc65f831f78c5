"""Layouts, splits and classes."""

import hashlib
import http.server
import io
import shutil
import tarfile
import threading
from pathlib import Path

import pytest

from anchordet import UserError, run
from anchordet.data.dataset import load_training_data
from tests.helpers import (
    DOG,
    DOG_BOX,
    get_ids,
    load_data,
    make_data_settings,
    make_voc_xml,
    read_records,
    write_file,
    write_image,
    write_pair,
)


def write_devkit_year(root, **lists):
    for split, names in lists.items():
        write_file(f"{root}/ImageSets/Main/{split}.txt", "\n".join(names))
        for name in names:
            write_pair(root, name)


@pytest.mark.parametrize("root", [".", "VOCdevkit", "VOCdevkit/VOC2007"])
def test_devkit_from_any_level(root):
    write_devkit_year("VOCdevkit/VOC2007", train="ab", val="c")
    write_image("VOCdevkit/VOC2007/SegmentationClass/a.png")
    write_file("VOCdevkit/VOC2007/ImageSets/Main/dog_train.txt", "a  1\n")
    write_file("VOCdevkit/VOC2007/ImageSets/Layout/train.txt", "c  2\n")
    write_file("VOCdevkit/VOC2007/ImageSets/Segmentation/val.txt", "a\n")
    data = load_data(root)
    assert (get_ids(data.train), get_ids(data.val), data.classes) == (["a", "b"], ["c"], ["dog"])


def test_standard_splits_over_two_years():
    write_devkit_year("VOC2007", trainval="ab", test="c")
    write_devkit_year("VOC2012", trainval="d", test="e")
    assert [get_ids(load_data(".", f"data={name}").train) for name in ("voc07", "voc0712")] == [
        ["a", "b"],
        ["a", "b", "d"],
    ]
    assert get_ids(load_data(".", "data=voc0712").val) == ["c"]
    shutil.rmtree("VOC2012")
    with pytest.raises(UserError, match="no VOC2012"):
        load_data(".", "data=voc0712")


@pytest.mark.parametrize(("annotations", "images"), [("annotations", "images"), ("annots", "images"), (".", ".")])
def test_layouts_without_lists(annotations, images):
    for index in range(20):
        write_pair(".", f"n{index}", annotations=annotations, images=images)
    write_file(f"{annotations}/._n0.xml", "a Mac's resource fork")
    data = load_data()
    assert get_ids(data.train + data.val) == sorted(f"n{index}" for index in range(20))
    assert 0 < len(data.val) < len(data.train)
    assert all(record.boxes.tolist() == [DOG_BOX] and Path(record.image).stem == record.id for record in data.train)


@pytest.mark.parametrize("pattern", ["{}", "{}/KIND", "KIND/{}", "{}_KIND"])
def test_split_directories_with_colliding_names(pattern):
    for split in ("train", "valid", "test"):
        directory = pattern.format(split)
        write_pair(
            ".", "a", annotations=directory.replace("KIND", "labels"), images=directory.replace("KIND", "images")
        )
    data = load_data()
    assert ["train" in record.image.removeprefix(str(Path.cwd())) for record in data.train] == [True]
    assert ["valid" in record.image.removeprefix(str(Path.cwd())) for record in data.val] == [True]


def test_missing_image_is_not_replaced_by_a_name_collision():
    for split in ("train", "valid"):
        write_pair(split, "0")
    Path("valid/JPEGImages/0.jpg").unlink()
    with pytest.raises(UserError, match=r"0\.xml: its image is missing"):
        load_data()


def test_image_directories_define_the_splits(capsys):
    for name, images in (("a", "images/train"), ("b", "images/val"), ("c", "images/more")):
        write_pair(".", name, images=images)
    data = load_data()
    assert (get_ids(data.train), get_ids(data.val)) == (["a"], ["b"])
    assert "1 in no split" in capsys.readouterr().out


def test_yolo_directories_with_separate_class_lists():
    for directory, name, classes in (("monday", "train_0001", "cat\ndog"), ("tuesday", "b", "dog\ncat")):
        write_image(f"{directory}/{name}.jpg")
        write_file(f"{directory}/{name}.txt", "0 0.5 0.5 0.5 0.5 7")
        write_file(f"{directory}/classes.txt", classes)
    write_image("runs/detect/train/batch0.jpg")
    write_file("runs/log.json", "")
    assert [record.names for record in read_records()] == [("cat",), ("dog",)]
    write_file("data.yaml", "nc: 2\ntrain: ../tuesday\nval: [monday]")
    assert (get_ids(load_data().train), get_ids(load_data().val)) == (["b"], ["train_0001"])


def test_cvat_default_list():
    write_devkit_year(".", default=[f"frame {index}" for index in range(10)])
    write_pair(".", "unlisted")
    data = load_data()
    assert len(data.train + data.val) == 10


def test_vott_lists_by_class():
    for name in ("a 1", "b", "c"):
        write_pair(".", name)
    for label in ("cat", "big_dog"):
        write_file(f"ImageSets/Main/{label}_train.txt", "a 1.jpg 1\nb.jpg -1\n")
        write_file(f"ImageSets/Main/{label}_val.txt", "c.jpg -1\n")
    data = load_data()
    assert (get_ids(data.train), get_ids(data.val)) == (["a 1", "b"], ["c"])


def test_split_lists_with_bom_paths_and_repeats():
    write_devkit_year(".", train=["a", "b.1"], val="c")
    write_file("ImageSets/Main/train.txt", "\ufeffa.jpg \r\n\r\nC:\\data\\b.1.JPG\r\na\r\n")
    assert get_ids(load_data().train) == ["a", "b.1"]


def test_a_renamed_annotation_finds_its_image_by_filename():
    write_devkit_year(".", train="a", val="b")
    Path("JPEGImages/a.jpg").rename("JPEGImages/photo.jpg")
    write_file("Annotations/a.xml", make_voc_xml(DOG, extra="<filename>photo.jpg</filename>"))
    assert Path(load_data().train[0].image).name == "photo.jpg"


def test_hold_out_is_stable_and_keeps_duplicates_together():
    for index in range(30):
        write_pair(".", f"n{index}")
    before = load_data()
    for index in range(30):
        write_pair(".", f"more{index}")
        write_file(f"Annotations/copy{index}.xml", make_voc_xml(DOG))
        shutil.copy(f"JPEGImages/n{index}.jpg", f"JPEGImages/copy{index}.jpg")
    after = load_data()
    for split in ("train", "val"):
        ids_before = get_ids(getattr(before, split))
        assert {*ids_before, *(name.replace("n", "copy") for name in ids_before)} <= set(get_ids(getattr(after, split)))


def test_validation_images_are_excluded_from_training(capsys):
    write_devkit_year(".", train="abcd", val="de")
    shutil.copy("JPEGImages/e.jpg", "JPEGImages/a.jpg")
    assert get_ids(load_data().train) == ["b", "c"]
    assert "1 left out of training" in capsys.readouterr().out


def write_class_names(*names):
    write_devkit_year(".", train="a", val="b")
    for image_id in "ab":
        write_file(f"Annotations/{image_id}.xml", make_voc_xml(*((name, *DOG[1:]) for name in names)))


def test_case_variants_are_merged_except_single_letters(capsys):
    write_class_names("dog", " dog\u200b", "Dog", "ｄｏｇ", "A", "a", "sign_B", "sign_b", "caf\u00e9", "cafe\u0301")
    assert load_data().classes == ["A", "a", "caf\u00e9", "dog", "sign_B", "sign_b"]
    assert "'Dog' into 'dog'" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("classes.txt", "Turkey\nturkey\n"),
        ("labelmap.txt", "# label:color\nTurkey:1,2,3::\nturkey:4,5,6::\n"),
        ("pascal_label_map.pbtxt", "item {\n id: 1\n name: 'Turkey'\n}\nitem {\n id: 2\n name: 'turkey'\n}"),
    ],
)
def test_declared_classes_stay_apart(file, content):
    write_class_names("Turkey", "turkey")
    write_file(file, content)
    assert load_data().classes == ["Turkey", "turkey"]


def test_a_subset_of_classes():
    write_class_names("cat", "红 灯", "007")
    data = load_data(".", "data.classes=[红 灯, 007]")
    assert (data.classes, data.train[0].names) == (["红 灯", "007"], ("红 灯", "007"))
    with pytest.raises(UserError, match="Did you mean 'cat'"):
        load_data(".", "data.classes=[catt]")


def test_one_message_lists_every_problem_and_files_stay_as_they_are():
    write_devkit_year(".", train="abcd", val="e")
    write_file("Annotations/a.xml", "<annotation>")
    Path("JPEGImages/b.jpg").unlink()
    Path("Annotations/c.xml").unlink()

    def get_modification_times():
        return {path: path.stat().st_mtime_ns for path in Path().rglob("*")}

    before = get_modification_times()
    with pytest.raises(UserError) as error:
        load_data()
    for part in ("a.xml: broken XML", "b.xml: its image is missing", "'c' has no annotation", "data.skip_bad=true"):
        assert part in str(error.value)
    assert get_ids(load_data(".", "data.skip_bad=true").train) == ["d"]
    assert get_modification_times() == before


def test_edited_annotation_is_reloaded():
    write_class_names("cat")
    assert load_data().classes == ["cat"]
    write_class_names("cow")
    assert load_data().classes == ["cow"]


@pytest.mark.slow
def test_check_counts_and_reports():
    write_devkit_year("data", train="abc", val="d")
    write_file("data/Annotations/a.xml", "<annotation>")
    write_file("data/Annotations/b.xml", make_voc_xml(DOG, ("Dog", *DOG[1:])))
    write_image("data/JPEGImages/unlabelled.jpg")
    summary = run("check", "data.root=data", "model=ssd7x7", "backbone=test_resnet")
    assert (summary["images"], summary["objects"], summary["classes"]) == (3, 4, {"dog": 4})
    assert summary["splits"]["train"]["objects"] == 3
    assert [Path(problem["file"]).name for problem in summary["problems"]] == ["a.xml"]
    assert {"b.xml", "unlabelled.jpg"} <= {Path(note["file"]).name for note in summary["notes"]}
    assert summary["coverage"] == 1


@pytest.fixture
def archive_server(tmp_path, monkeypatch):
    """A config whose archive comes from a loopback server, the server, and the paths requested from it."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    write_devkit_year("VOCdevkit/VOC2007", trainval="ab", test="c")
    with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w") as tar:
        tar.add("VOCdevkit")
    requests = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(archive.getvalue())

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        data = make_data_settings("data=voc07")
        url = f"http://127.0.0.1:{server.server_port}/voc.tar"
        data.archives = [{"url": url, "md5": hashlib.md5(archive.getvalue()).hexdigest()}]
        yield data, server, requests
        server.shutdown()


def test_downloads_once(archive_server):
    data, _, requests = archive_server
    assert [get_ids(load_training_data(data).train) for _ in range(2)] == [["a", "b"]] * 2
    assert len(requests) == 1


def test_a_wrong_checksum_leaves_nothing(archive_server):
    archive_server[0].archives[0]["md5"] = "0" * 32
    with pytest.raises(UserError, match="checksum"):
        load_training_data(archive_server[0])
    assert not list(Path("cache/anchordet").iterdir())


def test_offline_names_data_root(archive_server):
    data, server, _ = archive_server
    server.shutdown()
    server.server_close()
    with pytest.raises(UserError, match=r"data\.root="):
        load_training_data(data)


def test_demo_set_is_announced_and_never_replaces_a_missing_root(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    assert load_training_data(make_data_settings()).classes == ["circle", "square", "triangle"]
    first_line = capsys.readouterr().out.splitlines()[0]
    assert "demo" in first_line
    assert "data.root=" in first_line
    with pytest.raises(UserError, match=r"is not a (folder|directory)"):
        load_data("missing")
