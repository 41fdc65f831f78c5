"""No image is in two splits, and a run's fingerprints restore its split."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest
from PIL import Image, ImageEnhance

from anchordet import UserError
from anchordet.data.dataset import load_training_data
from anchordet.data.evaluation_data import load_evaluation_data
from anchordet.data.settings import DataSettings
from anchordet.data.splits.format_1 import FORMAT_1_FINGERPRINTS
from tests.helpers import draw_scene, get_ids, write_labelled_image

EDITS = {
    "re-encoded": lambda image: image,
    "resized": lambda image: image.resize((128, 128)),
    "mirrored": lambda image: image.transpose(Image.Transpose.FLIP_LEFT_RIGHT),
    "rotated": lambda image: image.transpose(Image.Transpose.ROTATE_90),
    "darker": lambda image: ImageEnhance.Brightness(image).enhance(0.85),
}


def write_scenes(directory, seeds):
    for seed in seeds:
        write_labelled_image(f"{directory}/n{seed}.jpg", draw_scene(seed), quality=95)


@pytest.mark.parametrize("split", ["val", "test"])
@pytest.mark.parametrize("edit", EDITS)
def test_duplicate_of_an_evaluation_image_is_excluded_from_training(edit, split, capsys):
    for directory, seeds in (("train", [0, 1]), ("val", [2]), ("test", [3])):
        write_scenes(directory, seeds)
    write_labelled_image("train/copy.jpg", EDITS[edit](draw_scene(2 if split == "val" else 3)), quality=60)
    assert get_ids(load_training_data(DataSettings(".")).train) == ["n0", "n1"]
    assert "1 left out of training as copies" in capsys.readouterr().out


def test_relabelled_duplicates_and_roboflow_variants_are_excluded():
    write_scenes("train", [0])
    write_scenes("val", [1])
    write_labelled_image("train/again.png", draw_scene(1), (1, 0.2, 0.2, 0.1, 0.1))
    write_labelled_image("val/cat_jpg.rf.0a.jpg", draw_scene(2))
    write_labelled_image("train/cat_jpg.rf.9f.jpg", draw_scene(2).rotate(20))
    assert get_ids(load_training_data(DataSettings(".")).train) == ["n0"]


@pytest.mark.slow
def test_identical_labels_allow_clipped_highlights_but_not_a_moving_mark():
    def draw_highlighted_scene(seed, factor=1.0):
        image = draw_scene(seed, (640, 480))
        image.paste((250, 215, 60), (100, 100, 220, 200))
        return ImageEnhance.Brightness(image).enhance(factor)

    write_scenes("photos/train", [0])
    write_labelled_image("photos/val/a.jpg", draw_highlighted_scene(1))
    write_labelled_image("photos/train/brighter.jpg", draw_highlighted_scene(1, 1.3))
    assert get_ids(load_training_data(DataSettings("photos")).train) == ["n0"]

    for index in range(20):  # one box on every image, and a faint mark that moves inside it
        image = draw_scene(5, (640, 480))
        mark_box = (200 + 12 * index, 200, 210 + 12 * index, 210)
        image.paste(ImageEnhance.Brightness(image.crop(mark_box)).enhance(0.7), mark_box)
        write_labelled_image(f"line/{'val' if index < 4 else 'train'}/{index}.png", image)
    assert len(load_training_data(DataSettings("line")).train) == 16


def add_ball(background, x, y):
    image = background.copy()
    image.paste("white", (x, y, x + 6, y + 6))
    return image, (0, (x + 3) / image.width, (y + 3) / image.height, 6 / image.width, 6 / image.height)


def test_fixed_camera_images_are_not_duplicates():
    for index in range(30):
        sample = add_ball(draw_scene(0, (640, 480)), 20 * index, 15 * (index * 7 % 30))
        write_labelled_image(f"{'val' if index < 6 else 'train'}/{index}.jpg", *sample)
    assert len(load_training_data(DataSettings(".")).train) == 24
    for path in Path("val").iterdir():
        path.rename(f"train/{path.name}")
    data = load_training_data(DataSettings("train"))
    assert len(data.train + data.val) == 30
    assert len(data.train) >= 18


def test_hold_out_keeps_duplicates_in_one_split():
    for seed in range(15):
        for name, edit in EDITS.items():
            write_labelled_image(f"{seed}-{name}.jpg", edit(draw_scene(seed)))
    data = load_training_data(DataSettings("."))
    train, val = ({record.id.split("-")[0] for record in subset} for subset in (data.train, data.val))
    assert val
    assert not train & val
    assert len(data.train + data.val) == 75


@pytest.mark.parametrize("camera", ["still", "panning"])
def test_a_clips_frames_stay_together(camera):
    for clip in range(10):
        for frame in range(8):
            shift = 2 * frame if camera == "panning" else 0
            view = draw_scene(clip, (220, 144)).crop((shift, 0, shift + 192, 144))
            name = hashlib.sha256(bytes([clip, frame])).hexdigest()[:6]
            write_labelled_image(f"{name}-{clip}.jpg", *add_ball(view, 10 + 15 * frame, 60))
    data = load_training_data(DataSettings("."))
    train, val = ({record.id.split("-")[1] for record in subset} for subset in (data.train, data.val))
    assert (len(train) + len(val), len(data.train + data.val)) == (10, 80)


def test_a_single_clip_is_cut_in_time():
    for frame in range(30):
        write_labelled_image(f"frame{frame}.jpg", draw_scene(0, (260, 144)).crop((2 * frame, 0, 2 * frame + 192, 144)))
    data = load_training_data(DataSettings("."))
    assert get_ids(data.val) == [f"frame{frame}" for frame in range(24, 30)]
    assert len(data.train) >= 22


def test_metadata_does_not_change_the_hold_out():
    write_scenes(".", range(30))
    before = get_ids(load_training_data(DataSettings(".")).val)
    for path in Path().glob("*.jpg"):
        path.write_bytes(b"\xff\xd8\xff\xfe\x00\x04hi" + path.read_bytes()[2:])
    assert get_ids(load_training_data(DataSettings(".")).val) == before


@pytest.mark.slow
@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("is_deleted", [False, True])
def test_fingerprints_restore_the_hold_out_of_edited_files(edit, is_deleted):
    write_scenes("old", range(30))
    first = load_training_data(DataSettings("old"))
    stored = json.loads(json.dumps(first.fingerprints))
    assert [record.id for record in load_training_data(DataSettings("old"), fingerprints=stored).train] == [
        record.id for record in first.train
    ]
    for seed in range(30):
        write_labelled_image(f"new/renamed-n{seed}.jpg", EDITS[edit](draw_scene(seed)), quality=70)
    if is_deleted:
        shutil.rmtree("old")
    held_out = [f"renamed-{image_id}" for image_id in get_ids(first.val)]
    assert get_ids(load_training_data(DataSettings("new"), fingerprints=stored).val) == held_out
    write_scenes("new", range(30, 50))
    settings = DataSettings("new")
    assert get_ids(load_evaluation_data(settings, None, [], first.settings, stored).records) == held_out
    without_trained = load_evaluation_data(settings, "all", [], first.settings, stored)
    assert (len(without_trained.records), without_trained.excluded_count) == (20 + len(held_out), len(first.train))
    with_trained = load_evaluation_data(settings, "all", [], first.settings, stored, count_trained=True)
    assert (len(with_trained.records), with_trained.trained_count) == (50, len(first.train))


def test_added_duplicate_is_not_scored_twice():
    write_scenes(".", range(20))
    first = load_training_data(DataSettings("."))
    write_labelled_image("copy.jpg", Image.open(first.val[0].image), quality=50)
    assert get_ids(
        load_evaluation_data(first.settings, None, [], first.settings, first.fingerprints).records
    ) == get_ids(first.val)


def test_source_checkpoint_training_images_never_validate():
    write_scenes("a/train", range(4))
    write_scenes("a/val", [4])
    write_scenes("b/train", [5])
    write_scenes("b/val", [0, 6])
    second = load_training_data(DataSettings("b"), fingerprints=load_training_data(DataSettings("a")).fingerprints)
    assert get_ids(second.val) == ["n6"]
    with pytest.raises(UserError, match="trained on every image"):
        load_evaluation_data(DataSettings("a/train"), "all", [], second.settings, second.fingerprints)


def test_format_1_checkpoint_keeps_its_hold_out():
    write_scenes("data", range(30))
    paths = Path("data").glob("*.jpg")
    expected = sorted(
        path.stem for path in paths if int.from_bytes(hashlib.sha256(path.read_bytes()).digest()[:16]) % 5 == 0
    )
    run = load_training_data(DataSettings("data"), fingerprints=FORMAT_1_FINGERPRINTS)
    assert get_ids(run.val) == get_ids(load_evaluation_data(run.settings, None, [], run.settings).records) == expected
    shutil.copytree("data", "moved")
    assert get_ids(load_evaluation_data(DataSettings("moved"), "all", [], run.settings).records) == expected
