import shutil
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from PIL import Image

from anchordet import Detector, UserError, run
from anchordet.inference.drawing import LabelledBox, draw_boxes, find_font
from tests.helpers import read_records, write_file
from tests.mock_detector import read_entries


def test_a_detector_loads_in_inference_mode(trained, photo):
    with torch.inference_mode():
        assert len(Detector.load(trained["ckpt"], "cpu").predict(photo, 0)[0].scores)


def test_every_kind_of_input_gives_the_same_boxes(detector, photo, trained):
    array = np.array(Image.open(photo))
    tensor = torch.from_numpy(array).permute(2, 0, 1)
    (expected,) = detector.predict(photo)
    assert len(expected.boxes)
    assert expected.scores.min() >= detector.threshold == trained["best_f1"]["threshold"]
    inputs = [str(photo), Image.open(photo), array, array / 255, tensor, tensor / 255]
    for prediction in [*detector.predict(inputs), *detector.predict(array), *detector.predict(tensor[None])]:
        np.testing.assert_allclose(prediction.boxes, expected.boxes, atol=0.01)
        assert (prediction.labels, prediction.width, prediction.height) == (expected.labels, 320, 240)
    assert detector.predict([]) == []


@pytest.mark.parametrize("image", [np.zeros((3, 20, 20), np.uint8), np.full((9, 9, 3), -1.5), [None], "missing.jpg"])
def test_invalid_inputs_are_rejected(detector, image):
    with pytest.raises(UserError):
        detector.predict(image)


def test_command_api_and_evaluate_agree_on_a_rotated_photo(detector, trained, photo, shapes):
    exif = Image.Exif()
    exif[0x0112] = 6
    write_file("data/a.xml", (shapes / "Annotations/train_0000.xml").read_bytes())
    Image.open(photo).transpose(Image.Transpose.ROTATE_90).save("data/a.png", exif=exif)
    (upright,) = detector.predict(photo, 0)
    run("predict", ckpt=trained["ckpt"], source="data/a.png", threshold=0, trainer="cpu", output_dir="out")
    (entry,) = read_entries()
    for boxes in (entry["boxes"], *(f.boxes for f in detector.predict(["data/a.png", Image.open("data/a.png")], 0))):
        np.testing.assert_allclose(boxes, upright.boxes, atol=0.01)
    overrides = ("data.root=data", "count_trained=true", "split=all", "trainer=cpu")
    run("evaluate", *overrides, ckpt=trained["ckpt"], output_dir="scores")
    lines = [line for path in Path("scores").glob("detections/*.txt") for line in path.read_text().splitlines()]
    rows = np.array(sorted(([float(v) for v in line.split()[1:]] for line in lines), reverse=True))
    (unfiltered,) = detector.predict_unfiltered([photo])
    np.testing.assert_allclose(rows[:, 1:] - [1, 1, 0, 0], unfiltered.boxes, atol=0.01)


def test_name_collisions_are_resolved_and_an_unreadable_file_is_skipped(trained, photo, capsys):
    for name in ("in/a/x.jpg", "in/b/x.jpg", "in/b/x.jpeg"):
        write_file(name, photo.read_bytes())
    write_file("in/a/broken.jpg", photo.read_bytes()[:900])
    with pytest.raises(UserError, match="1 file"):
        run("predict", ckpt=trained["ckpt"], source="in", output_dir="out")
    assert "broken.jpg" in capsys.readouterr().err
    assert len(read_entries()) == len(list(Path("out/drawn").rglob("*.jpg"))) == 3
    assert run("predict", ckpt=trained["ckpt"], source="in/**/x.jpg")["images"] == 2


def test_voc_output_can_be_trained_on_and_is_never_overwritten(trained, photo):
    write_file("new/images/a.jpg", photo.read_bytes())
    keys = {"ckpt": trained["ckpt"], "source": "new/images", "voc": True, "output_dir": "new"}
    run("predict", **keys)
    (record,), (entry,) = read_records("new"), read_entries("new/predictions.json")
    assert list(record.names) == entry["labels"] != []
    assert Path(record.image).parent.name == "images"
    np.testing.assert_allclose(record.boxes, entry["boxes"], atol=0.51)
    with pytest.raises(UserError, match="may hold corrections"):
        run("predict", **keys)


def test_a_video_gives_entries_and_a_drawn_video(trained, detector, photo):
    with av.open("clip.mkv", "w") as container:
        stream = container.add_stream("ffv1", 10, width=319, height=239, pix_fmt="bgr0")
        image = Image.open(photo).crop((0, 0, 319, 239))
        for _ in range(7):
            container.mux(stream.encode(av.VideoFrame.from_image(image)))
        container.mux(stream.encode())
    run("predict", ckpt=trained["ckpt"], source="clip.mkv", output_dir="out", trainer="cpu")
    assert [entry["frame"] for entry in read_entries()] == list(range(7))
    np.testing.assert_allclose(read_entries()[6]["boxes"], detector.predict(image)[0].boxes, atol=0.01)
    with av.open("out/drawn/clip.mp4") as drawn:
        assert [frame.time for frame in drawn.decode(video=0)] == pytest.approx([n / 10 for n in range(7)])
    shutil.copy("out/predictions.json", "broken.mp4")
    with pytest.raises(UserError, match="could not be read"):
        run("predict", ckpt=trained["ckpt"], source="broken.mp4")


@pytest.mark.parametrize("names", [("猫", "狗"), ("ж", "щ")])
def test_labels_in_other_scripts_are_not_blank_boxes(names):
    if not isinstance(getattr(find_font(names[0], 12), "path", None), str):
        pytest.skip("the system has no font for this script")
    one, other = (
        draw_boxes(Image.new("RGB", (99, 99)), [LabelledBox((9, 30, 80, 80), n, (0, 255, 0))], (99, 99)) for n in names
    )
    assert one.tobytes() != other.tobytes()
