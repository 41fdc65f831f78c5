"""`predict` keeps its results on a signal or a write error."""

import faulthandler
import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from anchordet import UserError
from anchordet.inference.video.frames import VideoWriter, read_frames
from anchordet.system.signals import SignalGuard
from tests.helpers import write_image
from tests.mock_detector import create_detector, read_entries, run_predict

resource = pytest.importorskip("resource")


def write_noise_video(path, frame_count):
    random = np.random.default_rng(0)
    with VideoWriter(Path(path)) as writer:
        for index in range(frame_count):
            writer.write_frame(Image.fromarray(random.integers(0, 256, (64, 96, 3), np.uint8)), index / 10)


@contextmanager
def limit_file_size(byte_count):
    """A write beyond the limit is partial and then fails, as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_sigterm_keeps_the_results_and_the_video_then_terminates():
    write_noise_video("a.mp4", 20)
    script = """
import itertools, os, signal
from tests.mock_detector import create_detector, run_predict
batch_numbers = itertools.count()
detector = create_detector(on_batch=lambda: next(batch_numbers) == 12 and os.kill(os.getpid(), signal.SIGTERM))
run_predict(detector, source="a.mp4", track=True)
"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    assert subprocess.run([sys.executable, "-c", script], env=environment).returncode == -signal.SIGTERM
    assert len(read_entries()) == len(list(read_frames("out/drawn/a.mp4"))) == 12
    assert json.loads(Path("out/counts.json").read_text()) == {"a.mp4": {"cat": 1}}


@pytest.mark.parametrize("name", ["SIGINT", "SIGHUP", "SIGUSR1", "SIGALRM"])
def test_a_signal_waits_for_the_current_item_and_for_the_cleanup(name):
    script = f"""
import signal
from anchordet.system.signals import SignalGuard
signal.signal(signal.{name}, signal.default_int_handler if {name == "SIGINT"} else signal.SIG_DFL)
with SignalGuard() as guard:
    try:
        for item in guard.iterate_items(range(3)):
            signal.raise_signal(signal.{name})
            print("item", item)
    finally:
        print("cleanup")
print("continued")
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.stdout, result.returncode) == ("item 0\ncleanup\n", -getattr(signal, name))


def test_the_callers_signal_handlers_are_preserved():
    received = []
    previous = signal.signal(signal.SIGTERM, lambda number, _: received.append(number))
    handlers = list(map(signal.getsignal, signal.valid_signals()))
    with open("traceback.txt", "w") as file:
        faulthandler.register(signal.SIGUSR2, file)
        try:
            detector = create_detector(on_batch=lambda: signal.raise_signal(signal.SIGTERM))
            assert len(run_predict(detector, source=write_image("a.jpg"))) == 1
            assert list(map(signal.getsignal, signal.valid_signals())) == handlers
            signal.raise_signal(signal.SIGUSR2)
        finally:
            faulthandler.unregister(signal.SIGUSR2)
            signal.signal(signal.SIGTERM, previous)
    assert received == [signal.SIGTERM]
    assert "most recent call first" in Path("traceback.txt").read_text()


def test_the_guard_works_outside_the_main_thread():
    def collect_items():
        with SignalGuard() as guard:
            return list(guard.iterate_items(range(3)))

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(collect_items).result() == [0, 1, 2]


def test_predictions_json_is_valid_while_it_is_written():
    entry_counts, sources = [], [write_image(f"{index}.jpg") for index in range(3)]
    run_predict(create_detector(on_batch=lambda: entry_counts.append(len(read_entries()))), source=sources)
    assert entry_counts == [0, 1, 2]


def test_a_failed_write_of_predictions_json_keeps_its_complete_entries(capsys):
    for index in range(20):
        write_image(f"in/{index:02}.jpg")
    with pytest.raises(UserError, match=r"Could not write out/predictions\.json"), limit_file_size(1000):
        run_predict(create_detector(), source="in", draw=False)
    images = [entry["image"] for entry in read_entries()]
    assert images == [f"in/{index:02}.jpg" for index in range(8)]
    assert "results of 8 images" in capsys.readouterr().err


@pytest.mark.usefixtures("capsys")  # keeps the output out of pytest's files, which the limit covers too
def test_a_failed_drawing_keeps_its_result_and_leaves_no_partial_file():
    source = write_image("a.jpg")
    with pytest.raises(UserError, match=r"Could not write out/drawn/a\.jpg"), limit_file_size(1000):
        run_predict(create_detector(), source=source)
    assert (len(read_entries()), list(Path("out/drawn").iterdir())) == (1, [])


@pytest.mark.usefixtures("capsys")
@pytest.mark.parametrize("fraction", [0.3, 0.6, 0.9, 0.999])
def test_a_video_plays_after_a_failed_write(fraction):
    write_noise_video("whole.mp4", 60)
    with pytest.raises(UserError, match=r"partial\.mp4"), limit_file_size(int(fraction * os.path.getsize("whole.mp4"))):
        write_noise_video("partial.mp4", 60)
    assert 60 * fraction - 12 < len(list(read_frames("partial.mp4"))) <= 60
