"""Builders of label files, shared by the tests of formats and discovery."""

import json
from pathlib import Path

import numpy as np

from tests.helpers import make_voc_xml, read_records, write_file, write_image


def read_objects(root="."):
    return {
        record.id: [(name, *box) for name, box in zip(record.names, record.boxes.round(2).tolist(), strict=True)]
        for record in read_records(root)
    }


WIDTH, HEIGHT = 64, 48


def make_coco(*items, names=("dog",), images=("a.jpg",)):
    return json.dumps(
        {
            "images": [{"id": i, "file_name": n, "width": WIDTH, "height": HEIGHT} for i, n in enumerate(images)],
            "categories": [{"id": i, "name": name} for i, name in enumerate(names)],
            "annotations": [{"image_id": 0, "category_id": 0, **item} for item in items],
        }
    )


def make_cvat(shapes):
    return f'<annotations><image id="0" name="a.jpg" width="{WIDTH}" height="{HEIGHT}">{shapes}</image></annotations>'


def make_labelme(*shapes):
    return json.dumps({"shapes": [{"label": "dog", **shape} for shape in shapes], "imagePath": "..\\x\\a.jpg"})


def make_task(*values, image="/data/upload/3/0a1b2c3d-a.jpg", **extra_fields):
    results = [{"original_width": WIDTH, "original_height": HEIGHT, "value": value} for value in values]
    return {"data": {"photo": image}, "annotations": [{"result": results, **extra_fields}]}


def make_percent_region(x, y, width, height, **extra_fields):
    x_scale, y_scale = 100 / WIDTH, 100 / HEIGHT
    return {"x": x * x_scale, "y": y * y_scale, "width": width * x_scale, "height": height * y_scale, **extra_fields}


REGION = make_percent_region(10, 20, 20, 20, rectanglelabels=["dog"])
LINE = f"0 {20 / 64} {30 / 48} {20 / 64} {20 / 48}"


def write_yolo_pairs(*names, directory="."):
    for name in names:
        write_image(f"{directory}/images/{name}.jpg")
        write_file(f"{directory}/labels/{name}.txt", LINE)


SIZE = np.array([320, 240])


def sample_boxes(count=60, seed=0, sides=(20, 70), margin=0):
    rng = np.random.default_rng(seed)
    sizes = rng.integers(*sides, (count, 2))
    corners = rng.integers(margin, SIZE - sizes - margin + 1)
    return np.hstack([corners, corners + sizes]).astype(float)


def encode_boxes(boxes, convention):
    low, high = boxes[:, :2], boxes[:, 2:]
    return np.hstack(
        {"xyxy": [low, high], "xywh": [low, high - low], "cxcywh": [(low + high) / 2, high - low]}[convention]
    )


def write_dataset(format, values, header="x,y,width,height"):
    """Three images that share the rows of `values`, which are in pixels."""
    parts = {f"{index}.jpg": part.tolist() for index, part in enumerate(np.array_split(values, 3))}
    for name, rows in parts.items():
        write_image(f"images/{name}", tuple(SIZE))
        stem = f"labels/{Path(name).stem}"
        if format == "voc":
            write_file(f"{stem}.xml", make_voc_xml(*(("dog", *row) for row in rows), size=tuple(SIZE)))
        elif format == "kitti":
            write_file(f"{stem}.txt", "".join(f"dog 0 0 0 {' '.join(map(str, row))} 0 0 0 0 0 0 0\n" for row in rows))
        elif format == "yolo":
            write_file(f"{stem}.txt", "".join(f"0 {' '.join(map(str, row / np.tile(SIZE, 2)))}\n" for row in rows))
    objects = [(name, row) for name, rows in parts.items() for row in rows]
    if format == "coco":
        images = [{"id": name, "file_name": name, "width": 320, "height": 240} for name in parts]
        items = [{"image_id": name, "category_id": 1, "bbox": row} for name, row in objects]
        write_file(
            "all.json", json.dumps({"images": images, "annotations": items, "categories": [{"id": 1, "name": "dog"}]})
        )
    elif format == "csv":
        write_file(
            "all.csv", f"file,class,{header}\n" + "".join(f"{name},dog,{str(row)[1:-1]}\n" for name, row in objects)
        )
    elif format == "hf":
        lines = ({"file_name": n, "objects": {"bbox": rows, "category": [0] * len(rows)}} for n, rows in parts.items())
        write_file("images/metadata.jsonl", "\n".join(map(json.dumps, lines)))


def read_boxes(**options):
    return np.vstack([record.boxes for record in read_records(**options)])


def write_yolo_rows(rows):
    write_image("a.jpg", tuple(SIZE))
    write_file("a.txt", "".join(f"0 {' '.join(map(str, row))}\n" for row in rows))
