from pathlib import Path

import numpy as np
import pytest

from anchordet import UserError, run
from anchordet.evaluation.result_files import find_result_files, read_results, write_results
from anchordet.metrics.table import BoxTable
from tests.helpers import DOG, make_voc_xml, write_file
from tests.reports.helpers import run_evaluate


def test_size_table_reports_ap50(dataset):
    scores = run_evaluate()
    page = Path("out/report.html").read_text()
    assert f"{scores['map']:.3f}" != f"{scores['ap50']:.3f}"
    assert "<th>size<th>objects<th>AP50<th>" in page
    assert f"<td>medium<td>6<td>{scores['ap50']:.3f}" in page  # every object is of that size


@pytest.mark.parametrize(
    "line", ["", "a 0.9 -500 -9 -400 -1", "a 0.9 90 70 10 10", "a 0.9 5 5 4 4", "a 0.9 1 1 9e9 9e9"]
)
def test_report_accepts_empty_results_and_degenerate_boxes(dataset, line):
    write_file("degenerate/dog.txt", line)
    assert run_evaluate(detections=["degenerate", "results"])["models"][0]["intervals"]["map"] == [0, 0]
    assert "No detection matches" in Path("out/model-1/report.html").read_text("utf-8")


def test_result_files_round_trip_unusual_names(tmp_path):
    classes = ["A", "a", "../up", "红 灯", "5%"]
    images = ["one 1", "two"]
    detections = BoxTable.from_detections(np.arange(5) % 2, np.arange(5), np.arange(20) / 4, np.arange(5) / 8)
    write_results(tmp_path / "results", "VOC2007/test", detections, images, classes, False)
    assert len({path.name.lower() for path in (tmp_path / "results").glob("*.txt")}) == 5
    loaded = read_results(find_result_files(tmp_path / "results", "VOC2007/test"), images, classes)
    assert all(np.array_equal(vars(loaded)[name], column) for name, column in vars(detections).items())


def test_external_result_files_score_without_images():
    write_file("data/Annotations/a.xml", make_voc_xml(DOG, ("cat", 1, 1, 9, 9)))
    write_file("data/ImageSets/Main/test.txt", "a\n")
    keys = ("data.root=data", "detections=external", "split=test")
    write_file("external/comp4_det_test_dog.txt", "a 0.9 11 21 30 30\r\n\r\n")  # an IoU of exactly 0.5
    scores = run("evaluate", *keys)
    assert scores["ap"] == {"cat": 0, "dog": 1}
    assert Path(scores["output_dir"], "report.html").is_file()
    for line, cause in (("b 0.9 1 1 2 2", "line 1: the split has no image 'b'"), ("a 0.9 1", "line 1: expected")):
        write_file("external/comp4_det_test_dog.txt", line)
        with pytest.raises(UserError, match=cause):
            run("evaluate", *keys)
