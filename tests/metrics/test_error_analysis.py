import numpy as np
import pytest

from anchordet.metrics.error_analysis import ErrorAnalysis
from anchordet.metrics.outcomes import OUTCOME_KINDS, compute_outcomes
from anchordet.metrics.voc import find_best_f1, match_detections
from tests.metrics.helpers import make_table


def test_each_error_kind_is_classified_with_its_map_loss():
    targets = make_table((0, 0, 10, 1), (0, 20, 10, 1), (0, 40, 10, 1), (0, 60, 10, 1))
    detections = make_table((0, 90, 10, 0.95), (0, 0, 10, 0.9), (0, 1, 10, 0.8), (1, 20, 10, 0.7), (0, 46, 10, 0.6))
    analysis = ErrorAnalysis(detections, targets, match_detections(detections, targets, 2))
    errors = {kind: np.flatnonzero(mask).tolist() for kind, mask in analysis.classify_errors().items()}
    assert errors == {"background": [0], "duplicate": [2], "class": [3], "location": [4]}
    losses = {"class": 1 / 8, "location": 1 / 8, "duplicate": 0, "background": 1 / 8, "missed": 1 / 6 - 1 / 8}
    assert analysis.compute_map_losses(0.5) == pytest.approx(losses | {"low score": 0})
    assert analysis.compute_map_losses(0.99)["low score"] == pytest.approx(1 / 8)
    outcomes = compute_outcomes(analysis)
    active = outcomes[outcomes.select_at_threshold(0.5)]
    kinds = [OUTCOME_KINDS[kind] for kind in active.kind]
    assert sorted(zip(active.target_label, active.predicted_label, kinds, strict=True)) == [
        *((-1, 0, kind) for kind in ("background", "duplicate", "location")),
        *((0, -1, "location"), (0, -1, "missed"), (0, 0, "true positive"), (0, 1, "class")),
    ]
    assert analysis.compute_map_by_size(np.array([2500]))["medium"] == (4, 1 / 8)
    assert find_best_f1(detections, analysis.matches) == pytest.approx(
        {"threshold": 0.85, "f1": 1 / 3, "precision": 0.5, "recall": 0.25}
    )
