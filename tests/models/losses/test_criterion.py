import pytest
import torch
from torch.nn import functional as F
from torchvision import ops

from anchordet.boxes import BoxCoder, Match, Matcher
from anchordet.models import Criterion, GIoULoss, HardNegativeLoss, OffsetLoss, QualityFocalLoss, SampledLoss
from tests.helpers import QUICK, build_test_network, make_targets, sample_boxes


def make_inputs(outputs, anchors=200):
    valid = torch.tensor([[True, True, True], [True, False, False]])
    targets = make_targets(sample_boxes(2, 3), torch.randint(max(outputs - 1, 1), (2, 3)), valid)
    return torch.randn(2, anchors, outputs), torch.randn(2, anchors, 4), sample_boxes(1, anchors), targets


@pytest.mark.parametrize(
    ("kind", "reference"), [("smooth_l1", F.smooth_l1_loss), ("l1", F.l1_loss), ("squared", F.mse_loss)]
)
def test_multibox_loss_equals_a_plain_loop(kind, reference):
    criterion = Criterion(Matcher(0.5, 0.5), BoxCoder(10, 5), HardNegativeLoss(), OffsetLoss(kind))
    logits, offsets, anchors, targets = make_inputs(5)
    match, classes, boxes = criterion.match_by_iou(anchors, targets), 0, 0
    for n in range(2):
        chosen, box = match.positive[n], match.box_index[n][match.positive[n]]
        assert targets.valid[n, box].all()
        classes += F.cross_entropy(logits[n, chosen], targets.labels[n, box] + 1, reduction="sum")
        negatives = sorted(F.cross_entropy(row, torch.tensor(0)).item() for row in logits[n, ~chosen])
        classes += sum(negatives[-3 * len(box) :])
        expected_targets = criterion.coder.encode(targets.boxes[n, box], anchors[0, chosen])
        boxes += reference(offsets[n, chosen], expected_targets, reduction="sum")
    terms = criterion(logits, offsets, anchors, targets)
    torch.testing.assert_close(terms["class_loss"], classes / match.positive.sum())
    torch.testing.assert_close(terms["box_loss"], boxes / match.positive.sum())


def test_objectness_loss_is_binary_cross_entropy_without_the_ignored():
    criterion = Criterion(Matcher(0.7, 0.3), BoxCoder(), SampledLoss(samples=1000), OffsetLoss())
    logits, offsets, anchors, targets = make_inputs(1)
    match = criterion.match_by_iou(anchors, targets)
    used = match.positive | match.negative
    assert not used.all()
    expected = F.binary_cross_entropy_with_logits(logits[used][:, 0], match.positive[used].float())
    torch.testing.assert_close(criterion(logits, offsets, anchors, targets)["class_loss"], expected)
    torch.testing.assert_close(criterion.class_loss.probabilities(logits), logits.sigmoid())


def test_quality_focal_loss_with_full_confidence_is_focal_loss():
    logits, labels, positive = torch.randn(2, 30, 4), torch.randint(4, (2, 30)), torch.rand(2, 30) < 0.3
    term = QualityFocalLoss()(logits, labels, Match(labels, positive, ~positive, positive), torch.ones(2, 30))
    expected_targets = (F.one_hot(labels, 4) * positive[..., None]).float()
    torch.testing.assert_close(term.total, ops.sigmoid_focal_loss(logits, expected_targets, alpha=-1, reduction="sum"))


def test_a_poorly_fitted_box_weighs_as_much_as_a_well_fitted_one():
    box, everything = torch.tensor([[0, 0, 1, 1]]), torch.ones(1, 4, dtype=torch.bool)
    match, confidence = Match(box, everything, ~everything, everything[:, :2]), torch.tensor([[0.8, 0.4, 0.1, 0.05]])
    term = QualityFocalLoss()(torch.zeros(1, 4, 2), box, match, confidence)
    torch.testing.assert_close(term.box_weight / term.divisor, torch.tensor([[2, 1, 2, 1]]) / 6)


def test_a_small_box_goes_to_the_nearest_square_anchor():
    network = build_test_network(*QUICK, "model=rpn", "image_size=320")
    centres = 0.2 + 0.6 * torch.rand(20, 1, 2)
    match = network.criterion.match_by_iou(
        network.anchors, make_targets(torch.cat([centres - 0.02, centres + 0.02], 2))
    )
    column, row = (centres[:, 0] * 20).long().T
    assert match.positive.nonzero()[:, 1].tolist() == (9 * (20 * row + column)).tolist()


def test_giou_loss_equals_torchvisions():
    boxes, anchors = sample_boxes(1, 9), sample_boxes(1, 9)
    ours = GIoULoss(1)(torch.zeros(1, 9, 4), boxes, anchors, BoxCoder())
    torch.testing.assert_close(ours, ops.generalized_box_iou_loss(anchors, boxes), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("model", ["ssd7x7", "rpn", "faster_rcnn", "fpn"])
def test_an_image_with_no_objects_gives_a_finite_gradient(model):
    network = build_test_network(*QUICK, f"model={model}")
    targets = make_targets(torch.zeros(1, 2, 4), valid=torch.zeros(1, 2, dtype=torch.bool))
    terms = network.compute_loss(255 * torch.rand(1, 3, 64, 64), targets)
    sum(value for name, value in terms.items() if name.endswith("_loss")).backward()
    assert 0 < torch.nn.utils.get_total_norm([p.grad for p in network.parameters() if p.grad is not None]) < torch.inf


@pytest.mark.parametrize("model", ["ssd7x7", "fpn"])
def test_crowd_regions_are_neither_positive_nor_negative(model):
    network = build_test_network(*QUICK, f"model={model}")
    crowd = torch.tensor([[True]])
    targets = make_targets(torch.tensor([[[0.0, 0.0, 0.5, 1.0]]]), valid=~crowd, crowd=crowd)
    logits, offsets, _ = network.compute_outputs(network.backbone(torch.zeros(1, 3, 64, 64)), (64, 64))
    match, _ = network.criterion.assign_targets(logits, offsets, network.anchors, targets)
    inside = (network.anchors[..., 2] < 0.5) & (network.anchors.amin(2) > 0) & (network.anchors.amax(2) < 1)
    assert inside.any()
    assert not match.positive.any()
    assert not match.negative[inside].any()
    assert match.negative[network.anchors[..., 0] > 0.5].all()


@pytest.mark.parametrize("pairs", [1, 10**9])
@pytest.mark.parametrize("model", ["ssd300", "rpn", "fpn"])
def test_a_cpus_shortcuts_give_the_losses_and_gradients_of_a_gpus_path(model, pairs, monkeypatch):
    network = build_test_network(*QUICK, f"model={model}")
    valid, noise = torch.rand(4, 9) < torch.tensor([[0.0], [0.3], [0.6], [1.0]]), torch.rand(4, 9)
    labels = torch.randint(1 if model == "rpn" else 3, (4, 9))
    targets = make_targets(sample_boxes(4, 9), labels, valid, ~valid & (noise < 0.2))
    arguments = *network.compute_outputs(network.backbone(255 * torch.rand(4, 3, 64, 64)), (64, 64)), targets
    monkeypatch.setattr("anchordet.models.losses.criterion.MAX_CHUNK_PAIRS", pairs)
    results = []
    for eager in (True, False):
        for module in ("criterion", "class_losses"):
            monkeypatch.setattr(f"anchordet.models.losses.{module}.is_eager_cpu", lambda _, eager=eager: eager)
        torch.manual_seed(1)
        terms = network.criterion(*arguments)
        results.append((terms, torch.autograd.grad(terms["class_loss"] + terms["box_loss"], arguments[:2])))
    torch.testing.assert_close(*results)
