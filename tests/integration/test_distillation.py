"""Learning from a teacher: its features, its labels on footage, and what must not leak."""

import shutil
from contextlib import closing
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Trainer
from PIL import Image

from anchordet import DetectionData, DetectionModule, Detector, UserError, run
from anchordet.checkpoints import format as checkpoint_format
from anchordet.checkpoints.format import Checkpoint
from anchordet.data.dataset import build_dataset_index, load_training_data
from anchordet.data.demo import draw_unlabelled_images
from anchordet.data.loading.feature_store import FeatureStore
from anchordet.data.settings import DataSettings
from anchordet.data.splits.fingerprints import NEW, TRAINED, build_fingerprints, match_fingerprints, merge_fingerprints
from anchordet.inference.video.frames import VideoWriter
from anchordet.training.distillation import pseudo_labels
from anchordet.training.distillation.cached import CachedDistillation
from tests.helpers import load_data, load_weights, write_file, write_image
from tests.mock_gpu import mock_gpus
from tests.training.weight_check import CHECK_SYNCHRONISATION

STUDENT = (
    "model=nano",
    "model.size=slim",
    "image_size=128",
    "batch_size=4",
    "trainer.precision=32-true",
    "logger=none",
)


@pytest.fixture(autouse=True)
def _isolate_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def student(shapes, trained):
    given = (f"data.root={shapes}", f"teacher={trained['ckpt']}")
    return lambda *keys, **more: run("train", *STUDENT, *given, *keys, **more)


@pytest.fixture
def added(shapes, trained):
    """The records that the teacher adds from the directory `new`."""

    def add_records(**settings):
        data = load_training_data(DataSettings(str(shapes), unlabelled="new", **settings))
        more = pseudo_labels.add_pseudo_labels(data, Checkpoint.load(trained["ckpt"]), "cpu")
        assert (match_fingerprints(more.train, more.fingerprints) == TRAINED).all()
        return more.train[len(data.train) :]

    draw_unlabelled_images(Path("new"), 4)
    return add_records


def test_the_student_distils_and_is_then_on_its_own(student, trained, monkeypatch):
    losses, forward = [], CachedDistillation.forward
    monkeypatch.setattr(
        CachedDistillation, "forward", lambda *a: losses.append((x := forward(*a))["teacher_loss"].item()) or x
    )
    shutil.copy(trained["ckpt"], "teacher.ckpt")
    ckpt = student("trainer=cpu", "teacher=teacher.ckpt", epochs=20)["ckpt"]
    assert sum(losses[-10:]) < 0.95 * sum(losses[:10])
    assert Checkpoint.load(ckpt).config.teacher == str(Path("teacher.ckpt").resolve())
    Path("teacher.ckpt").unlink()
    assert Detector.load(ckpt).classes == DetectionModule.load_from_checkpoint(ckpt).classes != []


def test_a_resumed_student_ends_with_the_same_weights(student):
    draw_unlabelled_images(Path("new"), 4)
    keys = ("trainer=cpu", "data.unlabelled=new", "epochs=2")
    uninterrupted = load_weights(student(*keys)["ckpt"])
    half = student(*keys, "+callbacks.half._target_=tests.helpers.StopAt", "+callbacks.half.step=3")["ckpt"]
    assert Checkpoint.load(half).step == 3
    resumed = run("train", "callbacks.half.step=99", "trust=tests.helpers", resume=half)["ckpt"]
    torch.testing.assert_close(load_weights(resumed), uninterrupted, atol=0, rtol=0)


def test_a_student_trains_on_a_gpu(student):
    draw_unlabelled_images(Path("new"), 2)
    with mock_gpus():
        scores = student("trainer=gpu", "trainer.workers=0", "data.unlabelled=new", epochs=0.5)
    assert Checkpoint.load(scores["ckpt"]).step == 2


def test_a_plain_trainer_adds_the_unlabelled_data_to_each_data_once(shapes, trained):
    draw_unlabelled_images(Path("new"), 2)
    module = DetectionModule("nano", "image_size=128", "batch_size=2", teacher=trained["ckpt"])
    first, second = (DetectionData(DataSettings(str(shapes), unlabelled="new")) for _ in range(2))
    for data in (first, second, second):
        Trainer(accelerator="cpu", max_steps=1, barebones=True, limit_val_batches=0).fit(module, data)
        assert len(data.plan.dataset.train) == 14


def test_a_student_trains_in_two_processes(student):
    assert student("trainer=cpu", CHECK_SYNCHRONISATION, devices=2, epochs=1)["images"] == 5


def test_unlabelled_data_gets_the_teachers_boxes(added, trained):
    records, teacher = added(), Detector.load(trained["ckpt"], "cpu")
    assert len(records) == 4
    assert sum(len(record.names) for record in records)
    for record in records:
        (prediction,) = teacher.predict(record.image)
        assert record.boxes[~record.crowd] == pytest.approx(prediction.boxes, abs=0.01)


def test_scored_images_and_duplicates_are_not_added(added, shapes):
    data = load_data(shapes)
    shutil.copy(data.val[0].image, "new/same.jpg")
    Image.open(data.val[1].image).save("new/again.jpg", quality=80)
    shutil.copy(data.train[0].image, "new/labelled.jpg")
    assert len(added()) == 4


def test_a_video_gives_a_frame_a_second_and_long_unlabelled_data_is_thinned(added, monkeypatch):
    scenes = sorted(Path("new").iterdir())
    with closing(VideoWriter(Path("new/clip.mp4"))) as video:
        for number in range(20):
            video.write_frame(Image.open(scenes[number // 5]), number / 5)
    for path in scenes:
        path.unlink()
    assert [Path(record.image).name for record in added()] == [f"{number:08}.jpg" for number in (0, 5, 10, 15)]
    monkeypatch.setattr(pseudo_labels, "MAX_IMAGES", 2)
    assert [Path(record.image).name for record in added()] == ["00000000.jpg", "00000015.jpg"]
    assert [path.name for path in pseudo_labels._extract_frames(Path("new/clip.mp4"), 3)] == [
        "00000000.jpg",
        "00000010.jpg",
    ]


def test_unlabelled_data_among_yolo_images_is_not_background():
    for name in "abcd":
        write_image(f"data/images/{name}.jpg")
    for name in "ab":
        write_file(f"data/labels/{name}.txt", "0 0.5 0.5 0.2 0.2")
    read = [
        build_dataset_index(DataSettings("data", unlabelled=choice)).read_records("all")
        for choice in ("auto", "data/images")
    ]
    assert [len(records) for records in read] == [4, 2]


def test_bad_unlabelled_data_is_named_or_skipped(added):
    write_file("new/cut.jpg", b"no picture")
    write_file("new/cut.mp4", b"no video")
    with pytest.raises(UserError, match=r"(?s)2 problems.*cut\.mp4.*cut\.jpg.*skip_bad"):
        added()
    assert len(added(skip_bad=True)) == 4


def test_what_the_teacher_trained_on_does_not_validate(student):
    with pytest.raises(UserError, match="trained on every image"):
        student("data.train_split=val", "data.val_split=train", epochs=1)


def test_check_refuses_a_split_that_the_teacher_trained_on(shapes, trained):
    with pytest.raises(UserError, match="trained on every image"):
        run("check", f"data.root={shapes}", "data.train_split=val", "data.val_split=train", teacher=trained["ckpt"])


def test_the_teacher_checkpoint_is_read_once(student, trained, monkeypatch):
    paths = []
    read_checkpoint = checkpoint_format.read_checkpoint
    monkeypatch.setattr(checkpoint_format, "read_checkpoint", lambda path: paths.append(path) or read_checkpoint(path))
    draw_unlabelled_images(Path("new"), 2)
    student("trainer=cpu", "data.unlabelled=new", "trainer.max_steps=1")
    assert paths.count(Path(trained["ckpt"])) == 1


def test_two_fingerprint_sets_combine(shapes):
    a, b, c, d = load_data(shapes).train[:4]
    both = merge_fingerprints(build_fingerprints([a], [b]), build_fingerprints([b], [c]))
    assert match_fingerprints([a, b, d], both).tolist() == [TRAINED, TRAINED, NEW]
    assert match_fingerprints([c], both)[0] not in (TRAINED, NEW)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("data.unlabelled=new", "Add teacher="),
        ("data.unlabelled=skp", "nor auto"),
        ("data.unlabelled=new teacher=voc", "lacks these classes"),
        ("teacher=gone.ckpt", "gone.ckpt is not a file"),
        ("teacher=voc model=ssd7x7", "model=nano or model=auto"),
    ],
)
@pytest.mark.parametrize("command", ["train", "check"])
def test_train_and_check_refuse_the_same_keys(command, keys, message, shapes):
    draw_unlabelled_images(Path("new"), 1)
    with pytest.raises(UserError, match=message):
        run(command, "model=nano", f"data.root={shapes}", *keys.split())
    assert not Path("outputs").exists()


def test_the_teacher_is_run_at_each_pyramid_level(student, monkeypatch):
    cached = []
    write_maps = FeatureStore.write_maps
    monkeypatch.setattr(FeatureStore, "write_maps", lambda *args: cached.append(args[2]) or write_maps(*args))
    monkeypatch.setattr("anchordet.config.autoconfig.auxiliary_backbone.MAX_CACHE_BYTES", 1)
    student("trainer=cpu", "windows.coarse_scales=[0.5]", "trainer.max_steps=2")
    fine, coarse = ([features.shape[0] for features in maps] for maps in zip(*cached, strict=True))
    assert fine == [7] * 12  # 128 pixels at 4:3 and stride 16, whatever the memory limit
    assert coarse == [rows // 2 for rows in fine] and len(fine) == 12
