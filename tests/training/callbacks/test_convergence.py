"""The advice at the end of a run."""

import pytest

from anchordet.training.callbacks.convergence import describe_convergence


@pytest.mark.parametrize(
    ("scores", "word"), [((0.2, 0.3, 0.4), "Still"), ((0.3, 0.4, 0.41), "Converged"), ((0.3, 0.5, 0.4), "Past")]
)
def test_the_convergence_summary_follows_the_validations(scores, word):
    trend, rare = describe_convergence(list(zip((10, 20, 30), scores, strict=True)), 30, {"cat": 3, "dog": 50})
    assert trend.startswith(word)
    assert "cat (3)" in rare
    assert "dog" not in rare
    assert describe_convergence([(30, 0.4)], 30, {"dog": 50})[0].startswith("Probably still")
    assert describe_convergence([(30, 0.4)], 300, {"dog": 50})[0].startswith("No trend")
