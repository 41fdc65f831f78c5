"""Describe the reliability of the model that ranks label issues, for the console and the report."""

from collections.abc import Mapping
from typing import Any

from anchordet.analysis.reliability import MIN_F1_BY_LEVEL
from anchordet.system.console import format_count

MAX_LISTED_CLASSES = 5
ADVICE_BY_LEVEL = {
    "high": "Review the list from the top. Some correct labels are mixed in, so continue past them.",
    "moderate": "Expect many correct labels in the list, also near the top, so continue past them.",
    "low": (
        "Much of the list is likely to be the model's own errors, and its length says nothing about the labels. "
        "Train for longer, then check again."
    ),
}


def describe_reliability(reliability: Mapping[str, Any]) -> str:
    """Format `reliability`, the result of `measure_reliability`, as a paragraph."""
    images = format_count(reliability["images"], "image")
    if (trained_count := reliability["trained_on"]) is None:
        scope = f"{images} that it may have trained on (which would bias the figures upward)"
    elif trained_count:
        scope = f"{images}, of which it trained on {trained_count:,} (which biases the figures upward)"
    else:
        scope = f"{images} that it did not train on"
    sentences = [
        f"Trust in this model: {reliability['level']}.",
        f"On {scope}, {describe_agreement(reliability)} (F1 {reliability['f1']:.2f}).",
        ADVICE_BY_LEVEL[reliability["level"]],
    ]
    weak_classes = [
        name
        for name, scores in sorted(reliability["classes"].items(), key=lambda item: item[1]["f1"])
        if scores["recall"] is not None and scores["f1"] < MIN_F1_BY_LEVEL["moderate"]
    ]
    if weak_classes and reliability["level"] != "low":
        ellipsis = ", ..." if len(weak_classes) > MAX_LISTED_CLASSES else "."
        sentences.append(f"Trust is low for {', '.join(weak_classes[:MAX_LISTED_CLASSES])}{ellipsis}")
    return " ".join(sentences)


def describe_agreement(scores: Mapping[str, Any]) -> str:
    """Format the `precision` and `recall` in `scores`, either of which can be None, as a clause."""
    precision, recall = scores["precision"], scores["recall"]
    objects = "there are no labels to find" if recall is None else f"it finds {recall:.0%} of the labelled objects"
    detections = "it has no detections" if precision is None else f"{precision:.0%} of its detections match a label"
    return f"{objects}, and {detections}"
