import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from anchordet.metrics.error_analysis import ErrorAnalysis
from anchordet.metrics.outcomes import compute_outcomes
from anchordet.metrics.voc import match_detections
from tests.metrics.helpers import sample_scene


@given(st.integers(0, 10_000))
def test_each_target_and_detection_is_counted_once_at_every_threshold(seed):
    detections, targets = sample_scene(seed)
    outcomes = compute_outcomes(ErrorAnalysis(detections, targets, match_detections(detections, targets, 2)))
    thresholds = np.sort([0, 1, *detections.score[:5]])
    false_positives = outcomes.count_by_threshold(outcomes.is_false_positive, thresholds, outcomes.predicted_label, 2)
    for step, threshold in enumerate(thresholds):
        kept = np.flatnonzero(detections.score >= threshold)
        active = outcomes[outcomes.select_at_threshold(threshold)]
        matches = match_detections(detections[kept], targets, 2)
        assert sorted(active.detection_index[active.is_true_positive]) == kept[matches.is_true_positive].tolist()
        assert sorted(active.detection_index[active.is_false_positive]) == kept[matches.is_false_positive].tolist()
        assert sorted(active.target_index[active.target_label >= 0]) == np.flatnonzero(~targets.difficult).tolist()
        expected = np.bincount(detections.label[kept][matches.is_false_positive], minlength=2)
        assert false_positives[:, step].tolist() == expected.tolist()
