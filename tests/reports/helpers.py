"""A small dataset's detections, for the report tests."""

from anchordet import run

MARKUP_NAME = "<img src=x onerror=\"document.title='ran'\"> 猫"
LONG_NAME = "long_" * 30
# image, class, score, xmin. Every image has a dog at xmin=1 and a MARKUP_NAME at xmin=101.
DETECTIONS = [
    ("a", "dog", 0.9, 1),
    ("b", "dog", 0.8, 1),
    (LONG_NAME, "dog", 0.2, 1),  # a low score
    ("a", "dog", 0.75, 101),  # the wrong class
    ("b", "dog", 0.7, 51),  # on background
    ("b", MARKUP_NAME, 0.6, 101),
    *[("a", MARKUP_NAME, 0.3, 51)] * 5,
]


def run_evaluate(**keys):
    return run("evaluate", "data.root=data", **{"detections": "results", "output_dir": "out"} | keys)
