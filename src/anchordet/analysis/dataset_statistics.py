"""Count a dataset's images, objects and files for `check`."""

from collections import Counter
from typing import Any

from anchordet.data.classes import expand_ignored_regions
from anchordet.data.dataset import build_dataset_index, select_classes
from anchordet.data.discovery.dataset_index import ALL_SPLITS
from anchordet.data.discovery.label_reader import UNKNOWN_FORMAT
from anchordet.data.record import Problem, Record
from anchordet.data.settings import DataSettings
from anchordet.data.splits import file_status
from anchordet.data.splits.deduplication import assign_duplicate_ids
from anchordet.data.splits.splitting import make_split


def compute_dataset_statistics(settings: DataSettings) -> tuple[dict[str, Any], list[Record], list[Record]]:
    """Return the summary, all records, and the training records. Records keep their regions of ANY_CLASS."""
    dataset = build_dataset_index(settings)
    keys_without_images = {
        (name, index) for name, source in dataset.sources.items() for index in source.find_indices_without_images()
    }
    records, names = select_classes(
        dataset.read_records([key for key in dataset.list_keys(ALL_SPLITS) if key not in keys_without_images]),
        dataset,
        settings,
    )
    split = make_split(dataset, settings)
    split_records = {name: dataset.read_records(name, report_problems=False) for name in dataset.splits}
    if split.is_held_out:
        split_records["val (held out)"] = split.val
    statuses = file_status.collect_file_statuses(dataset, split)

    notes = dataset.notes + [
        Problem(duplicate.file, "in both train and val, so it is left out of training")
        if duplicate.image == original.image
        else Problem(str(duplicate.image), f"left out of training as a duplicate of {original.image}")
        for duplicate, original in split.duplicates
    ]
    first_images: dict[int, str | None] = {}
    excluded_images = {duplicate.image for duplicate, _ in split.duplicates}
    for record, duplicate_id in zip(
        split.records, assign_duplicate_ids(split.records, split.candidate_ids), strict=True
    ):
        if record.image not in excluded_images and first_images.setdefault(duplicate_id, record.image) != record.image:
            notes.append(Problem(str(record.image), f"a duplicate of {first_images[duplicate_id]}"))
    causes = {
        file_status.UNLABELLED: "no usable annotation refers to this image",
        file_status.IN_NO_SPLIT: "in no split",
    }
    notes += [Problem(path, causes[status]) for path, status in statuses.images.items() if status in causes]
    notes += [Problem(path, status) for path, status in statuses.label_files.items() if status == UNKNOWN_FORMAT]
    for source in dataset.sources.values():
        notes += [Problem(str(pair.image), "it has no label file, so it is background") for pair in source.backgrounds]

    names_by_image = {record.image: expand_ignored_regions(record, []).names for record in records}

    def count_objects(subset: list[Record]) -> dict[str, Any]:
        classes = Counter(name for record in subset for name in names_by_image[record.image])
        return {"images": len(subset), "objects": classes.total(), "classes": {name: classes[name] for name in names}}

    return (
        {
            "root": dataset.root,
            "format": dataset.format,
            **count_objects(records),
            "splits": {name: count_objects(subset) for name, subset in split_records.items()},
            "files": statuses.count_statuses(),
            "account": statuses.format_summary(),
            "problems": [problem._asdict() for problem in dataset.problems],
            "notes": [note._asdict() for note in notes],
        },
        records,
        split.train,
    )
