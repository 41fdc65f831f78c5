"""The images that a run trained on and held out, in the JSON form that models store under the key `history`.

An image's entry has a digest, which identifies it while it is unchanged, and a thumbnail, which nominates its
duplicates. File sizes and directories let `image_lookup` locate the file to verify them.

Version 1 has entries. Version 0, "unrecorded", has none. It may have a `sealed_split`, and its `hold_out_rule`
names the algorithm that reproduces the hold-out.
"""

import base64
import os
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anchordet.data.images.decoding import THUMBNAIL_SIDE
from anchordet.data.record import Record
from anchordet.data.splits.duplicate_groups import compute_mean_boxes, get_original_name, stack_thumbnails
from anchordet.data.splits.fingerprint_matching import match_duplicates
from anchordet.data.splits.format_1 import FORMAT_1_FINGERPRINTS
from anchordet.data.splits.image_lookup import Locations, get_file_size
from anchordet.data.splits.sealed_split import compute_checksum, is_plausible_size, seal_split, unseal_split
from anchordet.system.errors import UserError

Fingerprints = dict[str, Any]
NEW, TRAINED, HELD_OUT, UNUSED = range(4)
UNRECORDED: Fingerprints = {"version": 0}
BY_SCENES = "scenes"
BY_WHOLE_SCENES = "whole_scenes"  # format 2's hold-out rule, which does not cut background scenes

_PARTITION_KEYS = {TRAINED: "trained", HELD_OUT: "held_out", UNUSED: "unused"}
_THUMBNAIL_SIDE = 16
_FILE_SIZE_DTYPE = np.dtype([("digest", "<u8"), ("size", "<u4")])
_ENTRY_DTYPE = np.dtype(
    [
        ("digest", "<u8"),
        ("original", "<u4"),  # the CRC of the Roboflow name, or 0
        ("pixels", "<u4"),
        ("boxes", "u1"),
        ("mean_box", "u1", 4),
        ("thumbnail", "u1", (_THUMBNAIL_SIDE, _THUMBNAIL_SIDE)),
    ]
)


def is_unrecorded(fingerprints: Fingerprints | None) -> bool:
    """Return whether `fingerprints` belong to a model that stores no entries for its images."""
    return fingerprints is not None and fingerprints.get("version") == 0


def is_sealed(fingerprints: Fingerprints) -> bool:
    """Return whether `fingerprints` are a shareable file's, which `unseal_fingerprints` can restore."""
    return is_unrecorded(fingerprints) and "sealed_split" in fingerprints


def complete_fingerprints(fingerprints: Fingerprints | None, roots: Sequence[str]) -> Fingerprints:
    """Add the keys that older files omit. `roots` are the run's `data.root`.

    Format 1 files have roots and no fingerprints. Format 2's shareable checkpoints and ONNX files have neither.
    """
    if fingerprints and not is_unrecorded(fingerprints):
        return {"directories": list(roots)} | fingerprints
    return (FORMAT_1_FINGERPRINTS if roots else UNRECORDED | {"hold_out_rule": BY_WHOLE_SCENES}) | (fingerprints or {})


def build_fingerprints(
    train: Sequence[Record], val: Sequence[Record], unused: Sequence[Record] = (), inherited: Fingerprints | None = None
) -> Fingerprints:
    """Return the fingerprints of a run.

    Args:
        train: The training images.
        val: The validation images.
        unused: Test images and excluded duplicates. They are stored so that none is matched to a similar image.
        inherited: The source checkpoint's fingerprints, whose training images still count as trained on.
    """
    records = [*train, *val, *unused]
    trained = np.concatenate([_build_entries(train), _decode_entries(inherited, "trained")])
    trained = trained[np.sort(np.unique(trained["digest"], return_index=True)[1])]
    file_sizes = [(int.from_bytes(record.digest[:8]), get_file_size(record.image)) for record in records]
    directories = list({os.path.dirname(record.image) for record in records if record.image})
    return {
        "version": 1,
        "sealed_split": seal_split(
            (record.digest for record in records), _get_digests(trained), {record.digest for record in val}
        ),
        "trained": _encode_entries(trained),
        "held_out": _encode_entries(_build_entries(val)),
        "unused": _encode_entries(_build_entries(unused)),
    } | _encode_locations(
        _decode_locations(inherited or {}), Locations(directories, np.array(file_sizes, _FILE_SIZE_DTYPE))
    )


def add_trained_records(fingerprints: Fingerprints, records: Sequence[Record]) -> Fingerprints:
    """Return `fingerprints` with `records` among the training images. The sealed split stays unchanged."""
    extended = build_fingerprints(records, (), (), fingerprints)
    return fingerprints | {key: extended[key] for key in ("trained", "directories", "file_sizes")}


def merge_fingerprints(first: Fingerprints | None, second: Fingerprints | None) -> Fingerprints | None:
    """Return the union of two runs' fingerprints. An image that either trained on counts as trained on."""
    if not (recorded := [item for item in (first, second) if item and not is_unrecorded(item)]):
        return first or second
    entries = {
        key: np.concatenate([_decode_entries(item, key) for item in recorded]) for key in _PARTITION_KEYS.values()
    }
    for key in ("held_out", "unused"):
        entries[key] = entries[key][~np.isin(entries[key]["digest"], entries["trained"]["digest"])]
    encoded = {key: _encode_entries(partition) for key, partition in entries.items()}
    return {"version": 1} | encoded | _encode_locations(*map(_decode_locations, recorded))


def match_fingerprints(records: Sequence[Record], fingerprints: Fingerprints | None) -> NDArray[np.int64]:
    """Return each record's partition in the run: NEW, TRAINED, HELD_OUT or UNUSED."""
    return match_with_unverified(records, fingerprints)[0]


def match_with_unverified(
    records: Sequence[Record], fingerprints: Fingerprints | None
) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    """Return each record's partition, and a mask of the NEW ones that resemble a training image without a file."""
    parts = [_decode_entries(fingerprints, key) for key in _PARTITION_KEYS.values()]
    known = np.concatenate(parts)
    known_partitions = np.repeat(list(_PARTITION_KEYS), list(map(len, parts)))
    partitions = np.full(len(records), NEW)
    is_unverified = np.zeros(len(records), bool)
    if fingerprints is None or not len(known) or not records:
        return partitions, is_unverified
    entries = _build_entries(records)
    for partition in (UNUSED, HELD_OUT, TRAINED):
        partitions[np.isin(entries["digest"], known["digest"][known_partitions == partition])] = partition
    if len(indices := np.flatnonzero(partitions == NEW)):
        queries = [records[index] for index in indices.tolist()]
        locations = _decode_locations(fingerprints)
        matches, missing = match_duplicates(np.concatenate([known, entries[indices]]), queries, records, locations)
        partitions[indices[list(matches)]] = known_partitions[list(matches.values())]
        # Training images come first in `known`, so the first missing image is one if any is.
        is_unverified[indices[list(missing)]] = known_partitions[list(missing.values())] == TRAINED
    return partitions, is_unverified & (partitions == NEW)


def get_held_out_digests(fingerprints: Fingerprints) -> set[bytes]:
    return _get_digests(_decode_entries(fingerprints, "held_out"))


def seal_fingerprints(fingerprints: Fingerprints) -> Fingerprints:
    """Return `fingerprints` without entries or paths, for a shareable file."""
    if is_unrecorded(fingerprints):
        return fingerprints
    if "sealed_split" in fingerprints:
        return UNRECORDED | {"hold_out_rule": BY_SCENES, "sealed_split": fingerprints["sealed_split"]}
    trained, held_out, unused = (_get_digests(_decode_entries(fingerprints, key)) for key in _PARTITION_KEYS.values())
    sealed_split = seal_split(trained | held_out | unused, trained, held_out)
    return UNRECORDED | {"hold_out_rule": BY_WHOLE_SCENES, "sealed_split": sealed_split}


def unseal_fingerprints(fingerprints: Fingerprints | None, records: Sequence[Record]) -> Fingerprints | None:
    """Return the full fingerprints if `fingerprints` are sealed and `records` are exactly the run's images."""
    if not fingerprints or not is_sealed(fingerprints):
        return None
    with _translate_decoding_errors():
        digests = unseal_split(fingerprints["sealed_split"], (record.digest for record in records))
    if digests is None:
        return None
    train, val = ([record for record in records if record.digest in partition] for partition in digests)
    used_digests = digests[0] | digests[1]
    return build_fingerprints(train, val, [record for record in records if record.digest not in used_digests])


def can_unseal_fingerprints(fingerprints: Fingerprints, image_count: int) -> bool:
    """Return whether `image_count` images can be the dataset of the sealed `fingerprints`."""
    with _translate_decoding_errors():
        return is_plausible_size(fingerprints["sealed_split"], image_count)


def is_sealed_validation_split(fingerprints: Fingerprints, records: Sequence[Record]) -> bool:
    """Return whether `records` are exactly the validation images of the sealed split in `fingerprints`."""
    with _translate_decoding_errors():
        expected = fingerprints.get("sealed_split", {}).get("validation_checksum")
    return expected == compute_checksum(record.digest for record in records)


def _get_digests(entries: NDArray) -> set[bytes]:
    return {digest.to_bytes(8) for digest in entries["digest"].tolist()}


def _build_entries(records: Sequence[Record]) -> NDArray:
    entries = np.zeros(len(records), _ENTRY_DTYPE)
    entries["digest"] = [int.from_bytes(record.digest[:8]) for record in records]
    entries["original"] = [zlib.crc32((get_original_name(record) or "").encode(errors="replace")) for record in records]
    entries["pixels"] = [record.width * record.height for record in records]
    entries["boxes"] = [min(len(record.names), 255) for record in records]
    entries["mean_box"] = (compute_mean_boxes(records) * 255).round()
    factor = THUMBNAIL_SIDE // _THUMBNAIL_SIDE
    cells = stack_thumbnails(records).reshape(-1, _THUMBNAIL_SIDE, factor, _THUMBNAIL_SIDE, factor)
    entries["thumbnail"] = (cells.sum((2, 4), np.uint16) + factor**2 // 2) // factor**2
    return entries


def _encode_entries(entries: NDArray) -> str:
    return base64.b64encode(entries.tobytes()).decode()


def _decode_entries(fingerprints: Fingerprints | None, key: str) -> NDArray:
    if fingerprints is None or is_unrecorded(fingerprints):
        return np.zeros(0, _ENTRY_DTYPE)
    with _translate_decoding_errors():
        if fingerprints["version"] != 1:
            raise UserError("The model's training image fingerprints need a newer anchordet.")
        return np.frombuffer(base64.b64decode(fingerprints[key]), _ENTRY_DTYPE)


def _encode_locations(*locations: Locations) -> Fingerprints:
    """Return the stored form of the union of `locations`."""
    directories, file_sizes = zip(*locations, strict=True)
    return {
        "directories": sorted(set().union(*directories)),
        "file_sizes": _encode_entries(np.unique(np.concatenate(file_sizes))),
    }


def _decode_locations(fingerprints: Fingerprints) -> Locations:
    with _translate_decoding_errors():
        file_sizes = np.frombuffer(base64.b64decode(fingerprints.get("file_sizes", "")), _FILE_SIZE_DTYPE)
        return Locations(list(map(os.fspath, fingerprints.get("directories", []))), file_sizes)


@contextmanager
def _translate_decoding_errors() -> Iterator[None]:
    try:
        yield
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise UserError("The model's training image fingerprint data is damaged.") from error
