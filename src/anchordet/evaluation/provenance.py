"""A model's provenance: its run's data settings and the fingerprints of its training images."""

from collections.abc import Mapping
from dataclasses import asdict, fields
from typing import Any, NamedTuple

from omegaconf import OmegaConf

from anchordet.config.composition import ConfigRequest, escape_interpolations
from anchordet.data.dataset import fetch_roots
from anchordet.data.settings import DataSettings
from anchordet.data.splits.fingerprints import Fingerprints, complete_fingerprints


class Provenance(NamedTuple):
    data: DataSettings | None  # None for an ONNX file without its side file
    fingerprints: Fingerprints


def get_provenance(config: Mapping[str, Any], fingerprints: Fingerprints | None) -> Provenance:
    """Return the provenance of a model with the stored `config` and `fingerprints`."""
    stored = config.get("data")
    keys = {field.name for field in fields(DataSettings)} - {"archives"}  # an untrusted file must not start a download
    data = DataSettings(**{key: stored[key] for key in keys if key in stored}) if stored else None
    return Provenance(data, complete_fingerprints(fingerprints, data.roots if data else []))


def merge_run_data_settings(
    request: ConfigRequest, requested: DataSettings, run_settings: DataSettings | None
) -> DataSettings:
    """Return `run_settings` with the `data` overrides of `request`, or `requested` if that selects another dataset."""
    if (
        run_settings is None
        or request.has_choice("data")
        or (requested.root is not None and list(map(str, fetch_roots(requested))) != run_settings.roots)
    ):
        return requested
    merged: Any = OmegaConf.to_object(
        request.inherit_groups({"data": {"data": escape_interpolations(asdict(run_settings))}}).values.data
    )
    return DataSettings(**merged)
