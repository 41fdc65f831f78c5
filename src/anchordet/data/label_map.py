"""Class ids: the dataset's declared ids (the label map), and the order of a model's outputs."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Self

from anchordet.data.record import ClassList
from anchordet.data.text_files import normalise_class_name

MAX_UNUSED_CLASSES = 100  # above this count, declared classes without objects get no model output
_INTERPOLATION, _ESCAPED_INTERPOLATION = "${", "_x0024_{"


@dataclass
class LabelMap:
    """The classes that a dataset declares. It is stored with the model, and pre-labels are written with its ids."""

    names: list[str] = field(default_factory=list)  # indexed by YOLO class id, so a name may repeat; see `get_names`
    coco_ids: dict[str, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # Lightning's loggers pass the stored config through OmegaConf, which would parse `${` in a name.
        self.names = [name.replace(_INTERPOLATION, _ESCAPED_INTERPOLATION) for name in self.names]

    def get_names(self) -> list[str]:
        """Return `names` without the escapes of the stored form."""
        return [name.replace(_ESCAPED_INTERPOLATION, _INTERPOLATION) for name in self.names]

    @classmethod
    def from_class_lists(cls, class_lists: Iterable[ClassList]) -> Self:
        """The first list keeps its ids. Each later list appends its new names."""
        names: list[str] = []
        coco_ids: dict[str, int] = {}
        for class_list in class_lists:
            declared = list(map(normalise_class_name, class_list.names))
            used_ids = set(coco_ids.values())
            known_names = set(names)
            names += [name for name in declared if name not in known_names]
            for name, coco_id in zip(declared, class_list.coco_ids, strict=False):
                if coco_id not in used_ids:
                    coco_ids.setdefault(name, coco_id)
        return cls(names, coco_ids)

    def sort_names(self, names: Iterable[str]) -> list[str]:
        """Return `names` in declared order, followed by the undeclared ones in alphabetical order."""
        remaining = set(names)
        declared = dict.fromkeys(self.get_names())
        return [name for name in declared if name in remaining] + sorted(remaining - declared.keys())

    def get_yolo_names(self, model_classes: Sequence[str]) -> list[str]:
        """Return the lines of `classes.txt`: the declared names, then the other `model_classes`."""
        declared = set(self._get_unique_names())
        return self.get_names() + [name for name in model_classes if name not in declared]

    def get_coco_ids(self, model_classes: Sequence[str]) -> dict[str, int]:
        """Return the declared category ids. Other `model_classes` are numbered after the largest of them, or from 1."""
        others = [name for name in dict.fromkeys(self.get_yolo_names(model_classes)) if name not in self.coco_ids]
        first_id = max(self.coco_ids.values(), default=0) + 1
        return self.coco_ids | {name: coco_id for coco_id, name in enumerate(others, first_id)}

    def get_model_classes(self, labelled: Sequence[str], source_classes: Sequence[str] = ()) -> list[str]:
        """Return the classes of a new model, indexed by class id. `labelled` are the classes that have objects.

        A declared class without objects keeps its output, so that later ids do not shift. Classes that are
        shared with `source_classes`, those of an `init_from` checkpoint, keep that checkpoint's ids.
        """
        classes = list(dict.fromkeys([*self._get_unique_names(), *labelled]))
        if len(classes) - len(labelled) > MAX_UNUSED_CLASSES:
            classes = list(labelled)
        if set(labelled).isdisjoint(source_classes):
            return classes
        last_shared_id = max(class_id for class_id, name in enumerate(source_classes) if name in classes)
        return list(dict.fromkeys([*source_classes[: last_shared_id + 1], *classes]))

    def _get_unique_names(self) -> list[str]:
        """Return `names`, with the class id appended to each repetition of a name."""
        first_ids: dict[str, int] = {}
        return [
            name if first_ids.setdefault(name, class_id) == class_id else f"{name} ({class_id})"
            for class_id, name in enumerate(self.get_names())
        ]
