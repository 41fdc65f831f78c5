"""A run's split assignment, encrypted with a key that only the complete dataset gives.

Shareable checkpoints and ONNX files store it instead of fingerprints. The key is a hash of every image's digest, so
the file cannot be used to test whether one image was in the data. Its length gives the image count only to within a
power of two, from `MIN_PADDED_COUNT` upwards.
"""

import base64
import hashlib
from collections.abc import Collection, Iterable, Mapping

import numpy as np
from numpy.typing import NDArray

MIN_PADDED_COUNT = 1024


def seal_split(digests: Iterable[bytes], trained: Collection[bytes], held_out: Collection[bytes]) -> dict[str, str]:
    """Encrypt which of `digests` are in `trained` and which are in `held_out`."""
    sorted_digests = sorted(set(digests))
    flags = np.zeros((max(MIN_PADDED_COUNT, 1 << len(sorted_digests).bit_length()), 2), bool)
    flags[: len(sorted_digests)] = np.reshape(
        [(digest in trained, digest in held_out) for digest in sorted_digests], (-1, 2)
    )
    return {
        "checksum": compute_checksum(sorted_digests),
        "validation_checksum": compute_checksum(held_out),
        "assignment": base64.b64encode(_apply_keystream(np.packbits(flags), sorted_digests).tobytes()).decode(),
    }


def unseal_split(sealed_split: Mapping[str, str], digests: Iterable[bytes]) -> tuple[set[bytes], set[bytes]] | None:
    """Return the trained and the held-out digests, or None unless `digests` are exactly those that were sealed."""
    sorted_digests = sorted(set(digests))
    if compute_checksum(sorted_digests) != sealed_split["checksum"]:
        return None
    encrypted = np.frombuffer(base64.b64decode(sealed_split["assignment"]), np.uint8)
    flags = np.unpackbits(_apply_keystream(encrypted, sorted_digests)).reshape(-1, 2)[: len(sorted_digests)]
    trained, held_out = (
        {digest for digest, flag in zip(sorted_digests, column, strict=True) if flag} for column in flags.T
    )
    return trained, held_out


def is_plausible_size(sealed_split: Mapping[str, str], image_count: int) -> bool:
    """Return whether a dataset of `image_count` files, some of them identical or unreadable, may be the sealed one."""
    padded_count = len(sealed_split["assignment"]) * 3  # base64 has 6 bits a character, and an image takes 2
    return image_count <= 2 * padded_count and (
        padded_count < 2 * MIN_PADDED_COUNT or image_count >= padded_count / 2.1
    )


def compute_checksum(digests: Iterable[bytes]) -> str:
    """Return a hash of the set of `digests`, which is independent of the keystream."""
    return hashlib.sha256(b"checksum" + b"".join(sorted(set(digests)))).hexdigest()


def _apply_keystream(content: NDArray[np.uint8], sorted_digests: list[bytes]) -> NDArray[np.uint8]:
    return content ^ np.frombuffer(
        hashlib.shake_256(b"keystream" + b"".join(sorted_digests)).digest(len(content)), np.uint8
    )
