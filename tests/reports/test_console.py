import json
from pathlib import Path

from anchordet import run
from anchordet.metrics.summary import compute_metrics
from anchordet.reports.console import print_scores
from tests.metrics.helpers import make_table


def test_scores_start_with_monitored_metric_and_list_class_precision_and_recall(capsys):
    targets = make_table((0, 0, 100, 1), (0, 200, 10, 1), (1, 300, 10, 1))
    scores = compute_metrics(make_table((0, 0, 72, 0.9)), targets, ["cat", "dog"], 1, "voc12", False, threshold=0.4)
    print_scores(scores | {"monitor": "val/ap50_95"})
    headline, note, *table, footer = capsys.readouterr().out.splitlines()
    assert headline.startswith("AP50-95 0.1250, mAP 0.2500, AP50 0.2500 (1 image;")
    assert note.startswith("AP50-95 is model.monitor")
    assert [" ".join(row.split()) for row in table] == [
        "class objects AP50-95 AP (voc12) AP50 precision recall",
        "cat 2 0.2500 0.5000 0.5000 1.0000 0.5000",
        "dog 1 0.0000 0.0000 0.0000 - 0.0000",
        "(all) 3 0.1250 0.2500 0.2500 1.0000 0.3333",
    ]
    assert footer.endswith("score threshold 0.400.")


def test_train_and_evaluate_report_the_checkpoint_monitor(trained, capsys):
    assert json.loads(Path(trained["output_dir"], "metrics.json").read_text())["monitor"] == "val/ap50_95"
    scores = run("evaluate", ckpt=trained["ckpt"])
    output = capsys.readouterr().out
    assert f"AP50-95 {scores['ap50_95']:.4f}, mAP" in output
    assert f"score threshold {scores['f1']['threshold']:.3f}" in output
