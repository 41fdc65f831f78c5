"""Tests of `anchordet.data.formats.cvat`."""

from pathlib import Path

from tests.data.builders import read_objects
from tests.helpers import collect_problems, write_file, write_image


def test_cvat_tracks_give_each_frame_its_boxes():
    for frame in range(8, 22, 2):
        write_image(f"images/frame_{frame:06}.PNG")
    shapes = ((10, 0, 0), (14, 20, 0), (16, 20, 1))
    boxes = "".join(f'<box frame="{f}" xtl="{x}" ytl="5" xbr="{x + 9}" ybr="9" outside="{o}"/>' for f, x, o in shapes)
    meta = "<start_frame>10</start_frame><stop_frame>18</stop_frame><frame_filter>step=2</frame_filter>"
    write_file(
        "annotations.xml",
        f'<annotations><meta><job>{meta}</job></meta><track label="dog">{boxes}</track></annotations>',
    )
    visible = {f"frame_{frame:06}": [("dog", x, 5, x + 9, 9)] for frame, x in ((10, 0), (12, 10), (14, 20))}
    assert read_objects() == visible | {"frame_000016": [], "frame_000018": []}
    Path("images/frame_000014.PNG").unlink()
    assert "(frame_000014): its image is missing" in collect_problems()[0]
