"""Select the validation images of a dataset that has no validation split.

Shareable files of format 2 store no split, so their hold-out is reproduced here. The selection must not change.
"""

from collections.abc import Sequence

from anchordet.data.record import Record
from anchordet.data.splits.duplicate_groups import (
    DuplicateGroups,
    get_natural_sort_key,
    get_original_name,
    group_indices,
)
from anchordet.data.splits.fingerprints import HELD_OUT, NEW, TRAINED

HOLD_OUT_DIVISOR = 5  # one scene in this many is held out


def select_hold_out(
    records: Sequence[Record], indices: list[int], groups: DuplicateGroups, partitions: list[int], cut_backgrounds: bool
) -> set[int]:
    """Return the subset of `indices` to validate on. It depends on pixel digests, not on names or on other scenes.

    Args:
        records: The training pool.
        indices: The eligible indices into `records`.
        groups: The duplicate and scene ids of `records`.
        partitions: For each record, its partition in the source checkpoint, from `match_fingerprints`.
        cut_backgrounds: Whether to divide large scenes without objects between both splits. False for format 2.
    """
    image_count = len(indices)
    held_out = {index for index in indices if partitions[index] == HELD_OUT}
    unassigned_scenes = []

    def has_objects(scene: Sequence[int] | set[int]) -> bool:
        return any(records[index].names for index in scene)

    def hash_scene(scene: list[int]) -> int:
        return int.from_bytes(min(records[index].digest for index in scene))

    for scene in group_indices(indices, groups.scene_ids):
        known_partitions = {partitions[index] for index in scene} & {TRAINED, HELD_OUT}
        is_majority = len(scene) > image_count / 2 and (len(scene) > HOLD_OUT_DIVISOR or len(scene) == image_count)
        # A fixed camera's images without objects form one scene, and both splits need such negatives.
        is_background = len(scene) > max(image_count / 10, HOLD_OUT_DIVISOR) and not has_objects(scene)
        if known_partitions == {HELD_OUT}:
            held_out.update(index for index in scene if partitions[index] == NEW)
        elif not known_partitions and (is_majority or (is_background and cut_backgrounds)):
            held_out |= _select_scene_tail(records, scene, groups.duplicate_ids)
        elif not known_partitions:
            unassigned_scenes.append(scene)

    selected = held_out.union(*(scene for scene in unassigned_scenes if hash_scene(scene) % HOLD_OUT_DIVISOR == 0))
    max_count = image_count * 2 / 5
    is_size_acceptable = image_count / 20 <= len(selected) <= max_count or not {TRAINED, HELD_OUT}.isdisjoint(
        partitions
    )
    if has_objects(selected) and is_size_acceptable:
        return selected

    # With few scenes, the hash can select far too many or too few. They are then selected in rank order.
    needs_objects = cut_backgrounds and len(unassigned_scenes) > 1 and not has_objects(held_out)
    unassigned_scenes.sort(key=lambda s: (not has_objects(s), hash_scene(s) % HOLD_OUT_DIVISOR, hash_scene(s)))
    for rank, scene in enumerate(unassigned_scenes):
        fits = len(held_out) < image_count / HOLD_OUT_DIVISOR and len(held_out) + len(scene) <= max_count
        if not held_out or (needs_objects and rank == 0) or fits:
            held_out.update(scene)
    return held_out


def _select_scene_tail(records: Sequence[Record], scene: list[int], duplicate_ids: list[int]) -> set[int]:
    """Return the last fifth of `scene` by file name, keeping each image with its duplicates."""
    ordered = sorted(scene, key=lambda index: get_natural_sort_key(records[index]))
    frames = group_indices(ordered, duplicate_ids)
    if len(frames) < HOLD_OUT_DIVISOR:  # nearly static frames are nominated as duplicates of each other
        frames = group_indices(ordered, [get_original_name(record) or record.digest for record in records])
    return set().union(*frames[1:][-max(1, len(frames) // HOLD_OUT_DIVISOR) :])
