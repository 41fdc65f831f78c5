"""The status of every image and label file under the dataset's roots."""

from collections import Counter
from dataclasses import dataclass

from anchordet.data.discovery.dataset_index import DatasetIndex
from anchordet.data.images.decoding import IMAGE_SUFFIXES
from anchordet.data.record import Problem
from anchordet.data.splits.splitting import Split
from anchordet.system.console import format_count

# Each status is printed after a count, and is a key of `files` in `summary.json`.
TRAIN, VALIDATION, TEST, READ = USED_STATUSES = "train", "validation", "test", "read"
DUPLICATE = "left out of training as copies of validation or test images"
PREVIOUSLY_TRAINED = "left out of validation because the earlier run trained on them"
UNLABELLED, IN_NO_SPLIT, INVALID = "without labels", "in no split", "with a problem"
WITHOUT_IMAGES = "of a test split whose images are not here"


@dataclass
class FileStatuses:
    """Status string for each image and annotation path."""

    images: dict[str, str]
    label_files: dict[str, str]
    background_count: int  # images that are used although they have no label file

    def count_statuses(self) -> dict[str, dict[str, int]]:
        """Return the file count by status, for `images` and `label_files`, with `USED_STATUSES` first."""
        return {
            kind: dict(
                sorted(Counter(statuses.values()).items(), key=lambda item: (*USED_STATUSES, item[0]).index(item[0]))
            )
            for kind, statuses in (("images", self.images), ("label_files", self.label_files))
        }

    def format_summary(self) -> list[str]:
        """Return the console lines that summarise the statuses."""
        lines = [
            f"{format_count(sum(counts.values()), noun)}: "
            + ", ".join(f"{count:,} {status}" for status, count in counts.items())
            for noun, counts in zip(("image", "label file"), self.count_statuses().values(), strict=True)
        ]
        if self.background_count:
            lines.append(f"Used as background: {format_count(self.background_count, 'image')} with no label file")
        if IN_NO_SPLIT in self.images.values():
            lines.append("data.train_split=all also trains on the images in no split, but not on validation or test.")
        return lines


def collect_file_statuses(dataset: DatasetIndex, split: Split) -> FileStatuses:
    """Return the status of every file of `dataset`, given the `split` that was made from it."""
    images: dict[str, str] = {}
    labels: dict[str, str] = {}
    for name, source in dataset.sources.items():
        images |= {image: UNLABELLED for image in source.files.images if image not in images}
        for path, reason in source.excluded.items():
            (images if path.lower().endswith(IMAGE_SUFFIXES) else labels).setdefault(path, reason)
        labels |= dict.fromkeys(source.list_files, "listing classes or splits")
        split_names = {index: split_name for split_name, indices in source.splits.items() for index in indices}
        indices_without_images = source.find_indices_without_images()
        for index, pair in enumerate(source.pairs):
            is_invalid = (
                pair.annotation.error or not pair.image or isinstance(dataset.loaded.get((name, index)), Problem)
            )
            if pair.image:
                unused_status = f"in the unused split '{split_names[index]}'" if index in split_names else IN_NO_SPLIT
                images[pair.image] = INVALID if is_invalid else unused_status
            label_status = WITHOUT_IMAGES if index in indices_without_images else INVALID if is_invalid else READ
            for annotation in (pair.annotation, *pair.duplicate_annotations):
                if annotation.file != pair.image and labels.get(annotation.file) != INVALID:
                    labels[annotation.file] = label_status
    for status, records in (
        (DUPLICATE, [duplicate for duplicate, _ in split.duplicates]),
        (TEST, split.test),
        (PREVIOUSLY_TRAINED, split.previously_trained),
        (VALIDATION, split.val),
        (TRAIN, split.train),
    ):
        images |= {record.image: status for record in records if record.image}
    return FileStatuses(images, labels, sum(len(source.backgrounds) for source in dataset.sources.values()))
