"""The checkpoint format: Lightning's, with plain values only, and sufficient to predict offline."""

import zipfile
from collections.abc import Collection
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from anchordet.checkpoints.migrations import MIGRATIONS
from anchordet.checkpoints.trust import TRUSTED_MODEL_TARGETS, check_no_interpolation, check_trusted_targets
from anchordet.config.builder import build_network
from anchordet.config.schema import RunConfig
from anchordet.data.splits.fingerprints import UNRECORDED, Fingerprints
from anchordet.models import DetectionNetwork
from anchordet.system.errors import UserError
from anchordet.system.files import expand_path, format_argument

FORMAT_KEY = "anchordet_format"
FORMAT_VERSION = 3
VOC_CHECKPOINT_PATH = Path(__file__).with_name("voc.ckpt")  # the checkpoint named `voc`; see docs/pretraining.md
# That file has format 2, whose defaults would read 16-bit images by bit depth and suppress these overlapping classes.
VOC_CONFIG_OVERRIDES = {
    "intensity_range": "per_image",
    "overlapping_classes": [["motorbike", "person"], ["person", "sofa"]],
}


@dataclass
class Checkpoint:
    path: Path
    config: RunConfig
    classes: list[str]
    threshold: float  # with the best F1 at the latest validation
    fingerprints: Fingerprints  # the images that it trained on and held out
    weights: dict[str, Tensor]  # the network's
    step: int
    is_resumable: bool  # whether it holds the optimiser

    @classmethod
    def load(
        cls, path: str | PathLike[str], trust: Collection[str] = (), allow_untrained: bool = False
    ) -> "Checkpoint":
        """`path` may be the name `voc`. `allow_untrained` accepts a file that was saved before the first step."""
        path = expand_path(path)
        is_packaged = path == Path("voc") and not path.is_file()
        content = read_checkpoint(VOC_CHECKPOINT_PATH if is_packaged else path)
        try:
            config = RunConfig.model_validate(
                content["hyper_parameters"] | (VOC_CONFIG_OVERRIDES if is_packaged else {})
            )
            state = content["state_dict"]
            weights = {name.removeprefix("network."): state[name] for name in state if name.startswith("network.")}
            metadata = content["classes"], content["threshold"], content["history"] or UNRECORDED
            checkpoint = cls(path, config, *metadata, weights, content["global_step"], "optimizer_states" in content)
        except (KeyError, TypeError, ValueError) as error:
            raise _make_format_error(path) from error
        components = [config.model.model_dump(), config.backbone, config.context and config.context.model_dump()]
        check_no_interpolation(components)
        check_trusted_targets(components, TRUSTED_MODEL_TARGETS, [trust] if isinstance(trust, str) else trust, path)
        if not checkpoint.step and not allow_untrained:
            raise UserError(f"{path} was saved before training began. Train it with {format_argument('resume', path)}")
        return checkpoint

    def build_network(self) -> DetectionNetwork:
        with torch.random.fork_rng(devices=[]):  # building draws random weights
            network = build_network(self.config, len(self.classes), pretrained=False)
        try:
            network.load_state_dict(self.weights)
        except RuntimeError as error:
            raise UserError(f"The weights in {self.path} do not fit the code of its parts. {error}") from error
        return network


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Return the file's content, migrated to `FORMAT_VERSION`."""
    if not path.is_file():
        contained = sorted(map(str, path.glob("**/*.ckpt")))[:5] if path.is_dir() else []
        raise UserError(f"{path} is not a file." + (f" Checkpoints in it: {', '.join(contained)}" if contained else ""))
    try:
        with zipfile.ZipFile(path) as archive:
            if damaged := archive.testzip():  # torch does not check, and would load changed weights
                raise ValueError(f"{damaged} fails its checksum")
        content = torch.load(path, map_location="cpu", weights_only=True)
        version = int(content[FORMAT_KEY])
        for source_version in range(version, FORMAT_VERSION):
            content = MIGRATIONS[source_version](content) | {FORMAT_KEY: source_version + 1}
    except Exception as error:  # unpickling a foreign file can raise anything
        raise _make_format_error(path) from error
    if version > FORMAT_VERSION:
        raise UserError(f"{path} has format {version}, which needs a newer anchordet.")
    return content


def _make_format_error(path: Path) -> UserError:
    return UserError(f"{path} is not an anchordet checkpoint, such as RUN/checkpoints/last.ckpt, or it is damaged.")
