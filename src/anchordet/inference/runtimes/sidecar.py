"""An ONNX file is distributed, so its run's data settings and fingerprints are stored in a sidecar file."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from anchordet.system.errors import UserError
from anchordet.system.files import write_json


def get_sidecar_path(model: Path) -> Path:
    return model.with_name(f"{model.name}.data.json")


def write_sidecar(
    model: Path, config: Mapping[str, Any], fingerprints: Mapping[str, Any] | None, model_id: str
) -> None:
    write_json(get_sidecar_path(model), {"model_id": model_id, "data": config["data"], "history": fingerprints})


def read_sidecar(model: Path, model_id: str | None) -> dict[str, Any]:
    """Return {} if the sidecar is missing or has another `model_id`."""
    if not (path := get_sidecar_path(model)).is_file():
        return {}
    try:
        content = json.loads(path.read_bytes())
        return {"data": dict(content["data"]), "history": content["history"]} if content["model_id"] == model_id else {}
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged. Export the model again.") from error
