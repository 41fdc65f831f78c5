"""Use a checkpoint's settings as the defaults, for `resume` and `init_from`."""

from pathlib import Path
from typing import Any

import yaml

from anchordet.checkpoints.format import Checkpoint
from anchordet.checkpoints.trust import TRUSTED_RUN_TARGETS, check_trusted_targets
from anchordet.config.autoconfig.recipe import TRAINER_LIMIT_KEYS, has_limit
from anchordet.config.builder import get_backbone_name
from anchordet.config.composition import ConfigRequest, escape_interpolations
from anchordet.config.schema import TrainConfig
from anchordet.data.dataset import resolve_data_paths
from anchordet.data.splits.fingerprints import (
    Fingerprints,
    complete_fingerprints,
    is_unrecorded,
)
from anchordet.data.splits.format_1 import is_format_1
from anchordet.system.errors import UserError

FIXED_ON_RESUME = "model backbone context image_size keep_aspect frozen train_batch_norm batch_size latency_ms"


def compose_training_config(request: ConfigRequest) -> tuple[TrainConfig, Checkpoint | None]:
    """Return the requested config, and the source checkpoint that `resume` or `init_from` names."""
    path = request.values.resume or request.values.init_from
    trust = list(request.values.trust)
    if not path:
        return request.validate_config(TrainConfig), None
    source = Checkpoint.load(path, trust, allow_untrained=bool(request.values.resume))
    if not request.values.resume:
        return request.inherit_groups(_get_fine_tuning_groups(request, source)).validate_config(TrainConfig), source

    if not source.is_resumable:
        raise UserError(f"{path} holds finished weights, with no run to resume. Use init_from={path}")
    groups = escape_interpolations(_get_resume_groups(request, source))
    check_trusted_targets(groups, TRUSTED_RUN_TARGETS, trust, path)
    if "trainer" in groups:
        groups["trainer"]["trainer"]["devices"] = "${devices}"
    config = request.inherit_groups(groups).validate_config(TrainConfig)
    stored = source.config
    for key in FIXED_ON_RESUME.split():
        _check_unchanged(key, getattr(config, key), getattr(stored, key))
    if bool(config.teacher) != bool(stored.teacher):  # its file may have moved
        _check_unchanged("teacher", config.teacher, stored.teacher)
    _check_unchanged("cache_features", bool(config.cache_features), stored.cache_features)
    _check_unchanged("optimiser.name", config.optimiser.name, stored.optimiser.name)
    return config, source


def _get_resume_groups(request: ConfigRequest, source: Checkpoint) -> dict[str, dict[str, Any]]:
    stored = source.config.model_dump(exclude={"label_map"})
    requested = request.validate_config(TrainConfig)
    if request.has_choice("model"):
        _check_unchanged("model", requested.model.name, source.config.model.name)
    if request.has_choice("backbone"):
        _check_unchanged("backbone", get_backbone_name(requested), get_backbone_name(source.config))
    if has_limit(requested):  # a new limit replaces all stored limits
        stored |= {"epochs": None, "minutes": None}
        stored["trainer"] = {key: value for key, value in stored["trainer"].items() if key not in TRAINER_LIMIT_KEYS}

    stored["logger"] = _read_logger_config(source.path)
    stored["devices"] = stored["trainer"].pop("devices")
    sections = {name: stored.pop(name) for name in ("model", "backbone", "data", "callbacks", "logger")}
    sections["trainer"] = {"accelerator": stored["trainer"].pop("accelerator")}
    inherited_names = [
        name for name in sections if name in ("model", "backbone") or (sections[name] and not request.has_choice(name))
    ]
    rest: dict[str, Any] = stored | {"output_dir": None, "trust": [], "init_from": None, "anchors": "default"}
    return {name: {name: sections[name]} for name in inherited_names} | {"checkpoint": rest}


def _read_logger_config(checkpoint: Path) -> Any:
    """A logger's settings may hold a password, so they are only in the run's config.yaml, not in checkpoints."""
    try:
        return yaml.safe_load((checkpoint.parent.parent / "config.yaml").read_bytes())["logger"]
    except (OSError, yaml.YAMLError, KeyError, TypeError):
        return {}


def _get_fine_tuning_groups(request: ConfigRequest, source: Checkpoint) -> dict[str, dict[str, Any]]:
    stored = source.config.model_dump()
    groups = {}
    if not request.has_choice("backbone"):
        stored["backbone"].pop("train_large_kernels", None)  # it follows from the new run's `frozen`
        optimiser = {"backbone_lr": source.config.optimiser.backbone_lr}
        groups["backbone"] = {"backbone": stored["backbone"], "optimiser": optimiser}
    stored_model = stored["model"]
    model = request.values.model
    if not request.has_choice("model") and not source.path.is_file():
        return groups  # a packaged checkpoint only provides weights; the default model keeps its current recipe
    if not request.has_choice("model"):
        groups["model"] = {
            "model": stored_model | {"image_size": stored["image_size"]},
            "keep_aspect": stored["keep_aspect"],
            "cache_features": stored["cache_features"] and "auto",
            "optimiser": stored["optimiser"],
        }
        if crop_config := stored["windows"]:  # these keys are resolved again for the new dataset
            groups["model"]["windows"] = crop_config | dict.fromkeys(("size", "mosaic", "wide", "coarse_scales"))
        if context := stored["context"]:
            groups["model"]["context"] = context | {"image_size": None, "cached": None}
    elif model.network.head == stored_model["network"]["head"] and model.features == stored_model["features"]:
        # The head's weights are copied, and they belong to these anchors.
        groups["checkpoint"] = {"model": {"network": {"anchors": stored_model["network"]["anchors"]}}}
    return groups


def get_inherited_fingerprints(config: TrainConfig, source: Checkpoint | None) -> Fingerprints | None:
    """Return the fingerprints of `source`. Format 1 has none, and its hold-out applies only to the same dataset."""
    if source is None:
        return None
    fingerprints = complete_fingerprints(source.fingerprints, source.config.data.roots)
    if not is_unrecorded(fingerprints):
        return fingerprints
    if not is_format_1(fingerprints):
        return fingerprints if "sealed_split" in fingerprints else None
    is_same_dataset = config.data.root is None or resolve_data_paths(config.data).root == source.config.data.root
    return fingerprints if is_same_dataset or config.resume else None


def _check_unchanged(key: str, value: object, stored: object) -> None:
    if value != stored:
        suffix = f", {stored}" if isinstance(stored, str | int) else ""
        raise UserError(f"A resumed run keeps its {key}{suffix}. To change it, start a new run with init_from=")
