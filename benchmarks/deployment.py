"""Latency of exported models, from a JPEG or a video to boxes, one image at a time.

python -m benchmarks.deployment float/model.onnx int8/model.onnx --images 'photos/*.jpg' --video
"""

import multiprocessing
import tempfile
import time
from argparse import ArgumentParser, RawDescriptionHelpFormatter
from collections.abc import Callable
from functools import partial
from glob import glob
from pathlib import Path
from typing import Any

import av
import numpy as np
import onnx
import psutil
from PIL import Image, ImageOps

from anchordet import Detector
from anchordet.inference.runtimes.sessions import RUNTIMES, open_session, select_runtime
from anchordet.inference.runtimes.static_graph import prepare_static_input
from anchordet.system.timing import measure_latencies

JPEG_SIDE = 640
VIDEO_SIZE = (1920, 1080)
IMAGE_COUNT = 8


def prepare_network(
    path: Path, pixels: list[np.ndarray], runtime: str, temporary_directory: Path
) -> tuple[Callable, list]:
    """Return the graph at `path` cut after its head, which excludes box decoding and NMS, and its inputs."""
    model = onnx.load(path)
    head = [node.output[0] for node in model.graph.node if any("head." in name for name in node.input)]
    onnx.save(
        onnx.utils.Extractor(model).extract_model(["images"], head),
        subgraph_path := temporary_directory / "network.onnx",
    )
    session = open_session(subgraph_path)
    (model_input,) = session.get_inputs()
    is_static = model_input.type == "tensor(float)"
    inputs = [
        prepare_static_input(image, tuple(model_input.shape[2:]))[0] if is_static else image[None] for image in pixels
    ]
    return select_runtime(runtime, subgraph_path, session, inputs[0]).run, inputs


def map_items(function: Callable, items: list) -> list:
    return [function(item) for item in items]


def time_images(
    files: list[Path], image_paths: list[Path], runtime: str, clock: Callable[[], float], temporary_directory: Path
) -> None:
    calls = []
    for path in files:
        detector = Detector.load(path, "cpu", runtime=runtime)
        load_image = detector.engine.resize.load_image
        pixels = [load_image(image_path)[0] for image_path in image_paths]
        network, inputs = prepare_network(path, pixels, detector.runtime, temporary_directory)
        # Each timed call processes all images, so that the CPU cache is as warm as in deployment.
        calls += [
            partial(map_items, *workload)
            for workload in ((detector.predict, image_paths), (load_image, image_paths), (network, inputs))
        ]
    times = 1000 / len(image_paths) * np.reshape(measure_latencies(calls, 4.0 * len(files), clock), (-1, 3))
    print(f"{'MB':>6}{'ms':>8}{'decode, resize':>16}{'network':>9}{'other':>10}{'not network':>13}{'speed':>8}")
    for path, (total, loading, network) in zip(files, times, strict=True):
        print(
            f"{path.stat().st_size / 1e6:6.1f}{total:8.1f}{loading:16.1f}{network:9.1f}"
            f"{total - loading - network:10.1f}{1 - network / total:13.0%}{times[0, 0] / total:7.2f}x  {path}"
        )


def write_video(path: Path, image_paths: list[Path], frames: int) -> None:
    """Write an H.264 video that pans across each image for a second, so that every frame has motion to decode."""
    width, height = VIDEO_SIZE
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", 30, {"preset": "veryfast"}, width=width, height=height)
        for index in range(frames):
            second, step = divmod(index, 30)
            if not step:
                wide = np.asarray(
                    ImageOps.fit(Image.open(image_paths[second % len(image_paths)]), (width + 120, height))
                )
            container.mux(stream.encode(av.VideoFrame.from_ndarray(wide[:, 4 * step : 4 * step + width].copy())))
        container.mux(stream.encode())


def time_video(path: Path, video: Path, runtime: str) -> None:
    detector = Detector.load(path, "cpu", runtime=runtime)
    process = psutil.Process()
    start = time.perf_counter()
    cpu_start = time.process_time()
    memory = [process.memory_info().rss / 1e6 for _ in detector.stream(video)]
    seconds = time.perf_counter() - start
    cpu_seconds = time.process_time() - cpu_start
    frames = len(memory)
    print(
        f"{frames / seconds:6.1f} frames/s, {1000 * cpu_seconds / frames:.1f} ms of CPU each; peak memory "
        f"{max(memory[: (frames + 1) // 2]):.0f} MB in the first half, {max(memory):.0f} MB in all  {path}"
    )


def main(files: list[Path], images: str, video: Any, frames: int, runtime: str, cpu_time: bool) -> None:
    if not (sources := sorted(glob(images, recursive=True))[:IMAGE_COUNT]):
        raise SystemExit(f"Error: no file matches {images}")
    with tempfile.TemporaryDirectory() as directory:
        temporary_directory = Path(directory)
        image_paths = [temporary_directory / f"{index}.jpg" for index in range(len(sources))]
        for source, image_path in zip(sources, image_paths, strict=True):
            ImageOps.contain(Image.open(source).convert("RGB"), (JPEG_SIDE, JPEG_SIDE)).save(image_path, quality=90)
        time_images(
            files, image_paths, runtime, time.process_time if cpu_time else time.perf_counter, temporary_directory
        )
        if video is True:
            write_video(video := temporary_directory / "pan.mp4", image_paths, frames)
        for path in files if video else ():  # a process for each model isolates its peak memory
            process = multiprocessing.get_context("spawn").Process(target=time_video, args=(path, video, runtime))
            process.start()
            process.join()
            if process.exitcode:
                raise SystemExit(process.exitcode)


if __name__ == "__main__":
    parser = ArgumentParser(description=__doc__, formatter_class=RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+", type=Path, help="from `anchordet export`; speed is against the first")
    parser.add_argument("--images", required=True, help=f"a glob; they become JPEGs of {JPEG_SIDE} pixels")
    parser.add_argument("--video", nargs="?", const=True, type=Path, help="with no path, 1080p made of the images")
    parser.add_argument("--frames", type=int, default=300, help="the length of the generated video")
    parser.add_argument("--runtime", choices=RUNTIMES, default="onnxruntime")
    parser.add_argument("--cpu-time", action="store_true", help="time the images by CPU time, on a busy machine")
    main(**vars(parser.parse_args()))
