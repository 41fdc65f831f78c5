"""Each migration converts a checkpoint's content from one format to the next."""

from typing import Any

from anchordet.data.splits.format_1 import FORMAT_1_FINGERPRINTS

FORMAT_2_TARGET_RENAMES = {
    "anchordet.models.Pyramid": "anchordet.models.FeaturePyramid",
    "anchordet.models.TwoWayPyramid": "anchordet.models.PANet",
    "anchordet.training.callbacks.ValidationPictures": "anchordet.training.callbacks.ValidationImageLogger",
    "anchordet.training.callbacks.Verdict": "anchordet.training.callbacks.ConvergenceSummary",
}


def migrate_format_1(content: dict[str, Any]) -> dict[str, Any]:
    """Format 1 was not Lightning's. Its networks had square inputs and frozen batch-norm statistics."""
    config = content["config"]
    progress = content["progress"]
    step = progress["step"]
    config |= {"keep_aspect": False, "train_batch_norm": False, "trust": []}
    config["model"]["image_size"] = config["image_size"]
    config["trainer"]["_target_"] = "lightning.pytorch.Trainer"
    network = config["model"]["network"]
    (network["neck"] or {}).pop("image_size", None)
    for matcher in (part["matcher"] for part in network.values() if isinstance(part, dict) and "matcher" in part):
        matcher |= {name: None for name in ("positive", "negative") if matcher[name] > 1}  # above 1 meant no threshold

    steps = {"total": {"ready": step, "completed": step}, "current": {"ready": 0, "completed": 0}}
    resets = {name: {"ready": 0, "started": 0, "completed": 0} for name in ("total", "current")}
    loop = {
        "epoch_loop.state_dict": {"_batches_that_stepped": step},
        "epoch_loop.automatic_optimization.optim_progress": {"optimizer": {"step": steps, "zero_grad": resets}},
    }
    return {
        "pytorch-lightning_version": "2.5.0",
        "hyper_parameters": config,
        "classes": content["classes"],
        "threshold": content["threshold"],
        "history": dict(FORMAT_1_FINGERPRINTS),
        "setup_seconds": progress["setup_seconds"],
        "state_dict": {f"network.{name}": value for name, value in content["state_dict"].items() if name != "anchors"},
        "optimizer_states": [content["optimiser"]] if content["optimiser"] else [],
        "lr_schedulers": [],
        "epoch": 0,
        "global_step": step,
        "loops": {"fit_loop": loop},
        "DetectionData": {"batches_done": step},
        "callbacks": {
            "Timer": {"time_elapsed": {"train": progress["seconds"]}},
            "FeatureCache": {"views": progress["feature_views"]},
            "BestCheckpoint": {"best_model_score": progress["best_score"]},
        },
    }


def migrate_format_2(content: dict[str, Any]) -> dict[str, Any]:
    """Format 2 trained at one scale. With `coarse_scales` left null, resuming would add untrained pyramid levels."""
    if windows := content["hyper_parameters"].get("windows"):
        windows["coarse_scales"] = []
    _rename_targets(content["hyper_parameters"])
    if "Verdict" in (callback_states := content.get("callbacks", {})):  # Lightning keys a state by its class name
        callback_states["ConvergenceSummary"] = callback_states.pop("Verdict")
    return content


def _rename_targets(node: Any) -> None:
    """Apply `FORMAT_2_TARGET_RENAMES` in place to every `_target_` of a stored config."""
    if isinstance(node, dict):
        if node.get("_target_") in FORMAT_2_TARGET_RENAMES:
            node["_target_"] = FORMAT_2_TARGET_RENAMES[node["_target_"]]
        node = list(node.values())
    for child in node if isinstance(node, list) else ():
        _rename_targets(child)


MIGRATIONS = {1: migrate_format_1, 2: migrate_format_2}
