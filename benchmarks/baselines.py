"""torchvision's detection stack, configured to match anchordet's networks."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.models import detection, vgg16
from torchvision.models.detection import anchor_utils, faster_rcnn, rpn, ssd, transform
from torchvision.ops import MultiScaleRoIAlign

from anchordet.boxes import Detections
from anchordet.models import DetectionNetwork

NORMALISATION = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
SSD_SCORING = {"score_thresh": 0.01, "nms_thresh": 0.45, "detections_per_img": 200}


def _copy_convolutions(source: Sequence[nn.Module], target: Sequence[nn.Module]) -> None:
    pairs = ([m for part in parts for m in part.modules() if isinstance(m, nn.Conv2d)] for parts in (source, target))
    for source_layer, target_layer in zip(*pairs, strict=True):
        target_layer.load_state_dict(source_layer.state_dict())
        target_layer.requires_grad_(source_layer.weight.requires_grad)


def _build_vgg_features() -> nn.Module:
    with torch.device("meta"):  # avoids allocating the classifier's 120 million weights
        vgg = vgg16()
    vgg.features.to_empty(device="cpu")
    return vgg


def convert_ssd300(network: DetectionNetwork) -> ssd.SSD:
    backbone = ssd.SSDFeatureExtractorVGG(_build_vgg_features().features, highres=False)
    priors = anchor_utils.DefaultBoxGenerator(
        [[2], [2, 3], [2, 3], [2, 3], [2], [2]],
        scales=[0.1, 0.2, 0.37, 0.54, 0.71, 0.88, 1.05],
        steps=[8, 16, 32, 64, 100, 300],
    )
    _copy_convolutions([network.backbone, network.neck], [backbone])
    backbone.scale_weight.data.copy_(network.neck.scale)
    return _build_ssd(backbone, priors, 300, network)


def _build_ssd(backbone: nn.Module, priors: nn.Module, size: int, network: DetectionNetwork) -> ssd.SSD:
    model = ssd.SSD(backbone, priors, (size, size), network.classifier_output_count, **NORMALISATION, **SSD_SCORING)
    _copy_convolutions(
        [network.head.scores, network.head.offsets], [model.head.classification_head, model.head.regression_head]
    )
    return model


class _Priors(nn.Module):
    """The 441 priors, which torchvision's generator cannot describe."""

    aspect_ratios = ([2],)  # torchvision reads only its length

    def __init__(self, boxes: Tensor) -> None:
        super().__init__()
        self.register_buffer("boxes", boxes)

    def num_anchors_per_location(self) -> list[int]:
        return [9]

    def forward(self, images: Any, _: Any) -> list[Tensor]:
        return [self.boxes] * len(images.image_sizes)


class _Proposer(nn.Module):
    def __init__(self, detector: detection.FasterRCNN) -> None:
        super().__init__()
        self.transform: transform.GeneralizedRCNNTransform = detector.transform
        self.backbone: nn.Module = detector.backbone
        self.rpn: rpn.RegionProposalNetwork = detector.rpn

    def forward(self, images: list[Tensor], targets: list[dict[str, Tensor]]) -> dict[str, Tensor]:
        batch, targets = self.transform(images, targets)
        return self.rpn(batch, OrderedDict(map=self.backbone(batch.tensors)), targets)[1]


class _NarrowedPool(MultiScaleRoIAlign):
    def __init__(self, narrow: nn.Module) -> None:
        super().__init__(["0"], 7, 2)
        self.narrow = narrow

    def forward(self, maps: dict[str, Tensor], boxes: list[Tensor], sizes: list[tuple[int, int]]) -> Tensor:
        return super().forward({"0": self.narrow(maps["0"])}, boxes, sizes)


def build_baseline(name: str, network: DetectionNetwork, size: int, class_count: int) -> nn.Module:
    """Mirror the layers, input size, frozen blocks and backbone weights of `network`; for an SSD, all its weights."""
    if name == "ssd300":
        return convert_ssd300(network)
    trunk = _build_vgg_features().features[: 31 if name == "ssd7x7" else 30]
    if name == "ssd7x7":
        trunk.out_channels = [512]
        model = _build_ssd(trunk, _Priors(network.anchors[0] * size), size, network)
    else:
        trunk.out_channels = 512
        sides = tuple(scale * size for scale in network.anchor_generator.scales[0])
        model = detection.FasterRCNN(
            trunk,
            rpn_anchor_generator=anchor_utils.AnchorGenerator((sides,), ((0.5, 1.0, 2.0),)),
            rpn_pre_nms_top_n_train=1 if name == "rpn" else 2000,  # an rpn's training needs no proposals
            rpn_post_nms_top_n_train=300,
            box_roi_pool=_NarrowedPool(network.roi_head.narrow) if name == "faster_rcnn" else None,
            box_head=faster_rcnn.TwoMLPHead(128 * 7 * 7, 1024),
            box_predictor=faster_rcnn.FastRCNNPredictor(1024, class_count + 1),
            box_batch_size_per_image=128,
            min_size=size,
            max_size=size,
            fixed_size=(size, size),
            **NORMALISATION,
        )
    _copy_convolutions([network.backbone], [trunk])
    return _Proposer(model) if name == "rpn" else model


def count_matching_detections(detections: Detections, reference: dict[str, Tensor], size: int) -> int:
    """Count one image's `detections` that are in `reference`: same class, box within 0.05 pixels, score within 1e-4."""
    boxes, scores, labels = (column[0] for column in detections)
    is_match = torch.cdist(boxes * size, reference["boxes"], p=torch.inf) < 0.05
    is_match &= (labels[:, None] + 1 == reference["labels"]) & ((scores[:, None] - reference["scores"]).abs() < 1e-4)
    return int(is_match.any(1).sum())
