"""Isolated pipeline components. Each function returns the round of anchordet, or else of the baseline."""

from xml.etree import ElementTree

import torch
from torchmetrics.detection import MeanAveragePrecision
from torchvision.datasets import VOCDetection
from torchvision.ops import box_iou

from anchordet.data.classes import collect_class_names
from anchordet.data.formats import voc
from anchordet.data.transforms.augmentation import Augmentation
from anchordet.evaluation.result_files import find_result_files, read_results
from anchordet.metrics.table import BoxTable
from anchordet.metrics.voc import match_detections
from anchordet.system.memory import keep_freed_memory
from benchmarks import baselines
from benchmarks.baseline_training import AugmentedDataset
from benchmarks.harness import Round, create_timed_round
from benchmarks.setting import Setting, build_untrained_network


def prepare_augmentation(use_anchordet: bool, setting: Setting) -> Round:
    torch.set_num_threads(1)
    builder = setting.create_batch_builder(300)
    indices = range(16 if setting.config.photos == "large" else 64)
    if not use_anchordet:
        dataset = AugmentedDataset(builder.records, list(builder.class_ids), 300)
        return create_timed_round(lambda: [dataset[index] for index in indices], len(indices))
    keep_freed_memory()
    batches = [list(indices[start : start + 8]) for start in indices[::8]]
    return create_timed_round(
        lambda: [Augmentation()(builder.build_training_batch(batch), (300, 300))[1] for batch in batches], len(indices)
    )


def prepare_criterion(use_anchordet: bool, setting: Setting) -> Round:
    builder = setting.create_batch_builder(300)
    network = build_untrained_network("ssd300", len(builder.class_ids))[0]
    targets = builder.build_targets(list(range(32)))
    logits, offsets = (torch.randn(32, 8732, width, requires_grad=True) for width in (len(builder.class_ids) + 1, 4))
    anchors = network.anchors
    if use_anchordet:
        keep_freed_memory()

        def compute_losses() -> list[torch.Tensor]:
            terms = network.criterion(logits, offsets, anchors, targets)
            return [terms["class_loss"], terms["box_loss"]]
    else:
        baseline = baselines.convert_ssd300(network)
        anchors = anchors[0]
        target_dicts = [
            {"boxes": boxes[valid], "labels": labels[valid] + 1}
            for boxes, labels, valid, _ in zip(*targets, strict=True)
        ]

        def compute_losses() -> list[torch.Tensor]:
            matches = [baseline.proposal_matcher(box_iou(target["boxes"], anchors)) for target in target_dicts]
            outputs = {"cls_logits": logits, "bbox_regression": offsets}
            return list(baseline.compute_loss(target_dicts, outputs, [anchors] * 32, matches).values())

    return create_timed_round(lambda: [torch.autograd.grad(compute_losses(), (logits, offsets)) for _ in range(5)], 5)


def prepare_metric(use_anchordet: bool, setting: Setting) -> Round:
    records = setting.dataset_index.read_records("test", require_images=False)
    classes = collect_class_names(records)
    detections = read_results(
        find_result_files(setting.config.detections, "test"), [record.id for record in records], classes
    )
    targets = BoxTable.from_records(records, range(len(records)), classes)
    if use_anchordet:
        return create_timed_round(
            lambda: match_detections(detections, targets, len(classes)).compute_ap("voc07"), len(detections) / 1000
        )

    def group_by_image(table: BoxTable) -> list[dict[str, torch.Tensor]]:
        table = table[table.image.argsort()]
        counts = torch.bincount(torch.tensor(table.image), minlength=len(records)).tolist()
        columns = (torch.tensor(column).split(counts) for column in (table.boxes, table.label, table.score))
        return [dict(zip(("boxes", "labels", "scores"), values, strict=True)) for values in zip(*columns, strict=True)]

    inputs = group_by_image(detections), group_by_image(targets)

    def compute_score() -> object:
        metric = MeanAveragePrecision(iou_thresholds=[0.5], backend="faster_coco_eval")
        metric.warn_on_many_detections = False
        metric.update(*inputs)
        return metric.compute()

    return create_timed_round(compute_score, len(detections) / 1000)


def prepare_xml_parsing(use_anchordet: bool, setting: Setting) -> Round:
    paths = [str(path) for path in setting.config.root.glob("Annotations/*.xml")]
    parse = (
        voc.parse_file if use_anchordet else lambda path: VOCDetection.parse_voc_xml(ElementTree.parse(path).getroot())
    )
    return create_timed_round(lambda: [parse(path) for path in paths], len(paths) / 1000)
