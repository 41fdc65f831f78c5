import csv
import json
from pathlib import Path

from tests.helpers import make_voc_xml, write_file
from tests.reports.helpers import LONG_NAME, run_evaluate


def read_csv_rows():
    return list(csv.DictReader(Path("out/images.csv").read_text("utf-8-sig").splitlines()))


def test_csv_counts_outcomes_by_image(dataset):
    run_evaluate()
    counts = {Path(row.pop("image")).stem: {k: int(v) for k, v in row.items() if int(v)} for row in read_csv_rows()}
    assert counts == {
        "a": {"objects": 2, "found": 1, "missed": 1, "false": 1, "class_errors": 1},
        "b": {"objects": 2, "found": 2, "false": 1, "background_errors": 1},
        LONG_NAME: {"objects": 2, "missed": 2, "low_score_errors": 1, "missed_errors": 1},
    }


def test_csv_names_stay_text_and_scores_are_unbounded():
    names = ["=1+1", "000012", "@SUM(1,2)", '-"猫"']
    for name in names:
        write_file(f"data/val/{name}.xml", make_voc_xml(("dog", 1, 1, 30, 30)))
    write_file("results/dog.txt", "000012 -3 1 1 30 30\n=1+1 40 1 1 30 30")
    run_evaluate()
    assert sorted(row["image"] for row in read_csv_rows()) == sorted(f"'{name}" for name in names)
    assert json.loads(Path("out/metrics.json").read_text())["ap50"] == 0.5
