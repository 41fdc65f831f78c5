"""The detector interface: all that code outside `models` needs from a network."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Sequence
from inspect import signature
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from anchordet.boxes import AnchorGenerator, Detections, Level, PostProcessor, Targets, anchor_fitting
from anchordet.boxes.anchors import Shape, generate_anchor_grid
from anchordet.models.backbones.auxiliary import FEATURE_STRIDE, AuxiliaryBackbone
from anchordet.models.backbones.base import Backbone, find_nearest_level
from anchordet.models.kernels.conv_bn import fuse_conv_bn
from anchordet.models.kernels.layer_replacement import mark_weights_constant
from anchordet.models.losses.criterion import Candidates, Criterion
from anchordet.system.errors import UserError

OUTPUT_LAYER_NAMES = {"scores", "offsets"}

type ModuleFactory = Callable[..., nn.Module]
type HeadOutputs = tuple[Tensor, Tensor, Tensor]  # (N, A, outputs) logits, (N, A, 4) offsets, (1, A, 4) anchors


class InputSpec(NamedTuple):
    """Describes a network's input, which is (N, 3, height, width) RGB from 0 to 255."""

    image_size: int  # the side of the square that `levels` and the anchor scales refer to
    side_multiple: float  # the feature maps align only if height and width are multiples of this


class BackboneFeatures(NamedTuple):
    """A precomputed result of `extract_features`, which `compute_loss` accepts instead of images."""

    maps: list[Tensor]
    input_shape: Shape


class ParameterRole(NamedTuple):
    """The key of a parameter group."""

    in_backbone: bool
    is_matrix: bool  # false for biases and normalisation parameters
    is_hidden: bool  # a hidden layer's matrix, whose update may be orthogonalised


class DetectionNetwork(nn.Module, ABC):
    """Backbone, neck and dense head. A subclass adds the loss and the decoding.

    `neck` and `head` are factories, since they depend on the preceding levels.
    `auxiliary_features`, in the methods below, is a precomputed output of `auxiliary_backbone`.
    """

    CLASSIFIER_PREFIX: str  # of the state_dict keys that depend on the classes
    IS_SINGLE_GRAPH: bool  # whether everything before the post-processor traces as one graph with static shapes
    NECK_PREFIX = "neck."
    HEAD_PREFIX = "head."
    anchor_sizes: Tensor  # (anchors per cell summed over levels, 2)
    classifier_output_count: int  # logits per box, including the background if the class loss has one

    def __init__(
        self,
        backbone: Backbone,
        neck: ModuleFactory | None,
        head: ModuleFactory,
        anchors: AnchorGenerator,
        criterion: Criterion,
        postprocessor: PostProcessor,
    ) -> None:
        super().__init__()
        self.backbone = backbone
        self.neck = _build_neck(neck, backbone) if neck else nn.Identity()
        self.levels: list[Level] = getattr(self.neck, "levels", backbone.levels)
        if not len(self.levels) == len(anchors.scales) == len(anchors.ratios):
            raise UserError(f"The model has {len(self.levels)} levels: give scales and ratios a list for each.")
        self.head_factory = head
        self.anchor_generator = anchors
        self.anchors_per_cell = [len(sizes) for sizes in anchors.compute_sizes()]
        self.register_buffer("anchor_sizes", torch.cat(anchors.compute_sizes()), persistent=False)
        self.criterion = criterion
        self.postprocessor = postprocessor

    def _build_head(self, class_count: int) -> None:
        prior = self.criterion.class_loss.prior(class_count)
        self.head = self.head_factory(self.levels, self.anchors_per_cell, prior)
        self.head_output_count = len(prior)

    @abstractmethod
    def _build_classifier(self, class_count: int) -> None:
        """Build the module that depends on `class_count`, and set `classifier_output_count`."""

    @abstractmethod
    def _compute_detection_loss(
        self, features: BackboneFeatures, outputs: HeadOutputs, targets: Targets
    ) -> dict[str, Tensor]: ...

    @abstractmethod
    def compute_candidates(
        self, images: Tensor, auxiliary_features: Tensor | None = None, anchors: Tensor | None = None
    ) -> Candidates:
        """Return the post-processor's input. `anchors` is (1, A, 4), precomputed for the shape of `images`."""

    @property
    def input_spec(self) -> InputSpec:
        return InputSpec(self.backbone.image_size, getattr(self.neck, "side_multiple", self.backbone.levels[0].stride))

    @property
    def backbone_levels(self) -> list[Level]:
        """Describes the maps of `extract_features`. `levels` describes the neck's."""
        return self.backbone.levels

    @property
    def auxiliary_backbone(self) -> AuxiliaryBackbone | None:
        return self.backbone.context

    @property
    def matches_by_iou(self) -> bool:
        """Whether an anchor must reach an IoU threshold to be positive, so that anchor coverage matters."""
        return self.criterion.matcher.positive is not None

    @property
    def anchors(self) -> Tensor:
        """The (1, A, 4) anchors of a square input of `image_size`."""
        side = self.backbone.image_size
        return self._generate_anchors([(level.height, level.width) for level in self.levels], (side, side))

    def compute_loss(
        self,
        images: Tensor | BackboneFeatures,
        targets: Targets,
        auxiliary_features: Tensor | None = None,
        distillation: nn.Module | None = None,
        teacher_features: Tensor | None = None,
    ) -> dict[str, Tensor]:
        """Return named scalars. Those that end in `_loss` are summed for training; the others are only logged.

        `images` is (N, 3, height, width), or its backbone features.
        `distillation(images, neck_maps, teacher_features)` returns further terms.
        """
        features = images if isinstance(images, BackboneFeatures) else self._run_backbone(images, auxiliary_features)
        maps = self.neck(features.maps)
        terms = self._compute_detection_loss(features, self._run_head(maps, features.input_shape), targets)
        return terms if distillation is None else terms | distillation(images, maps, teacher_features)

    def predict(self, images: Tensor, auxiliary_features: Tensor | None = None) -> Detections:
        """Detect objects in (N, 3, height, width) `images`. Boxes are fractions of the width and height."""
        return self.postprocessor(*self.compute_candidates(images, auxiliary_features))

    def forward(self, images: Tensor, auxiliary_features: Tensor | None = None) -> Detections:
        return self.predict(images, auxiliary_features)

    def predict_with_candidates(
        self, images: Tensor, auxiliary_features: Tensor | None = None
    ) -> tuple[Detections, Candidates]:
        """Also return the post-processor's input, from which boxes beyond its `keep` can be recovered."""
        candidates = self.compute_candidates(images, auxiliary_features)
        return self.postprocessor(*candidates), candidates

    def extract_features(self, images: Tensor) -> list[Tensor]:
        """Return the backbone's (N, channels, rows, columns) maps, followed by the auxiliary backbone's if any."""
        return self.backbone(images)

    def extract_teacher_features(self, images: Tensor) -> list[Tensor]:
        """Return two maps to distil: the neck's at `FEATURE_STRIDE` (class-specific) and the backbone's last."""
        maps = self.backbone(images)
        return [self.neck(maps)[find_nearest_level(self.levels, FEATURE_STRIDE)], maps[-1]]

    def compute_outputs(self, maps: list[Tensor], shape: Shape, anchors: Tensor | None = None) -> HeadOutputs:
        """Run the neck and the dense head on the backbone's `maps` for an input of `shape`."""
        return self._run_head(self.neck(maps), shape, anchors)

    def compute_anchor_coverage(self, boxes: Tensor) -> float:
        """Return the fraction of (G, 4) normalised `boxes` that have an anchor at `COVERAGE_IOU`."""
        return anchor_fitting.compute_coverage(self.anchor_generator, self.levels, self.backbone.image_size, boxes)

    def fit_anchors(self, boxes: Tensor) -> AnchorGenerator:
        """Return a generator whose scales and ratios fit (G, 4) normalised `boxes`. The network is unchanged."""
        return anchor_fitting.fit_anchors(self.anchor_generator, self.levels, self.backbone.image_size, boxes)

    def get_parameter_groups(
        self, orthogonalise_backbone: bool = False, distillation: nn.Module | None = None
    ) -> dict[ParameterRole, list[nn.Parameter]]:
        """Group the trainable parameters, with those of `distillation`. Saved optimiser states depend on the order.

        Backbone matrices count as hidden only with `orthogonalise_backbone`.
        """
        groups = defaultdict(list)
        for name, weight in [*self.named_parameters(), *(distillation.named_parameters() if distillation else ())]:
            if weight.requires_grad:
                in_backbone = name.startswith("backbone.")
                is_hidden = weight.ndim > 1 and OUTPUT_LAYER_NAMES.isdisjoint(name.split("."))
                if in_backbone:  # depthwise kernels and the first layer have too few input channels
                    is_hidden = is_hidden and orthogonalise_backbone and weight.shape[1] > 3
                groups[ParameterRole(in_backbone, weight.ndim > 1, is_hidden)].append(weight)
        return dict(groups)

    def freeze_backbone(self, block_count: int, train_batch_norm: bool = False) -> None:
        """Freeze the first `block_count` of the backbone's five blocks, and enter training mode.

        With `train_batch_norm`, the remaining blocks update their batch-norm statistics.
        """
        self.backbone.freeze_blocks(block_count)
        self.backbone.train_batch_norm = train_batch_norm
        self.train()

    def freeze_batch_norm(self) -> None:
        """Make every batch norm use its running statistics, until the next call of `train`."""
        for layer in self.modules():
            layer.training &= not isinstance(layer, nn.BatchNorm2d | nn.SyncBatchNorm)

    def is_classifier_tensor(self, name: str, tensor: Tensor) -> bool:
        """Whether this state_dict entry has a row for each class. A hidden layer under the same prefix has not."""
        lengths = {anchor_count * self.classifier_output_count for anchor_count in (1, *self.anchors_per_cell)}
        return name.startswith(self.CLASSIFIER_PREFIX) and tensor.ndim > 0 and len(tensor) in lengths

    def replace_classifier(self, classes: Sequence[int | None]) -> None:
        """Rebuild the classifier for new classes. `classes` has each one's current index, or None if it is new.

        Existing classes keep their weights, and so does a background logit if any class is kept. Without a
        background logit, a new class starts from the mean of the old ones, which separates objects from background.
        """
        old_state = self.state_dict()
        old_output_count = self.classifier_output_count
        classifier_names = {name for name, tensor in old_state.items() if self.is_classifier_tensor(name, tensor)}
        self._build_classifier(len(classes))
        self.to(self.anchor_sizes.device)

        background_count = self.classifier_output_count - len(classes)
        kept = {background_count + new: background_count + old for new, old in enumerate(classes) if old is not None}
        kept |= {index: index for index in range(background_count) if kept}
        for name, tensor in self.state_dict().items():
            if name in classifier_names and self.is_classifier_tensor(name, tensor):
                new_weights = tensor.unflatten(0, (-1, self.classifier_output_count))
                old_weights = old_state[name].unflatten(0, (-1, old_output_count))
                if not background_count:
                    new_weights.copy_(old_weights.mean(1, keepdim=True))
                new_weights[:, list(kept)] = old_weights[:, list(kept.values())]
            elif tensor.shape == old_state[name].shape:
                tensor.copy_(old_state[name])

    def prepare_for_inference(self) -> Self:
        """Fuse batch norms and freeze all weights, in place. The weights must not be modified afterwards."""
        fuse_conv_bn(self)
        mark_weights_constant(self)
        return self.requires_grad_(False).eval()

    def convert_to_float16(self) -> None:
        """Convert the backbone, the neck and the dense head. Boxes and a second stage stay float32."""
        for module in (self.backbone, self.neck, self.head):
            module.half()

    def _run_backbone(self, images: Tensor, auxiliary_features: Tensor | None) -> BackboneFeatures:
        return BackboneFeatures(self.backbone(images, auxiliary_features), (images.shape[2], images.shape[3]))

    def _run_head(self, maps: list[Tensor], shape: Shape, anchors: Tensor | None = None) -> HeadOutputs:
        logits, offsets = (output.float() for output in self.head(maps))
        if anchors is None:
            anchors = self._generate_anchors([(x.shape[2], x.shape[3]) for x in maps], shape)
        if offsets.shape[1:] != anchors.shape[1:] or logits.shape[1:] != (anchors.shape[1], self.head_output_count):
            leading_shape = len(maps[0]), anchors.shape[1]
            raise UserError(
                f"The head gives logits of {tuple(logits.shape)} and offsets of {tuple(offsets.shape)}. "
                f"They should be {(*leading_shape, self.head_output_count)} and {(*leading_shape, 4)}."
            )
        return logits, offsets, anchors

    def _generate_anchors(self, map_shapes: list[Shape], shape: Shape) -> Tensor:
        level_sizes = self.anchor_sizes.split(self.anchors_per_cell)
        grids = [
            generate_anchor_grid(sizes, level.stride, map_shape, self.backbone.image_size, shape)
            for sizes, level, map_shape in zip(level_sizes, self.levels, map_shapes, strict=True)
        ]
        return torch.cat(grids)[None]


def _build_neck(factory: ModuleFactory, backbone: Backbone) -> nn.Module:
    """Pass `image_size` and `context_channels` only to a factory that declares them."""
    parameters = signature(factory).parameters
    options = {"image_size": backbone.image_size} if "image_size" in parameters else {}
    if backbone.context is not None:
        if "context_channels" not in parameters:
            raise UserError("This model's neck takes no context. Set context=null")
        options["context_channels"] = backbone.context.channels
    return factory(backbone.levels, **options)
