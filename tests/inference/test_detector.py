"""`Detector.stream` on live sources. Events order the steps; a timeout only prevents a hang."""

import threading
from itertools import count

import numpy as np
import pytest

from anchordet import Detector, UserError
from anchordet.data.record import FileReadError
from anchordet.data.transforms.resizing import Resize
from anchordet.inference.runtimes.engine import Engine

TIMEOUT_SECONDS = 30


@pytest.fixture
def detector():
    """A mock detector with one box, whose score encodes the frame's index."""

    def run_network(pixels):
        return np.ones((len(pixels), 1, 4)), (pixels[:, 0, 0, :1] + 1.0) / 1000, np.zeros((len(pixels), 1), int)

    config = {"model": {"network": {"postprocessor": {"iou": 0.5, "keep": 1}}}}
    return Detector(Engine(run_network, Resize(32), ["thing"], 0, config, None, batch_size=4))


def make_frame(index):
    return np.full((8, 8, 3), index % 256, np.uint8)


def get_frame_index(prediction):
    return round(prediction.scores[0] * 1000) - 1


@pytest.mark.parametrize("drop", [False, True])
def test_no_result_waits_for_a_later_frame(detector, drop):
    result_received = threading.Semaphore(0)

    def generate_frames():
        for index in range(3):
            yield make_frame(index)
            assert result_received.acquire(timeout=TIMEOUT_SECONDS)

    indices = []
    for prediction in detector.stream(generate_frames(), drop=drop):
        indices.append(get_frame_index(prediction))
        result_received.release()
    assert indices == [0, 1, 2]


def test_dropping_skips_to_the_newest_frame(detector):
    first_result_received, finished = threading.Event(), threading.Event()

    def generate_frames():
        yield make_frame(0)
        assert first_result_received.wait(TIMEOUT_SECONDS)
        yield from map(make_frame, range(1, 50))
        finished.set()

    results = detector.stream(generate_frames(), drop=True)
    assert get_frame_index(next(results)) == 0
    first_result_received.set()
    assert finished.wait(TIMEOUT_SECONDS)
    assert list(map(get_frame_index, results)) == [49]


def test_every_frame_of_a_reused_array_arrives_in_order(detector):
    def generate_frames():
        buffer = make_frame(0)
        for index in range(100):
            buffer[:] = index
            yield buffer

    assert list(map(get_frame_index, detector.stream(generate_frames()))) == list(range(100))


def test_an_endless_source_has_bounded_prefetch_and_is_released(detector):
    indices, threads = count(), set(threading.enumerate())
    results = detector.stream(map(make_frame, indices))
    assert [get_frame_index(next(results)) for _ in range(10)] == list(range(10))
    results.close()
    for thread in set(threading.enumerate()) - threads:
        thread.join(TIMEOUT_SECONDS)
        assert not thread.is_alive()
    assert next(indices) <= 10 + 2 * detector.batch_size


def test_errors_follow_the_preceding_frames(detector):
    results = detector.stream(iter([make_frame(7), "missing.jpg", None]))
    assert get_frame_index(next(results)) == 7
    assert isinstance(next(results), FileReadError)
    with pytest.raises(UserError, match="NoneType"):
        next(results)
