"""Faster R-CNN: the dense head proposes regions, and an RoI head classifies and refines them."""

from dataclasses import replace

import torch
from torch import Tensor

from anchordet.boxes import AnchorGenerator, Detections, Match, PostProcessor, Targets
from anchordet.boxes.matching import sample_anchors
from anchordet.boxes.structures import gather_rows
from anchordet.models.backbones.base import Backbone
from anchordet.models.detectors.base import BackboneFeatures, DetectionNetwork, HeadOutputs, ModuleFactory
from anchordet.models.heads.roi import REGION_CHUNK_SIZE
from anchordet.models.losses.class_losses import SampledLoss
from anchordet.models.losses.criterion import Candidates, Criterion

OBJECT_SCORE = 0.5  # a detection counts as an object from this score up
PROPOSALS_PER_OBJECT = 6


class TwoStage(DetectionNetwork):
    """The first stage has the state_dict keys of `model=rpn`, so it loads from those checkpoints."""

    CLASSIFIER_PREFIX = "roi_head.scores."
    IS_SINGLE_GRAPH = False

    def __init__(
        self,
        backbone: Backbone,
        neck: ModuleFactory | None,
        head: ModuleFactory,
        anchors: AnchorGenerator,
        criterion: Criterion,
        postprocessor: PostProcessor,
        classes: int,
        proposer: PostProcessor,
        roi_head: ModuleFactory,
        roi_criterion: Criterion,
    ) -> None:
        """`classes` is the class count. `criterion` and `proposer` belong to the class-agnostic first stage."""
        super().__init__(backbone, neck, head, anchors, criterion, postprocessor)
        self.proposer = proposer
        self.roi_head_factory = roi_head
        self.roi_criterion = roi_criterion
        self._build_head(class_count=1)
        self._build_classifier(classes)

    def _build_classifier(self, class_count: int) -> None:
        prior = self.roi_criterion.class_loss.prior(class_count)
        self.roi_head = self.roi_head_factory(self.backbone.levels[0], prior)
        self.classifier_output_count = len(prior)

    def _compute_detection_loss(
        self, features: BackboneFeatures, outputs: HeadOutputs, targets: Targets
    ) -> dict[str, Tensor]:
        rpn_terms = self.criterion(*outputs, targets._replace(labels=torch.zeros_like(targets.labels)))
        with torch.no_grad(), torch.autocast(targets.boxes.device.type, enabled=False):
            proposer = replace(self.proposer, keep=min(self.proposer.keep, REGION_CHUNK_SIZE))
            regions, match = self._sample_regions(proposer(*self.criterion.decode_candidates(*outputs)), targets)
        logits, offsets = self.roi_head(features.maps[0], regions, features.input_shape)
        roi_terms = self.roi_criterion.compute_losses(logits, offsets, regions, targets, match, match.positive.float())
        return rpn_terms | {f"roi_{name}": value for name, value in roi_terms.items() if name.endswith("_loss")}

    def _sample_regions(self, proposals: Detections, targets: Targets) -> tuple[Tensor, Match]:
        """Sample from the proposals and the target boxes, which supply positives while the first stage is untrained."""
        class_loss = self.roi_criterion.class_loss
        assert isinstance(class_loss, SampledLoss)
        regions = torch.cat([proposals.boxes, targets.boxes], 1)
        is_valid = torch.cat([proposals.scores > 0, targets.valid], 1)
        match = self.roi_criterion.match_by_iou(regions * is_valid[..., None], targets)
        match = match._replace(negative=match.negative & is_valid)
        positive, negative = sample_anchors(match, class_loss.samples, class_loss.positive_share)
        indices = (positive | negative).float().topk(min(class_loss.samples, is_valid.shape[1])).indices
        box_index, positive, negative = (x.gather(1, indices) for x in (match.box_index, positive, negative))
        return gather_rows(regions, indices), Match(box_index, positive, negative, match.matched)

    def compute_candidates(
        self, images: Tensor, auxiliary_features: Tensor | None = None, anchors: Tensor | None = None
    ) -> Candidates:
        features = self._run_backbone(images, auxiliary_features)
        proposals = self.proposer(*self.criterion.decode_candidates(*self.compute_outputs(*features, anchors)))
        return self._classify_proposals(features, proposals)

    def predict_with_candidates(
        self, images: Tensor, auxiliary_features: Tensor | None = None
    ) -> tuple[Detections, Candidates]:
        """Double the proposal count until each object has `PROPOSALS_PER_OBJECT`. An exported graph cannot."""
        features = self._run_backbone(images, auxiliary_features)
        rpn_candidates = self.criterion.decode_candidates(*self.compute_outputs(*features))
        proposer = self.proposer
        while True:
            proposals = proposer(*rpn_candidates)
            candidates = self._classify_proposals(features, proposals)
            detections = self.postprocessor(*candidates)
            object_counts = (detections.scores >= OBJECT_SCORE).sum(1)
            is_crowded = (PROPOSALS_PER_OBJECT * object_counts > proposer.keep) & (proposals.scores[:, -1] > 0)
            if not is_crowded.any():
                return detections, candidates
            proposer = replace(proposer, keep=2 * proposer.keep)

    def _classify_proposals(self, features: BackboneFeatures, proposals: Detections) -> Candidates:
        regions = proposals.boxes * (proposals.scores > 0)[..., None]  # the post-processor drops zero-size padding
        logits, offsets = self.roi_head(features.maps[0], regions, features.input_shape)
        return self.roi_criterion.decode_candidates(logits, offsets, regions)
