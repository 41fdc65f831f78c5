"""The description of each error kind, and the remedies that apply to a given model."""

from collections.abc import Mapping
from typing import Any

ERROR_DESCRIPTIONS = {
    "class": "on an object, with the wrong class",
    "location": "the correct class, with an IoU from 0.1 to 0.5",
    "duplicate": "a second detection of a matched object",
    "background": "on no object",
    "low score": "an object that is detected, but under the threshold",
    "missed": "an object with no detection near it, at any score",
}
FINE_STRIDE = 8


def suggest_remedies(config: Mapping[str, Any] | None) -> dict[str, str]:
    """Return the advice for each error kind. `config` is the training run's; with None, no config key is suggested."""
    advice = {
        "class": ["Check the labels of the pairs in the confusion matrix, and add examples of them."],
        "location": ["Check that your boxes are tight and consistent, then train for longer."],
        "duplicate": ["Train for longer."],
        "background": [
            "Look for unlabelled objects among the examples.",
            "Then add images of the confusing background, with annotation files that hold no objects.",
        ],
        "low score": [
            "Train for longer, and label more objects like the examples.",
            "A lower threshold recovers them, with more false positives.",
        ],
        "missed": ["Label more objects like the examples."],
    }
    if config:
        model = config["model"]
        crop_config = config.get("windows")
        has_dinov2 = config.get("context") or "dinov2" in str(config["backbone"].get("name"))
        has_tiny_objects = crop_config and crop_config.get("wide")  # DINOv2's patches are too coarse for them
        if model.get("sizes"):
            advice["class"].append(
                "model=auto may classify better, and can be distilled into this model with teacher=."
            )
        elif not has_dinov2 and not has_tiny_objects:
            key = "context.image_size=336" if crop_config else "experiment=laptop"
            advice["class"].append(f"DINOv2 may classify better: train with {key}.")
        if iou := model["network"]["postprocessor"].get("iou"):
            advice["duplicate"].append(f"Or train with model.network.postprocessor.iou under {iou:g}.")
        if not crop_config and config.get("anchors") == "default":  # with crops, the scale is fitted instead
            advice["location"].append("anchors=fit may help.")
        advice["missed"].append(f"If they are small, train with image_size= above {config['image_size']}.")
        if min(model["features"].get("strides") or [0]) > FINE_STRIDE:
            advice["missed"].append("model=auto and model=fpn have a finer grid.")
    return {kind: " ".join(sentences) for kind, sentences in advice.items()}
