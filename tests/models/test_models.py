import numpy as np
import pytest
import timm
import torch
from torch import nn
from torchvision import ops

from anchordet import UserError
from anchordet.config import list_group_choices
from anchordet.data.batches import pad_targets
from anchordet.data.transforms.resizing import Resize
from anchordet.models import BackboneFeatures, TimmBackbone, Vgg16
from anchordet.models.backbones.pretrained import translate_download_errors
from anchordet.models.heads.roi import apply_roi_align
from anchordet.models.kernels.layer_replacement import optimise_layers
from anchordet.models.kernels.onednn import OneDnnLinear
from anchordet.models.kernels.winograd import WinogradConv2d
from anchordet.training.module import compute_compiled_loss
from tests.helpers import QUICK, TINY, build_test_network, load_data, make_targets, sample_boxes


@pytest.mark.slow
def test_vgg16_gives_the_same_maps_alone_in_a_batch_and_in_mixed_precision():
    backbone = optimise_layers(Vgg16([8, 16], 60, pretrained=False, dilated_top=True))
    images = 255 * torch.rand(2, 3, 60, 60)
    with torch.autocast("cpu", torch.bfloat16):
        mixed = backbone(images[1:])
    for both, alone, approximate in zip(backbone(images), backbone(images[1:]), mixed, strict=True):
        torch.testing.assert_close(both[1:], alone, atol=1e-3, rtol=1e-3)
        assert (approximate - alone).norm() < 0.05 * alone.norm()


@pytest.mark.parametrize("name", ["test_vit", "test_convnext"])
def test_linear_layers_predict_the_same_through_onednn(name, monkeypatch):
    backbone = optimise_layers(TimmBackbone(name, [16], 96, pretrained=False))
    images = 255 * torch.rand(3, 3, 96, 96)
    expected = backbone(images)
    monkeypatch.setattr("anchordet.models.kernels.onednn.IS_FASTER", True)
    monkeypatch.delattr(torch.nn.Linear, "forward")
    with torch.inference_mode():
        torch.testing.assert_close(backbone(images), expected, atol=1e-4, rtol=1e-4)


def test_roi_align_equals_torchvisions():
    x, boxes = torch.randn(2, 5, 10, 6), sample_boxes(2, 6)
    boxes[0, 0] = torch.tensor([0.0, 0, 1, 1])
    reference = ops.roi_align(x, list(boxes * torch.tensor([6, 10] * 2)), 7, sampling_ratio=2, aligned=True)
    torch.testing.assert_close(apply_roi_align(x, boxes, 16, (160, 96), 7).flatten(0, 1).permute(0, 3, 1, 2), reference)


@pytest.mark.slow
def test_pretrained_vgg16_equals_timms():
    try:
        ours = Vgg16([32], 64, pretrained=True, dilated_top=False)
    except UserError:
        pytest.skip("needs the VGG16 weights")
    images = 255 * torch.rand(1, 3, 64, 64)
    with translate_download_errors("vgg16.tv_in1k"):
        reference = timm.create_model("vgg16.tv_in1k", pretrained=True)
    expected = reference.forward_features((images - ours.mean) / ours.std)
    torch.testing.assert_close(ours(images)[0], expected, atol=1e-3, rtol=1e-3)
    top = Vgg16([16], 64, pretrained=True, dilated_top=True).features
    assert torch.equal(top[-4].weight, reference.pre_logits.fc1.weight[::4, :, ::3, ::3])
    assert torch.equal(top[-2].weight, reference.pre_logits.fc2.weight[::4, ::4])


def test_missing_weights_are_an_error(monkeypatch):
    def raise_offline(*_):
        raise OSError("no route")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", raise_offline)
    with pytest.raises(UserError, match=r"pretrained weights.*no route"):
        Vgg16([32], 64, pretrained=True, dilated_top=False)


@pytest.mark.slow
def test_ssd300_detects_as_torchvisions_does():
    from benchmarks.baselines import convert_ssd300, count_matching_detections

    ours = build_test_network("model=ssd300").eval()
    assert ours.anchors.shape[1] == 8732
    for layer in [*ours.head.scores, *ours.head.offsets]:
        torch.nn.init.normal_(layer.weight, std=0.01)
    image = 255 * torch.rand(3, 300, 300)
    baseline = convert_ssd300(ours).eval()
    baseline.topk_candidates = 8732  # anchordet has no cap
    with torch.no_grad():
        detections, (reference,) = ours(image[None]), baseline([image / 255])
    assert count_matching_detections(detections, reference, 300) == len(reference["scores"]) == 200


@pytest.mark.parametrize(
    "backbone", [*sorted(set(list_group_choices("backbone")) - {"dinov2_base", "timm"}), "test_vit"]
)
@pytest.mark.slow
def test_backbones_report_their_maps_and_train_only_what_those_use(backbone):
    network = build_test_network(f"backbone={backbone}", "model=fpn", "image_size=100")
    network.freeze_backbone(3)
    maps = network.backbone(torch.zeros(1, 3, 100, 100))
    sum(x.sum() for x in maps).backward()
    assert all((weight.grad is not None) == weight.requires_grad for weight in network.backbone.parameters())
    assert [x.shape[1:] for x in maps] == [(c, height, width) for c, _, height, width in network.backbone.levels]
    assert torch.equal(network.compute_outputs(maps, (100, 100))[2], network.anchors)


@pytest.mark.parametrize(
    "model", sorted(set(list_group_choices("model")) - {"auto", "nano"})
)  # their anchors have fixed pixels
@pytest.mark.parametrize(("backbone", "size"), [("test_resnet", 75), ("test_resnet", 512), ("test_vit", 130)])
def test_anchors_follow_the_image_size(model, backbone, size):
    network = build_test_network(f"backbone={backbone}", f"model={model}", f"image_size={size}")
    assert (
        network.compute_outputs(network.backbone(torch.zeros(1, 3, size, size)), (size, size))[1].shape
        == network.anchors.shape
    )
    assert all(0.9 < level.width * level.stride / size < 2 for level in network.levels)


@pytest.mark.parametrize("model", ["ssd7x7", "rpn", "ssd300", "fpn", "fpn_lite"])
@pytest.mark.slow
def test_the_loss_is_one_graph_for_any_number_of_boxes(model):
    backbone = {"ssd300": "vgg16", "fpn_lite": "test_vit"}.get(model, "test_resnet")
    network, graphs = build_test_network(f"model={model}", f"backbone={backbone}", "image_size=64"), []

    def record_graph(graph, _):
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    for boxes in (2, 3, 8, 41):
        targets = make_targets(sample_boxes(2, boxes))
        assert (
            compute_compiled_loss(network, torch.rand(2, 3, 64, 64), targets, backend=record_graph, fullgraph=True)[
                "class_loss"
            ]
            > 0
        )
    assert len(graphs) == 1


@pytest.mark.parametrize("model", ["ssd7x7", "rpn", "ssd300", "faster_rcnn", "fpn"])
@pytest.mark.slow
def test_each_head_overfits_a_few_images(model, shapes):
    data = load_data(shapes)
    narrow = ["model.network.roi_head.hidden=64", "model.network.roi_head.channels=16"] * (model == "faster_rcnn")
    network = build_test_network(*TINY, f"model={model}", "image_size=96", *narrow)
    labels = {name: 0 if model == "rpn" else label for label, name in enumerate(data.classes)}
    records = data.train[:2]
    images = torch.stack([torch.tensor(Resize(96).load_image(str(record.image))[0]) for record in records])
    images = images.permute(0, 3, 1, 2)
    targets = pad_targets(
        [(r.normalised_boxes, [labels[name] for name in r.names], np.zeros(len(r.names), bool)) for r in records]
    )
    optimiser = torch.optim.Adam(network.parameters(), 2e-3, fused=True)
    for _ in range(200 if model == "faster_rcnn" else 100):  # its second stage waits for the first
        optimiser.zero_grad()
        sum(v for k, v in network.compute_loss(images, targets).items() if k.endswith("_loss")).backward()
        optimiser.step()
    with torch.no_grad():
        detections = network.eval()(images)
    for n in range(2):
        true, top = targets.valid[n], slice(3 * int(targets.valid[n].sum()))
        close = ops.box_iou(targets.boxes[n, true], detections.boxes[n, top]) > 0.5
        assert (close & (targets.labels[n, true, None] == detections.labels[n, top])).any(1).all()


def test_layers_are_replaced_without_changing_objects_keys_or_parameter_order():
    layers = [nn.Linear(2, 2), nn.Conv2d(2, 2, 3, padding=2, dilation=2), nn.Conv2d(2, 2, 3, 2, 1), nn.Conv2d(2, 2, 3)]
    model = nn.Sequential(*layers)
    expected = [(name, id(weight)) for name, weight in model.named_parameters()]
    optimise_layers(model)
    assert [type(layer) for layer in layers] == [nn.Linear, nn.Conv2d, nn.Conv2d, nn.Conv2d]
    assert [type(layer) for layer in model] == [OneDnnLinear, WinogradConv2d, nn.Conv2d, nn.Conv2d]
    assert [(name, id(weight)) for name, weight in model.named_parameters()] == expected


@pytest.mark.parametrize("model", ["ssd7x7", "fpn", "faster_rcnn"])
def test_replacing_the_classifier_keeps_the_logits_of_kept_classes(model):
    network = build_test_network(*QUICK, f"model={model}", classes=3).eval()
    images = 255 * torch.rand(1, 3, 64, 64)
    with torch.no_grad():
        old_boxes, old_scores = network.compute_candidates(images)
        network.replace_classifier([2, None, 0, 1])
        boxes, scores = network.eval().compute_candidates(images)
    torch.testing.assert_close(boxes, old_boxes, atol=1e-4, rtol=1e-4)
    assert scores.shape[2] == 4
    # Ratios, since a softmax is renormalised by the new class.
    torch.testing.assert_close(scores[..., [2, 3]] / scores[..., :1], old_scores[..., :2] / old_scores[..., 2:])


def test_precomputed_features_give_the_same_loss_and_distillation_adds_terms():
    network = build_test_network(*QUICK, "model=fpn").eval()
    images = 255 * torch.rand(2, 3, 64, 64)
    targets = make_targets(sample_boxes(2, 3))
    expected = network.compute_loss(images, targets)
    features = BackboneFeatures(network.extract_features(images), (64, 64))
    torch.testing.assert_close(network.compute_loss(features, targets), expected)
    terms = network.compute_loss(images, targets, None, lambda _, maps, teacher: {"x_loss": len(maps) * teacher}, 2)
    torch.testing.assert_close(terms, expected | {"x_loss": 6})


def test_parameter_groups_cover_the_trainable_parameters_and_exclude_output_layers_from_muon():
    network = build_test_network(*QUICK, "model=fpn")
    network.freeze_backbone(2)
    roles = {weight: role for role, weights in network.get_parameter_groups().items() for weight in weights}
    assert roles.keys() == {weight for weight in network.parameters() if weight.requires_grad}
    assert {weight for weight in roles if roles[weight].in_backbone} == roles.keys() & set(
        network.backbone.parameters()
    )
    assert roles[network.head.tower[0][0].weight].is_hidden
    assert not roles[network.head.scores.weight].is_hidden
