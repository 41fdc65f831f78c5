from math import exp, sqrt
from unittest.mock import patch

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision import ops
from torchvision.models.detection import _utils as reference

from anchordet.boxes import BoxCoder, Match, Matcher, PostProcessor
from anchordet.boxes.anchor_fitting import compute_coverage, fit_anchors
from anchordet.boxes.geometry import compute_giou, compute_iou, convert_to_centre_size
from anchordet.boxes.matching import ASSIGNMENT_ROUNDS, sample_anchors
from tests.helpers import build_test_network, make_targets, sample_boxes

seeds = st.integers(0, 10_000)


@pytest.fixture(scope="module")
def ssd():
    return build_test_network("model=ssd7x7", classes=20)


def test_the_441_priors_follow_the_formula(ssd):
    expected = [
        [(j + 0.5) / 7, (i + 0.5) / 7, s * sqrt(r), s / sqrt(r)]
        for i in range(7)
        for j in range(7)
        for s in (0.2, 0.4, 0.6)
        for r in (1, 2, 0.5)
    ]
    torch.testing.assert_close(torch.cat(convert_to_centre_size(ssd.anchors[0]), 1), torch.tensor(expected).clamp(0, 1))
    logits, offsets, _ = ssd.compute_outputs(ssd.backbone(torch.zeros(1, 3, 224, 224)), (224, 224))
    assert (logits.shape, offsets.shape) == ((1, 441, 21), (1, 441, 4))


@given(seeds)
def test_overlaps_equal_torchvisions(seed):
    torch.manual_seed(seed)
    a, b = sample_boxes(7), sample_boxes(9)
    torch.testing.assert_close(compute_iou(a[:, None], b), ops.box_iou(a, b))
    torch.testing.assert_close(compute_giou(a[:, None], b), ops.generalized_box_iou(a, b))


@given(seeds, st.sampled_from([(10, 5), (1, 1)]))
def test_coder_equals_torchvisions_and_inverts(seed, factors):
    torch.manual_seed(seed)
    boxes, anchors, coder = sample_boxes(20), sample_boxes(20), BoxCoder(*factors)
    theirs = reference.BoxCoder((factors[0], factors[0], factors[1], factors[1]))
    offsets = coder.encode(boxes, anchors)
    torch.testing.assert_close(offsets, theirs.encode_single(boxes, anchors), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(coder.decode(offsets, anchors), boxes)
    torch.testing.assert_close(coder.decode(offsets + 500, anchors), theirs.decode_single(offsets + 500, anchors))


def match_by_loop(quality, high, low):
    best, box = quality.max(0)
    result = [int(b) if q >= high else -1 if q < low else -2 for q, b in zip(best, box, strict=True)]
    owner = {}
    for _ in range(ASSIGNMENT_ROUNDS):
        requests = {}
        for g in set(range(len(quality))) - set(owner.values()):
            free = [
                a for a in quality[g].topk(ASSIGNMENT_ROUNDS).indices.tolist() if a not in owner and quality[g, a] > 0
            ]
            if free:
                requests.setdefault(free[0], []).append((quality[g, free[0]], g))
        owner |= {anchor: max(offers)[1] for anchor, offers in requests.items()}
    return [owner.get(anchor, value) for anchor, value in enumerate(result)], len(owner)


@given(seeds, st.integers(1, 12), st.sampled_from([(0.5, 0.5), (0.7, 0.3)]))
def test_matcher_equals_a_plain_loop(seed, boxes, thresholds):
    torch.manual_seed(seed)
    quality = torch.rand(3, boxes, 15) ** 4 * (torch.rand(3, boxes, 15) < 0.6)
    match = Matcher(*thresholds)(quality)
    for image in range(3):
        ours = torch.where(match.positive[image], match.box_index[image], torch.where(match.negative[image], -1, -2))
        assert (ours.tolist(), match.matched[image].sum()) == match_by_loop(quality[image], *thresholds)


def test_a_box_that_overlaps_nothing_makes_no_positive():
    match = Matcher(0.5, 0.5)(torch.zeros(1, 1, 10))
    assert match.negative.all()
    assert not match.positive.any()
    assert not match.matched.any()


def test_two_boxes_with_one_best_anchor_both_get_one():
    match = Matcher(0.5, 0.5)(torch.tensor([[[0.9, 0.6, 0.0], [0.4, 0.3, 0.0]]]))
    assert match.box_index[match.positive].tolist() == [0, 1]


def test_boxes_left_without_an_anchor_are_counted(ssd):
    targets = make_targets(sample_boxes(1, 1).repeat(1, ASSIGNMENT_ROUNDS + 2, 1))
    terms = ssd.criterion(torch.zeros(1, 441, 21), torch.zeros(1, 441, 4), ssd.anchors, targets)
    assert terms["unmatched_boxes"] == 2


def test_top_k_gives_a_shared_anchor_to_the_better_box():
    match = Matcher(top_k=2)(torch.tensor([[[0.9, 0.5, 0.1, 0.0], [0.0, 0.6, 0.7, 0.1]]]))
    assert match.positive.tolist() == [[True, True, True, False]]
    assert match.box_index[match.positive].tolist() == [0, 1, 1]


@given(st.integers(0, 300), st.integers(0, 300))
def test_sampling_fills_its_quotas(positives, negatives):
    indices = torch.randperm(700)[None]
    match = Match(indices, indices < positives, indices >= 700 - negatives, indices)
    positive, negative = sample_anchors(match, 256, 0.5)
    assert positive.sum() == (positive & match.positive).sum() == min(positives, 128)
    assert negative.sum() == (negative & match.negative).sum() == min(negatives, 256 - min(positives, 128))


@given(seeds, st.sampled_from([3, 20, 100, 500]), st.sampled_from([0.1, 0.45]))
def test_post_processing_equals_nms_for_each_class(seed, keep, overlap):
    torch.manual_seed(seed)
    boxes, scores = sample_boxes(2, 300), torch.randperm(1800).view(2, 300, 3) / 1800  # no ties
    with patch("anchordet.boxes.nms.MAX_CHUNK_PAIRS", 1):  # for up to three groups
        detections = PostProcessor(0.2, overlap, keep)(boxes, scores)
    for image in range(2):
        expected = sorted(
            (
                (scores[image, a, c].item(), c, boxes[image, a].tolist())
                for c in range(3)
                for a in ops.nms(boxes[image], scores[image, :, c], overlap)
                if scores[image, a, c] > 0.2
            ),
            reverse=True,
        )[:keep]
        real = detections.scores[image] > 0
        columns = (detections.scores[image, real], detections.labels[image, real], detections.boxes[image, real])
        assert list(zip(*(column.tolist() for column in columns), strict=True)) == expected


def test_equal_scores_reach_nms_in_small_groups():
    scores = torch.full((1, 2000, 5), 0.1)
    scores[0, -1, -1] = 0.9
    with patch("anchordet.boxes.nms.nms", wraps=ops.nms) as nms_spy:
        detections = PostProcessor(0.01, 0.45, 50)(sample_boxes(1, 2000), scores)
    assert detections.scores[0].tolist() == pytest.approx([0.9] + [0.1] * 49)
    assert len(nms_spy.call_args_list[0].args[0]) <= 200


@pytest.mark.parametrize("keep", [40, 300])
def test_refining_equals_a_plain_loop(keep):
    boxes, scores = sample_boxes(1, 400), torch.rand(1, 400, 5)
    plain, refined = (PostProcessor(0.2, 0.5, keep, refine=refine)(boxes, scores) for refine in (False, True))
    expected = []
    for box, score, label in zip(*(column[0] for column in plain), strict=True):
        weights = scores[0, :, label] ** 2 * (ops.box_iou(box[None], boxes[0])[0] > 0.5)
        box = weights @ boxes[0] / weights.sum()
        overlap = max((float(compute_iou(box, other)) for _, kind, other in expected if kind == label), default=0)
        expected.append((float(score) * exp(-2 * overlap**2), label, box))
    expected.sort(key=lambda row: -row[0])
    torch.testing.assert_close(refined.scores[0], torch.tensor([score for score, *_ in expected]))
    torch.testing.assert_close(refined.boxes[0], torch.stack([box for *_, box in expected]))
    assert refined.labels[0].tolist() == [label for _, label, _ in expected]
    assert not torch.equal(refined.labels, plain.labels)


@pytest.mark.parametrize("anchors", [10, 400])
def test_a_shortlist_equals_the_best_anchors_alone(anchors):
    boxes, scores = sample_boxes(1, anchors), torch.rand(1, anchors, 3)
    best = scores[0].amax(1).argsort(descending=True)[:60]
    detections = PostProcessor(0.2, 0.5, 20, refine=True, shortlist=3)(boxes, scores)
    expected = PostProcessor(0.2, 0.5, 20, refine=True)(boxes[:, best], scores[:, best])
    torch.testing.assert_close(detections.scores, expected.scores)
    torch.testing.assert_close(detections.boxes[detections.scores > 0], expected.boxes[expected.scores > 0])


def test_best_iou_equals_the_full_matrix_and_fitting_raises_it(ssd):
    boxes, generator = sample_boxes(200), ssd.anchor_generator
    torch.testing.assert_close(
        generator.compute_best_iou(ssd.levels, 224, boxes), ops.box_iou(boxes, ssd.anchors[0]).amax(1)
    )
    centre, size = convert_to_centre_size(boxes)
    flat = torch.cat([centre - size * torch.tensor([1, 0.3]), centre + size * torch.tensor([1, 0.3])], 1)
    fitted = fit_anchors(generator, ssd.levels, 224, flat)
    assert compute_coverage(fitted, ssd.levels, 224, flat) > compute_coverage(generator, ssd.levels, 224, flat) + 0.1
    assert [len(sizes) for sizes in fitted.compute_sizes()] == [9]
