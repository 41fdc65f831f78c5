"""Instantiate the components that a config names."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from hydra.errors import InstantiationException
from hydra.utils import instantiate

from anchordet import boxes, models
from anchordet.config import list_group_choices
from anchordet.config.schema import ComponentConfig, TrainConfig
from anchordet.data.transforms.resizing import Resize
from anchordet.models import DetectionNetwork, TimmBackbone
from anchordet.models.backbones import Backbone
from anchordet.models.backbones.auxiliary import AuxiliaryBackbone
from anchordet.models.backbones.pretrained import (
    MissingWeightsError,
    check_weights_exist,
    is_timm_name,
    log_licence_restriction,
)
from anchordet.models.kernels.layer_replacement import optimise_layers
from anchordet.system.errors import UserError, make_choice_error

MAX_SCORED_PROPOSALS = 1000  # recall is reported up to this count, though prediction keeps fewer
BUILTIN_CLASSES: dict[str, type] = {
    f"{package.__name__}.{name}": getattr(package, name) for package in (boxes, models) for name in package.__all__
}
BACKBONE_REMEDY = "Or train from random weights with backbone.pretrained=false"
AUXILIARY_REMEDY = "Or train without the auxiliary backbone with context=null"


def instantiate_config(component: ComponentConfig, **arguments: Any) -> Any:
    """Call Hydra's `instantiate`, and raise its errors as `UserError`."""
    try:
        return instantiate(component, _convert_="all", **arguments)
    except InstantiationException as error:
        if isinstance(error.__cause__, UserError):
            raise error.__cause__ from None
        raise UserError(f"{str(error).splitlines()[0]} {error.__cause__ or ''}".rstrip()) from error


def get_builtin_class(component: Any) -> type | None:
    """Return the class of `anchordet.models` or `anchordet.boxes` that `component` names. Imports no user code."""
    return BUILTIN_CLASSES.get(str(component.get("_target_"))) if isinstance(component, dict) else None


def is_same_class(first: ComponentConfig | None, second: ComponentConfig | None) -> bool:
    return (first or {}).get("_target_") == (second or {}).get("_target_")


def get_backbone_name(config: TrainConfig) -> str:
    """Return the timm name, or else the class name in lower case."""
    return str(config.backbone.get("name") or config.backbone["_target_"].rpartition(".")[2].lower())


def build_network(
    config: TrainConfig, classes: int, pretrained: bool, pretrained_auxiliary: bool = False
) -> DetectionNetwork:
    """Build the network on the CPU. Without `pretrained`, the weights are random and `config` cannot start a download.

    `pretrained_auxiliary` loads the auxiliary backbone's weights even then.
    """
    for name in get_pretrained_timm_names(config):
        log_licence_restriction(name)
    image_size = config.image_size or config.model.image_size
    backbone_config = config.backbone | {"image_size": image_size, **config.model.features}
    backbone_config["pretrained"] = pretrained and config.backbone.get("pretrained", False)
    network_config = _drop_inherited_keys(config.model.network)
    if not pretrained:
        backbone_config, network_config = _disable_downloads([backbone_config, network_config])
    with _append_remedy(BACKBONE_REMEDY):
        backbone = instantiate_config(backbone_config)
    if (auxiliary := config.context) and auxiliary.backbone and auxiliary.image_size:
        with _append_remedy(AUXILIARY_REMEDY):
            backbone.context = AuxiliaryBackbone(
                auxiliary.backbone, auxiliary.image_size, image_size, pretrained or pretrained_auxiliary
            )
    try:
        network = instantiate_config(network_config, backbone=backbone, classes=classes)
    except UserError as error:
        if getattr(backbone, "is_plain_transformer", False) and len(config.model.features.get("strides") or ()) > 1:
            raise _make_plain_transformer_error(config, error) from error
        raise
    if config.model.proposals:
        network.postprocessor.keep = max(network.postprocessor.keep, MAX_SCORED_PROPOSALS)
    return optimise_layers(network)


def build_resize(config: TrainConfig, network: DetectionNetwork) -> Resize:
    """Return the preprocessing for the inputs of `network`."""
    return Resize(
        config.image_size or config.model.image_size,
        config.keep_aspect,
        network.input_spec.side_multiple,
        config.model.fast_decode,
        config.intensity_range or "per_image",
    )


def check_pretrained_weights(config: TrainConfig) -> None:
    """Raise the error that building would raise if timm has no weights for a model. Makes no network request."""
    for name in get_pretrained_timm_names(config):
        is_auxiliary = config.context and name == config.context.backbone
        with _append_remedy(AUXILIARY_REMEDY if is_auxiliary else BACKBONE_REMEDY):
            check_weights_exist(name)


def get_pretrained_timm_names(config: TrainConfig) -> list[str]:
    """Return the timm models whose pretrained weights the network derives from."""
    names: list[str] = []
    if issubclass(get_builtin_class(config.backbone) or object, TimmBackbone):
        name = config.model.features.get("name", config.backbone.get("name"))
        if not is_timm_name(name):  # `create_timm_model` rejects it too, but cannot list the config group
            raise UserError(
                f"{make_choice_error('backbone', str(name), list_group_choices('backbone'))}, or any timm model's name"
            )
        names += [str(name)] if config.backbone.get("pretrained") else []
    return names + ([config.context.backbone] if config.context and config.context.backbone else [])


def _drop_inherited_keys(node: Any) -> Any:
    """Remove the null keys of user-defined components, which inherit the keys of the component that they replace."""
    if not isinstance(node, dict):
        return node
    keeps_nulls = "_target_" not in node or get_builtin_class(node)
    return {key: _drop_inherited_keys(value) for key, value in node.items() if keeps_nulls or value is not None}


def _disable_downloads(node: Any) -> Any:
    """Set `pretrained=False` on built-in backbones at every depth: a checkpoint may nest one in any argument."""
    if isinstance(node, list):
        return [_disable_downloads(item) for item in node]
    if not isinstance(node, dict):
        return node
    override = {"pretrained": False} if issubclass(get_builtin_class(node) or object, Backbone) else {}
    return {key: _disable_downloads(value) for key, value in node.items()} | override


@contextmanager
def _append_remedy(remedy: str) -> Iterator[None]:
    try:
        yield
    except MissingWeightsError as error:
        raise UserError(f"{error} {remedy}") from error


def _make_plain_transformer_error(config: TrainConfig, error: UserError) -> UserError:
    name = config.backbone.get("name")
    auxiliary_advice = f"omit backbone= and use model=auto context.backbone={name}, or " if config.windows else ""
    return UserError(
        f"model={config.model.name} cannot be built on {name}, a plain transformer with one feature map. {error}\n"
        f"To train with it, {auxiliary_advice}use model=fpn or model=fpn_lite. "
        "Otherwise choose a convolutional backbone, such as backbone=resnet18."
    )
