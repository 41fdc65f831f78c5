"""Average precision by the COCO protocol, computed by faster-coco-eval."""

import numpy as np
from numpy.typing import NDArray

from anchordet.metrics.recall import rank_within_groups
from anchordet.metrics.table import BoxTable
from anchordet.system.errors import import_optional

MAX_DETECTIONS = 100  # the protocol's limit for each image and class


def compute_coco_ap(detections: BoxTable, targets: BoxTable, class_count: int) -> NDArray[np.float64]:
    """Return the (10, `class_count`) AP at IoU 0.5 to 0.95. NaN for a class without targets.

    COCO has no difficult flag, so difficult `targets` count.
    """
    coco_eval = import_optional("faster_coco_eval", "coco")
    ranks = rank_within_groups(detections.image * class_count + detections.label, -detections.score)
    detections = detections[ranks < MAX_DETECTIONS]
    header = {
        "images": [{"id": image} for image in np.union1d(detections.image, targets.image).tolist()],
        "categories": [{"id": label} for label in range(class_count)],
    }

    def build_dataset(table: BoxTable) -> object:
        columns = {
            "id": np.arange(1, len(table) + 1),
            "image_id": table.image,
            "category_id": table.label,
            "bbox": np.hstack([table.boxes[:, :2], table.boxes[:, 2:] - table.boxes[:, :2]]),
            "area": table.areas,
            "score": table.score,
            "iscrowd": table.crowd.astype(int),
        }
        rows = zip(*(column.tolist() for column in columns.values()), strict=True)
        return coco_eval.COCO(header | {"annotations": [dict(zip(columns, row, strict=True)) for row in rows]})

    evaluator = coco_eval.COCOeval_faster(
        build_dataset(targets), build_dataset(detections), "bbox", print_function=lambda *_: None
    )
    evaluator.evaluate()
    evaluator.accumulate()
    precision = evaluator.eval["precision"][:, :, :, 0, -1]  # (IoU, recall, class) over all object sizes
    return np.where(precision < 0, np.nan, precision).mean(1)
