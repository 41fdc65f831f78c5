"""Load the training and validation records that the `data.*` settings describe."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from anchordet.data import classes
from anchordet.data.demo import get_demo_root
from anchordet.data.discovery.dataset_index import DatasetIndex
from anchordet.data.download import download_archives
from anchordet.data.label_map import LabelMap
from anchordet.data.record import Problem, Record
from anchordet.data.settings import DataSettings
from anchordet.data.splits.file_status import collect_file_statuses
from anchordet.data.splits.fingerprints import Fingerprints, build_fingerprints
from anchordet.data.splits.format_1 import is_format_1, list_format_1_trained_duplicates
from anchordet.data.splits.hold_out import HOLD_OUT_DIVISOR
from anchordet.data.splits.splitting import make_split
from anchordet.data.text_files import normalise_class_name
from anchordet.system.console import format_count, log_info
from anchordet.system.errors import UserError, make_choice_error


@dataclass
class TrainingData:
    train: list[Record]
    val: list[Record]
    classes: list[str]
    settings: DataSettings = field(default_factory=DataSettings)  # with an absolute root
    fingerprints: Fingerprints = field(default_factory=dict)  # for the checkpoint
    has_pseudo_labels: bool = False  # whether `train` includes images that a teacher labelled
    label_map: LabelMap = field(default_factory=LabelMap)


def fetch_roots(settings: DataSettings) -> list[Path]:
    """Return the absolute roots. Without `settings.root`, download `settings.archives` or generate the demo set."""
    if settings.root is None:
        return [(download_archives(settings.archives) if settings.archives else get_demo_root()).resolve()]
    paths = [Path(root).expanduser() for root in settings.roots]
    # A symbolic link to a label file is not resolved: its images are relative to the link.
    return [path.parent.resolve() / path.name if path.is_file() else path.resolve() for path in paths]


def resolve_data_paths(settings: DataSettings) -> DataSettings:
    """Return `settings` with an absolute `root` and `unlabelled_dir`."""
    roots = [str(root) for root in fetch_roots(settings)]
    return replace(settings, root=roots[0] if len(roots) == 1 else roots, unlabelled_dir=_get_unlabelled_dir(settings))


def _get_unlabelled_dir(settings: DataSettings) -> str | None:
    return Path(settings.unlabelled_path).resolve().as_posix() if settings.unlabelled_path else None


def build_dataset_index(settings: DataSettings) -> DatasetIndex:
    """Discover the images, labels and splits under the roots of `settings`."""
    if settings.is_demo:
        log_info("Using the built-in demo set of synthetic shapes. Select your data with data.root=DIRECTORY")
    return DatasetIndex(
        fetch_roots(settings),
        settings.format,
        list(settings.years),
        settings.wrong_size,
        settings.unlabelled,
        _get_unlabelled_dir(settings),
        settings.box_format,
    )


def load_training_data(
    settings: DataSettings,
    known_classes: list[str] | None = None,
    fingerprints: Fingerprints | None = None,
) -> TrainingData:
    """Read, check and split a dataset, and log a summary.

    Args:
        settings: The `data.*` keys.
        known_classes: The classes of a run that is being resumed. The data must have no others.
        fingerprints: Those of the checkpoint that the run resumes or is initialised from.
    """
    dataset = build_dataset_index(settings)
    split = make_split(dataset, settings, fingerprints)
    check_problems(dataset, settings)
    log_info(f"Data: {dataset.root} ({dataset.format})")
    if split.is_held_out:
        log_info(f"No validation split, so about one image in {HOLD_OUT_DIVISOR} is held out, chosen by its content.")
    for line in collect_file_statuses(dataset, split).format_summary():
        log_info(line)

    records, names = select_classes(split.train + split.val, dataset, settings, known_classes or ())
    log_info(f"Classes ({len(names)}): {', '.join(names[:20])}{', ...' if len(names) > 20 else ''}")
    if known_classes and (new_names := sorted(set(names) - set(known_classes))):
        raise UserError(f"The data has classes that the run lacks: {', '.join(new_names)}. Use init_from=, not resume=")
    names = known_classes or names
    # The loss ignores a crowd region whatever its class, so one copy is enough. Metrics need one for each class.
    train = [classes.expand_ignored_regions(record, names[:1]) for record in records[: len(split.train)]]
    val = [classes.expand_ignored_regions(record, names) for record in records[len(split.train) :]]
    if not val and fingerprints and train:
        raise UserError(
            f"The source checkpoint trained on every image that could validate in {dataset.root}. "
            "Add new images, or select a split that it did not train on with data.val_split="
        )
    for split_name, split_records in (("training", train), ("validation", val)):
        if all(record.crowd.all() for record in split_records):
            raise UserError(
                f"There are no objects in the {format_count(len(split_records), f'{split_name} image')} of "
                f"{dataset.root}. Add images, or choose other splits with data.train_split= and data.val_split="
            )
    trained = split.train + (list_format_1_trained_duplicates(split.duplicates) if is_format_1(fingerprints) else [])
    unused = split.test + [duplicate for duplicate, _ in split.duplicates]
    fingerprints = build_fingerprints(trained, split.val, unused, split.fingerprints)
    return TrainingData(train, val, names, resolve_data_paths(settings), fingerprints, label_map=dataset.label_map)


def select_classes(
    records: list[Record], dataset: DatasetIndex, settings: DataSettings, known_classes: Collection[str] = ()
) -> tuple[list[Record], list[str]]:
    """Merge spelling variants of class names, then filter by `settings.classes`. Return the records and the classes.

    `known_classes` are a model's. With them, a selected class may be absent from `records`.
    """
    selected = list(dict.fromkeys(map(normalise_class_name, settings.selected_classes)))
    merges = classes.find_spelling_merges(records, {*dataset.declared_classes, *selected, *known_classes})
    for variant, name in merges.items():
        log_info(f"Merged the class '{variant}' into '{name}'. To keep both, list them in classes.txt.")
        cause = f"'{variant}' was merged into '{name}'"
        dataset.notes += [Problem(record.file, cause) for record in records if variant in record.names]
    records = [classes.rename_classes(record, merges) for record in records]
    present = dataset.label_map.sort_names(classes.collect_class_names(records))
    for name in selected:
        if name not in present and not known_classes:
            raise make_choice_error("class", name, present)
    if not selected:
        return records, present
    return [classes.filter_classes(record, set(selected)) for record in records], selected


def check_problems(dataset: DatasetIndex, settings: DataSettings) -> None:
    """Raise a `UserError` that lists `dataset.problems`, or only log them if `settings.skip_bad` is set."""
    if dataset.notes:
        log_info(f"{format_count(len(dataset.notes), 'annotation warning')}. Run `anchordet check` to list them.")
    if dataset.problems:
        listing = f"{format_count(len(dataset.problems), 'problem')} in the data:\n{format_problems(dataset.problems)}"
        if not settings.skip_bad:
            raise UserError(f"{listing}\nFix these, or skip their images with data.skip_bad=true")
        log_info(f"Skipping the images of {listing}")


def format_problems(problems: Sequence[Problem], max_count: int = 100) -> str:
    """Return an indented line for each of the first `max_count` `problems`, and the count of the others."""
    lines = [f"  {file}: {cause}" for file, cause in problems[:max_count]]
    if len(problems) > max_count:
        lines.append(f"  and {len(problems) - max_count:,} more; the report of `anchordet check` has them all.")
    return "\n".join(lines)
