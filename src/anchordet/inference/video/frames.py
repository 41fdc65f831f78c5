"""Read and write video frames, through PyAV."""

import os
import struct
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from fractions import Fraction
from itertools import islice
from math import atan2, degrees, inf
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from anchordet.data.record import FileReadError
from anchordet.inference.sources import is_live_source, redact_url
from anchordet.inference.video.colour import BT709, convert_frame
from anchordet.system.errors import import_optional
from anchordet.system.files import explain_write_errors

NETWORK_TIMEOUT_SECONDS = 20
_NETWORK_PROTOCOLS = "tcp,udp,tls,http,https,httpproxy,rtp,srtp,rtsp,rtsps,rtmp,rtmps,srt,crypto"
DEFAULT_FPS = 30  # for frames without a timestamp
TIME_BASE = Fraction(1, 90000)
# These containers declare their duration. For the others FFmpeg estimates it, so it cannot reveal truncation.
_CONTAINERS_WITH_DURATION = {"matroska", "mov", "avi", "asf", "flv", "mxf"}
MAX_TIMESTAMP_GAP = 10  # seconds; in concatenated MPEG recordings, a longer gap is a discontinuity
# A fragmented MP4 plays at any length. On close it becomes a regular MP4, which video editors prefer.
_MP4_OPTIONS = {"movflags": "hybrid_fragmented+delay_moov", "frag_duration": "500000", "flush_packets": "1"}
_H264_OPTIONS = {"preset": "veryfast", "bf": "0"}  # with B-frames, its duration may omit its last frame


class Frame(NamedTuple):
    image: Image.Image  # upright
    seconds: float
    number: int  # the index in the video
    video: str  # the file, or the redacted URL


class _Timeline:
    """Converts timestamps to increasing seconds since the first frame."""

    def __init__(self, container: Any, stream: Any, is_live: bool) -> None:
        self.interval = 1 / float(stream.guessed_rate or stream.average_rate or 25)
        # An AVI file has only decoding times, which B-frames reorder.
        self._has_timestamps = not (container.format.name == "avi" and stream.codec_context.has_b_frames)
        may_be_joined = container.format.name in ("mpegts", "mpeg") and not is_live
        self._max_gap = max(MAX_TIMESTAMP_GAP, 2 * self.interval) if may_be_joined else inf
        self._origin: float | None = None
        self._seconds = -self.interval

    def convert_timestamp(self, timestamp: float | None) -> float:
        if timestamp is None or not self._has_timestamps:
            self._seconds += self.interval
        else:
            if self._origin is None or not 0 <= timestamp - self._origin - self._seconds <= self._max_gap:
                self._origin = timestamp - (self._seconds + self.interval)
            self._seconds = timestamp - self._origin
        return self._seconds


def read_frames(source: str | Path) -> Iterator[Frame]:
    """Yield the upright frames of `source`: a file, a camera or a stream.

    A truncated or damaged file yields its readable frames, then raises `FileReadError`.
    """
    av = import_optional("av", "video")
    is_live = is_live_source(source)
    path = redact_url(str(source)) if is_live else str(source)
    try:
        with av.open(**_get_open_options(source)) as container:
            if not container.streams.video:
                raise FileReadError(path, "the file has no video stream")
            stream = container.streams.video[0]
            timeline = _Timeline(container, stream, is_live)
            frame_count = 0
            end_seconds = 0.0
            is_damaged = False
            for packet in container.demux():  # of every stream, since the audio may be longer than the video
                if (timestamp := packet.dts if packet.pts is None else packet.pts) is not None:
                    end_seconds = max(end_seconds, float((timestamp + (packet.duration or 0)) * packet.time_base))
                if packet.stream.index != stream.index:
                    continue
                is_damaged |= packet.is_corrupt
                try:
                    frames = packet.decode()
                except av.InvalidDataError:
                    is_damaged = True
                    continue
                for frame in frames:
                    image = _apply_display_transform(frame, stream.sample_aspect_ratio)
                    yield Frame(image, timeline.convert_timestamp(frame.time), frame_count, path)
                    frame_count += 1
                    is_damaged |= frame.is_corrupt
            duration = _get_declared_duration(container, stream)
    except av.FFmpegError as error:  # str(error) has the unredacted URL
        raise FileReadError(path, f"cannot read the video: {error.strerror}") from None
    outcome = f"the {frame_count:,} frames that could be read are kept"
    if end_seconds < duration - max(0.1, 2.5 * timeline.interval):
        raise FileReadError(path, f"the video is truncated at {end_seconds:.1f} of {duration:.1f} seconds; {outcome}")
    if (is_damaged and not is_live) or not frame_count:  # a live stream starts between keyframes, and loses packets
        raise FileReadError(path, f"the video is damaged; {outcome}")


def read_frame(path: str, index: int) -> Image.Image:
    """Decode the video at `path` up to the frame with `index`, and return that frame."""
    for frame in islice(read_frames(path), index, None):
        return frame.image
    raise FileReadError(path, f"the video has no frame {index}")


def _get_open_options(source: str | Path) -> dict[str, Any]:
    """Return the arguments of `av.open`. A file, which may be a playlist, cannot open URLs, nor a stream files."""
    if not is_live_source(source):
        return {"file": str(Path(source).absolute()), "options": {"protocol_whitelist": "file"}}
    if "://" in str(source):
        return {
            "file": source,
            "options": {"protocol_whitelist": _NETWORK_PROTOCOLS},
            "timeout": NETWORK_TIMEOUT_SECONDS,
        }
    name = str(source).removeprefix("camera:")
    device = f"/dev/video{name}" if name.isdecimal() else name
    platform_inputs = {"darwin": (name, "avfoundation"), "win32": (f"video={name}", "dshow")}
    return dict(zip(("file", "format"), platform_inputs.get(sys.platform, (device, "v4l2")), strict=True))


def _get_declared_duration(container: Any, stream: Any) -> float:
    format_name = container.format.name.split(",")[0]
    if format_name == "avi":  # FFmpeg scales an AVI's duration to the file's size, but keeps the header's count
        return float(stream.frames * stream.time_base)
    return (container.duration or 0) / 1e6 if format_name in _CONTAINERS_WITH_DURATION else 0.0


def _apply_display_transform(frame: Any, pixel_aspect_ratio: Fraction | None) -> Image.Image:
    """Return `frame` with square pixels, rotated and mirrored by its display matrix."""
    image = convert_frame(frame)
    if pixel_aspect_ratio and pixel_aspect_ratio != 1 and 0.1 < pixel_aspect_ratio < 10:
        image = image.resize((round(image.width * pixel_aspect_ratio), image.height), Image.Resampling.BICUBIC)
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return image
    a, b, _, c, d = struct.unpack_from("=5i", bytes(matrix))  # a stored (x, y) is shown at (ax + cy, bx + dy)
    if a * d - b * c < 0:
        image, a, b = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT), -a, -b
    return image.rotate(-round(degrees(atan2(b, a))), expand=True)


class VideoWriter(closing["VideoWriter"]):
    """Writes H.264 in BT.709, with a variable frame rate and no audio. The first frame creates the file.

    After a write error, an MP4 file keeps its complete fragments.
    """

    def __init__(self, path: Path) -> None:
        super().__init__(self)
        self.av = import_optional("av", "video")
        self.path = path
        self.stream: Any = None
        self._last_pts = -1
        self._frame_duration = round(1 / TIME_BASE / DEFAULT_FPS)

    def write_frame(self, image: Image.Image, seconds: float) -> None:
        """Append `image` with the timestamp `seconds`. It is resized to the size of the first frame."""
        with self._recover_from_write_errors():
            if self.stream is None:
                self._open_stream(image.size)
            codec = self.stream.codec_context
            frame = self.av.VideoFrame.from_image(image).reformat(
                codec.width, codec.height, "yuv420p", dst_colorspace=BT709, dst_color_range="MPEG"
            )
            frame.pts = max(self._last_pts + 1, round(seconds / TIME_BASE))
            frame.time_base = TIME_BASE
            self._frame_duration = frame.pts - self._last_pts if self._last_pts >= 0 else self._frame_duration
            self._last_pts = frame.pts
            self._encode_frame(frame)

    def close(self) -> None:
        if self.stream is not None:
            with self._recover_from_write_errors():
                self._encode_frame(None)
                self.container.close()
            self.stream = None

    def _encode_frame(self, frame: Any) -> None:
        """A `frame` of None flushes the encoder."""
        for packet in self.stream.encode(frame):
            packet.duration = self._frame_duration  # the muxer needs it for the last frame
            self.container.mux(packet)

    def _open_stream(self, size: tuple[int, int]) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        options = _MP4_OPTIONS if self.path.suffix == ".mp4" else {}
        self.container = self.av.open(str(self.path.absolute()), "w", container_options=options)
        self.stream = self.container.add_stream("libx264", DEFAULT_FPS, _H264_OPTIONS)
        codec = self.stream.codec_context
        codec.width, codec.height = (side + side % 2 for side in size)  # 4:2:0 needs even sides
        codec.time_base = TIME_BASE
        codec.colorspace = codec.color_primaries = codec.color_trc = BT709
        codec.color_range = self.av.video.reformatter.ColorRange.MPEG

    @contextmanager
    def _recover_from_write_errors(self) -> Iterator[None]:
        with explain_write_errors(self.path):
            try:
                yield
            except OSError:
                if self.stream is not None:
                    self.stream = None
                    with suppress(OSError, self.av.FFmpegError):  # FFmpeg writes nothing more after its first error
                        self.container.close()
                    if self.path.suffix == ".mp4" and self.path.is_file():
                        _truncate_to_last_fragment(self.path)
                raise


def _truncate_to_last_fragment(path: Path) -> None:
    """Truncate a fragmented MP4 after its last complete `mdat` box. A file with no complete fragment is deleted."""
    file_size = path.stat().st_size
    offset = valid_size = 0
    previous_type = b""
    with open(path, "rb") as file:
        while offset + 8 <= file_size:
            file.seek(offset)
            box_size, box_type = struct.unpack(">I4s", file.read(8))
            if box_size < 8 or (offset := offset + box_size) > file_size:
                break
            if box_type == b"mdat" and previous_type in (b"moof", b"moov"):
                valid_size = offset
            previous_type = box_type
    if valid_size:
        os.truncate(path, valid_size)
    else:
        path.unlink()
