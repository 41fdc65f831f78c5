from pathlib import Path
from xml.sax.saxutils import escape

import pytest

from tests.helpers import make_voc_xml, write_file, write_image
from tests.reports.helpers import DETECTIONS, LONG_NAME, MARKUP_NAME


@pytest.fixture
def dataset():
    for name in ("a", "b", LONG_NAME):
        write_image(f"data/val/{name}.jpg", (160, 80))
        write_file(
            f"data/val/{name}.xml",
            make_voc_xml(("dog", 1, 1, 30, 30), (escape(MARKUP_NAME), 101, 1, 130, 30), size=(160, 80)),
        )
    for image, name, score, x in DETECTIONS:
        Path("results").mkdir(exist_ok=True)
        with open(f"results/{name}.txt", "a") as file:
            file.write(f"{image} {score} {x} 1 {x + 29} 30\n")
