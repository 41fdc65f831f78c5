"""Timestamps, colours, orientation and truncation of video, as read and as written."""

import shutil
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

from anchordet import UserError
from anchordet.data.record import FileReadError
from anchordet.inference.sources import find_files
from anchordet.inference.video.frames import VideoWriter, read_frames
from tests.helpers import draw_scene
from tests.mock_detector import create_detector, read_entries, run_predict

BT709, BT601, BT2020, PQ, HLG = 1, 6, 9, 16, 18
LUMA_WEIGHTS = {BT709: (0.2126, 0.0722), BT601: (0.299, 0.114), BT2020: (0.2627, 0.0593)}  # of red and blue
BT709_TO_BT2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])


def write_video(name, fps, start_seconds=0, frame_count=12):
    options = {"mpegts_flags": "initial_discontinuity"} if name.endswith(".ts") else {}
    with av.open(name, "w", container_options=options) as container:
        stream = container.add_stream("libx264", fps, width=64, height=64)
        for index in range(frame_count):
            frame = av.VideoFrame.from_ndarray(np.full((64, 64, 3), 9 * index, np.uint8))
            frame.pts, frame.time_base = start_seconds * fps + index, Fraction(1, fps)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return Path(name)


@pytest.mark.parametrize(
    ("name", "fps", "start_seconds"),
    [("a.ts", 25, 3600), ("a.mkv", 25, 3600), ("a.mp4", 10, 60), ("a.h264", 60, 0), ("a.avi", 60, 0)],
)
def test_frames_are_timed_from_zero_at_their_own_frame_rate(name, fps, start_seconds):
    seconds = [frame.seconds for frame in read_frames(write_video(name, fps, start_seconds))]
    assert seconds == pytest.approx(np.arange(12) / fps, abs=1e-3)


def test_concatenated_recordings_have_one_timeline():
    segments = [write_video("part.ts", 25, start, 16).read_bytes() for start in (100, 5, 3600)]
    Path("a.ts").write_bytes(b"".join(segments))
    assert [frame.seconds for frame in read_frames("a.ts")] == pytest.approx(np.arange(48) / 25, abs=1e-3)


def convert_to_ycbcr(rgb, matrix):
    """Limited range, in 8-bit levels."""
    red_weight, blue_weight = LUMA_WEIGHTS[matrix]
    luma = np.dot(rgb, [red_weight, 1 - red_weight - blue_weight, blue_weight])
    return (
        16 + 219 * luma,
        128 + 112 * (rgb[2] - luma) / (1 - blue_weight),
        128 + 112 * (rgb[0] - luma) / (1 - red_weight),
    )


def read_colour(signal, matrix, size=(64, 64), **tags):
    """Encode one 10-bit frame of the non-linear RGB `signal`, and return the colour that is read."""
    frame = av.VideoFrame(*size, "yuv420p10le")
    for plane, level in zip(frame.planes, convert_to_ycbcr(signal, matrix), strict=True):
        np.frombuffer(plane, np.uint16)[:] = round(4 * level)
    with av.open("a.mkv", "w") as container:
        stream = container.add_stream("ffv1", 25, width=size[0], height=size[1], pix_fmt="yuv420p10le")
        for name, value in tags.items():
            setattr(stream.codec_context, name, value)
        container.mux([*stream.encode(frame), *stream.encode()])
    return next(read_frames("a.mkv")).image.getpixel((9, 9))


def read_hdr_colour(nits, transfer):
    if transfer == PQ:
        power = (nits / 10_000) ** 0.1593017578125
        signal = ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375
    else:
        scene = nits / 1000 * (np.dot(nits, [0.2627, 0.678, 0.0593]) / 1000) ** (-0.2 / 1.2)
        logarithmic = 0.17883277 * np.log((12 * scene).clip(1) - 0.28466892) + 0.55991073
        signal = np.where(scene <= 1 / 12, np.sqrt(3 * scene), logarithmic)
    return read_colour(signal, BT2020, colorspace=BT2020, color_primaries=BT2020, color_trc=transfer)


@pytest.mark.parametrize("transfer", [PQ, HLG])
def test_hdr_keeps_the_colours_of_sdr_and_compresses_highlights(transfer):
    for colour in ((190, 70, 60), (70, 160, 90), (30, 30, 30), (118, 118, 118)):
        nits = 203 * BT709_TO_BT2020 @ (np.array(colour) / 255) ** 2.2
        assert read_hdr_colour(nits, transfer) == pytest.approx(colour, abs=10)
    white, highlight, peak = (read_hdr_colour(np.full(3, nits), transfer)[1] for nits in (203.0, 400.0, 1000.0))
    assert 220 < white < highlight < peak


@pytest.mark.parametrize(
    ("size", "matrix", "tags"),
    [((1280, 720), BT709, {}), ((64, 64), BT601, {}), ((64, 64), BT709, {"colorspace": BT709})],
)
def test_the_matrix_follows_the_tag_or_else_the_size(size, matrix, tags):
    assert read_colour(np.array([40, 200, 60]) / 255, matrix, size, **tags) == pytest.approx((40, 200, 60), abs=3)


@pytest.mark.parametrize("frame_count", [1, 2, 6, 11, 12, 37])
def test_the_drawn_video_keeps_every_frame_and_its_variable_timing(frame_count):
    seconds = np.random.default_rng(frame_count).choice([0.02, 0.1, 0.7], frame_count).cumsum()
    with VideoWriter(Path("a.mp4")) as writer:
        for value in seconds - seconds[0]:
            writer.write_frame(Image.new("RGB", (32, 32)), value)
    assert [frame.seconds for frame in read_frames("a.mp4")] == pytest.approx(seconds - seconds[0], abs=1e-3)


def test_the_drawn_video_is_tagged_bt709():
    with VideoWriter(Path("a.mp4")) as writer:
        for index in range(40):
            writer.write_frame(Image.new("RGB", (63, 47), (40, 200, 60)), index / 20)
    with av.open("a.mp4") as container:
        frames = list(container.decode(video=0))
        assert container.streams.video[0].frames == 40  # a fragmented MP4 has no frame count
    assert [frame.time for frame in frames] == pytest.approx(np.arange(40) / 20)
    assert (frames[0].colorspace, frames[0].color_primaries, frames[0].color_trc, frames[0].color_range) == (1, 1, 1, 1)
    levels = [bytes(plane)[0] for plane in frames[0].planes]
    assert levels == pytest.approx(convert_to_ycbcr(np.array([40, 200, 60]) / 255, BT709), abs=2)


def write_scene_video(path, frame_count=40, configure_stream=None, audio_seconds=0, **options):
    with av.open(path, "w", options=options) as container:
        stream = container.add_stream("mpeg4" if path.endswith(".avi") else "libx264", 10, width=96, height=64)
        if configure_stream:
            configure_stream(stream)
        audio = container.add_stream("aac", 8000, layout="mono") if audio_seconds else None
        for index in range(frame_count):
            container.mux(stream.encode(av.VideoFrame.from_image(draw_scene(index, (96, 64)))))
        container.mux(stream.encode())
        if audio:
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000 * audio_seconds), np.float32), "fltp", "mono")
            silence.sample_rate, silence.pts = 8000, 0
            container.mux([*audio.encode(silence), *audio.encode()])
    return Path(path)


@pytest.mark.parametrize("name", ["a.mkv", "a.avi", "a.mp4", "a.flv"])
def test_a_truncated_video_is_an_error_after_its_frames(name):
    path = write_scene_video(name, **({"movflags": "faststart"} if name == "a.mp4" else {}))
    assert len(list(read_frames(path))) == 40
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    frames = []
    with pytest.raises(FileReadError, match="frames that could be read are kept"):
        frames.extend(read_frames(path))
    assert 10 < len(frames) < 40


def test_predict_keeps_the_frames_of_a_truncated_video():
    path = write_scene_video("a.mkv")
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(UserError, match="could not be read"):
        run_predict(create_detector(), source=path)
    assert 5 < len(read_entries()) == len(list(read_frames(Path("out/drawn/a.mp4")))) < 40


@pytest.mark.parametrize("name", ["a.mkv", "a.mp4", "a.ts"])
def test_audio_longer_than_the_video_is_not_truncation(name):
    assert len(list(read_frames(write_scene_video(name, 10, audio_seconds=3)))) == 10


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("angle", [0, 90, 180, 270])
def test_frames_follow_the_display_matrix(angle, mirrored):
    path = write_scene_video("a.mp4", 1, lambda stream: stream.set_display_rotation(angle, hflip=mirrored))
    expected = draw_scene(0, (96, 64)).rotate(angle, expand=True)
    expected = expected.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if mirrored else expected
    (frame,) = read_frames(path)
    assert np.abs(np.asarray(frame.image, int) - expected).mean() < 10


def test_anamorphic_pixels_and_camcorder_suffixes():
    path = write_scene_video(
        "a.mp4", 1, lambda stream: setattr(stream.codec_context, "sample_aspect_ratio", Fraction(4, 3))
    )
    assert next(read_frames(path)).image.size == (128, 64)
    shutil.move(write_scene_video("a.ts"), "CLIP.MTS")
    assert find_files(Path()) == [Path("CLIP.MTS"), path]
