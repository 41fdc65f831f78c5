"""Reject the keys of other detection tools, such as ultralytics, and name the equivalent argument with its value."""

import re
import shlex
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import PurePath

from anchordet.system.errors import UserError

TRAINING_COMMANDS = ("train", "check")
INFERENCE_COMMANDS = ("evaluate", "predict", "export")
DEVICE_COMMANDS = (*TRAINING_COMMANDS, "evaluate", "predict")
DATA_COMMANDS = (*TRAINING_COMMANDS, "evaluate", "export")
ALL_COMMANDS = (*TRAINING_COMMANDS, *INFERENCE_COMMANDS)

# A template in which {} stands for the value, or a function of (command, value) that returns None for a valid value.
Hint = str | Callable[[str, str], str | None]


def _is_false_value(value: str) -> bool:
    return value.lower() in ("false", "0", "0.0", "none", "null")


def _select_by_flag(enabled: str, disabled: str) -> Hint:
    return lambda _, value: f"use {disabled if _is_false_value(value) else enabled}"


def _convert_to_minutes(_: str, value: str, factor: float = 60) -> str:
    with suppress(ValueError):
        return f"use minutes={float(value) * factor:g}"
    return "use minutes=NUMBER"


def _convert_device(command: str, value: str) -> str:
    if value.lower() in ("cpu", "mps", "auto"):
        return f"use trainer={value.lower()}"
    indices = re.findall(r"(?<![-\d])\d+", value)
    if indices in ([], ["0"]):
        return "use trainer=gpu"
    if command == "predict":
        return f"predict runs on one GPU: use trainer=gpu, with the variable CUDA_VISIBLE_DEVICES={indices[0]}"
    return f"use trainer=gpu 'devices=[{','.join(indices)}]'"


def _convert_devices(command: str, value: str) -> str | None:
    """`devices` is a count or a list of indices; the device type is `trainer`."""
    if re.fullmatch(r"cpu|mps|0|(cuda|gpu)(:\d+)?", value.lower()) or (command == "predict" and value[:1] == "["):
        return _convert_device(command, value)
    if command == "predict" and value != "1":
        return "omit it: predict runs on one device, whose type trainer=cpu or trainer=gpu selects"
    return None


def _convert_weights(command: str, value: str) -> str:
    key = "init_from" if command == "train" else "ckpt"
    if PurePath(value).suffix in (".pt", ".pth"):
        return f"use {key}=RUN/checkpoints/last.ckpt or {key}=voc; another tool's weights cannot be loaded"
    return f"use {key}={shlex.quote(value)}"


def _convert_model(command: str, value: str) -> str | None:
    """For training, `model` is valid as long as it names a config."""
    if re.fullmatch(r"(yolo|rtdetr).*\.(pt|yaml)", value) and command in TRAINING_COMMANDS:
        return "use model=auto (the default) or model=nano, which start from pretrained weights of their own"
    is_file = PurePath(value).suffix in (".pt", ".pth", ".ckpt", ".onnx")
    return _convert_weights(command, value) if is_file or command in INFERENCE_COMMANDS else None


def _convert_pretrained(command: str, value: str) -> str:
    is_flag = value.lower() in ("true", "false")
    return f"use backbone.pretrained={value.lower()}" if is_flag else _convert_weights(command, value)


def _convert_image_size(_: str, value: str) -> str:
    side = max(map(int, re.findall(r"\d{1,9}", value)), default="PIXELS")
    return f"use image_size={side}"


def _convert_batch_size(_: str, value: str) -> str:
    is_count = value.isdecimal() and not _is_false_value(value)
    return f"use batch_size={value}" if is_count else "use batch_size=null (the default), which is automatic"


def _convert_optimiser(_: str, value: str) -> str:
    name = value.lower()
    return f"use optimiser.name={name}" if name in ("adamw", "muon", "sgd") else "use optimiser.name=adamw, muon or sgd"


def _convert_resume(_: str, value: str) -> str | None:
    return "use resume=RUN/checkpoints/last.ckpt" if value.lower() == "true" else None


def _convert_format(_: str, value: str) -> str:
    if value.lower() in ("engine", "tensorrt", "coreml"):
        return "use nms=false, which writes a static ONNX graph for that compiler"
    return "omit it: export always writes ONNX"


HINTS: tuple[tuple[str, tuple[str, ...], Hint], ...] = (  # keys, the commands that the hint applies to, and the hint
    ("device gpu", DEVICE_COMMANDS, _convert_device),
    ("devices", DEVICE_COMMANDS, _convert_devices),
    ("device", ("export",), "omit it: export runs on the CPU"),
    ("weights", ALL_COMMANDS, _convert_weights),
    ("model", ALL_COMMANDS, _convert_model),
    ("imgsz img img_size", ALL_COMMANDS, _convert_image_size),
    ("batch", DEVICE_COMMANDS, _convert_batch_size),
    ("project name save_dir output", ALL_COMMANDS, "use output_dir={}"),
    ("task mode exist_ok verbose plots", ALL_COMMANDS, "omit it"),
    ("dataset", DATA_COMMANDS, "use data.root={}"),
    ("hours time", TRAINING_COMMANDS, _convert_to_minutes),
    ("seconds", TRAINING_COMMANDS, lambda command, value: _convert_to_minutes(command, value, 1 / 60)),
    ("lr0 lr learning_rate", TRAINING_COMMANDS, "use optimiser.lr={}"),
    ("lrf", TRAINING_COMMANDS, "omit it: the learning rate decays to 0"),
    ("cos_lr", TRAINING_COMMANDS, _select_by_flag("optimiser.decay=cosine", "optimiser.decay=linear")),
    ("optimizer", TRAINING_COMMANDS, _convert_optimiser),
    ("weight_decay", TRAINING_COMMANDS, "use optimiser.weight_decay={}"),
    ("warmup_epochs", TRAINING_COMMANDS, "use optimiser.warmup=0.05, a fraction of the run"),
    ("patience", TRAINING_COMMANDS, "use callbacks=early_stopping callbacks.early_stopping.patience={}"),
    ("workers num_workers", TRAINING_COMMANDS, "use trainer.workers={}"),
    ("amp half", TRAINING_COMMANDS, _select_by_flag("trainer.precision=auto", "trainer.precision=32-true")),
    ("deterministic", TRAINING_COMMANDS, "use trainer.deterministic={}"),
    ("pretrained", TRAINING_COMMANDS, _convert_pretrained),
    ("freeze", TRAINING_COMMANDS, "use frozen=3, which counts the backbone's blocks, from 0 to 5"),
    ("resume", TRAINING_COMMANDS, _convert_resume),
    ("rect", TRAINING_COMMANDS, "use keep_aspect={}"),
    ("fliplr", TRAINING_COMMANDS, _select_by_flag("augment.flip=true", "augment.flip=false")),
    ("hsv_h hsv_s hsv_v", TRAINING_COMMANDS, _select_by_flag("augment.colour=true", "augment.colour=false")),
    ("mosaic", TRAINING_COMMANDS, "use windows.mosaic={}"),
    ("cache", TRAINING_COMMANDS, "omit it: caching is automatic"),
    ("conf confidence conf_thres score", ("predict",), "use threshold={}"),
    (
        "conf confidence conf_thres threshold",
        (*TRAINING_COMMANDS, "evaluate", "export"),
        "omit it: scores cover every threshold. Only predict takes threshold={}",
    ),
    ("iou_thres", ("predict",), "use iou={}"),
    ("max_det", ("predict",), "use max_detections={}"),
    ("save", ("predict",), "use draw={}"),
    ("show", ("predict",), "use draw={}, which writes the images to output_dir"),
    ("save_txt", ("predict",), "use yolo={}"),
    ("save_json", ("predict",), "use coco={}"),
    ("save_conf", ("predict",), "omit it: predictions.json has the scores"),
    ("tracker", ("predict",), "use track=true"),
    ("stream_buffer", ("predict",), _select_by_flag("drop=false", "drop=true")),
    ("half", ("evaluate", "predict"), "omit it: a CUDA GPU uses float16, and a CPU float32"),
    ("half", ("export",), "use fp16={}"),
    ("dynamic", ("export",), _select_by_flag("nms=true (dynamic shapes)", "nms=false (a static graph)")),
    ("format", ("export",), _convert_format),
)


def get_key_hint(command: str, key: str, value: str) -> str | None:
    """Return the advice for `key=value`, or None if no hint applies."""
    for keys, commands, hint in HINTS:
        if key in keys.split() and command in commands:
            return hint.format(shlex.quote(value)) if isinstance(hint, str) else hint(command, value)
    return None


def reject_foreign_keys(command: str, overrides: Iterable[str]) -> None:
    """Raise one UserError that lists every override with a hint."""
    lines = [
        f"  {key}={value}: {hint}"
        for key, separator, value in (override.lstrip("+").partition("=") for override in overrides)
        if separator and (hint := get_key_hint(command, key, value.strip("'\"")))
    ]
    if lines:
        raise UserError("\n".join([f"Unknown key or value for {command}:", *lines]))
