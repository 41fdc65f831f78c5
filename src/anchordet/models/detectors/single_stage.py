"""A detector whose dense head gives the final boxes and scores, such as SSD or an RPN."""

from torch import Tensor

from anchordet.boxes import AnchorGenerator, PostProcessor, Targets
from anchordet.models.backbones.base import Backbone
from anchordet.models.detectors.base import BackboneFeatures, DetectionNetwork, HeadOutputs, ModuleFactory
from anchordet.models.losses.criterion import Candidates, Criterion


class SingleStage(DetectionNetwork):
    CLASSIFIER_PREFIX = "head.scores."
    IS_SINGLE_GRAPH = True

    def __init__(
        self,
        backbone: Backbone,
        neck: ModuleFactory | None,
        head: ModuleFactory,
        anchors: AnchorGenerator,
        criterion: Criterion,
        postprocessor: PostProcessor,
        classes: int,
    ) -> None:
        """`classes` is the class count."""
        super().__init__(backbone, neck, head, anchors, criterion, postprocessor)
        self._build_classifier(classes)

    def _build_classifier(self, class_count: int) -> None:
        self._build_head(class_count)
        self.classifier_output_count = self.head_output_count

    def _compute_detection_loss(
        self, features: BackboneFeatures, outputs: HeadOutputs, targets: Targets
    ) -> dict[str, Tensor]:
        return self.criterion(*outputs, targets)

    def compute_candidates(
        self, images: Tensor, auxiliary_features: Tensor | None = None, anchors: Tensor | None = None
    ) -> Candidates:
        features = self._run_backbone(images, auxiliary_features)
        return self.criterion.decode_candidates(*self.compute_outputs(*features, anchors))
