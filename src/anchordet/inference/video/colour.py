"""Convert a decoded video frame to 8-bit RGB as a player shows it on an SDR display."""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFilter

# Code points of ITU-T H.273, for matrices, primaries and transfer functions.
BT709, UNSPECIFIED, BT2020, PQ, HLG = 1, 2, 9, 16, 18
HDR_REFERENCE_WHITE = 203  # cd/m^2 (ITU-R BT.2408)
KNEE = 0.6  # the fraction of reference white above which highlights are compressed
LUT_SIZE = 52  # a node at every fifth 8-bit level
BT2020_LUMINANCE = np.array([0.2627, 0.6780, 0.0593])
BT2020_TO_BT709 = np.array([[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]])


def convert_frame(frame: Any) -> Image.Image:
    """Convert `frame`, a PyAV VideoFrame. HDR is tone-mapped, and a wide gamut is clipped to BT.709."""
    is_hdr = frame.color_trc in (PQ, HLG)
    # The matrix that players assume for an untagged frame. With None, FFmpeg uses the tag, or else BT.601.
    default_matrix = BT2020 if is_hdr else BT709 if frame.width >= 1280 or frame.height > 576 else None
    image = frame.to_image(src_colorspace=default_matrix if frame.colorspace == UNSPECIFIED else None)
    is_wide_gamut = frame.color_primaries == BT2020 or (is_hdr and frame.color_primaries != BT709)
    return image.filter(_build_lut(frame.color_trc, is_wide_gamut)) if is_hdr or is_wide_gamut else image


@cache
def _build_lut(transfer: int, is_wide_gamut: bool) -> ImageFilter.Color3DLUT:
    """FFmpeg's own tone mapping takes seconds to initialise, and either darkens the frame or clips its highlights."""
    levels = np.linspace(0, 1, LUT_SIZE)
    signal = np.stack(np.meshgrid(levels, levels, levels, indexing="ij")[::-1], -1)  # red changes fastest
    light = _decode_pq(signal) if transfer == PQ else _decode_hlg(signal) if transfer == HLG else signal**2.2
    if is_wide_gamut:
        light = (light @ BT2020_TO_BT709.T).clip(0)
    if transfer in (PQ, HLG):
        peak = light.max(-1, keepdims=True).clip(KNEE)  # one gain for all channels keeps the hue
        light *= (1 - (1 - KNEE) ** 2 / (peak + 1 - 2 * KNEE)) / peak
    return ImageFilter.Color3DLUT(LUT_SIZE, (light.clip(0, 1) ** (1 / 2.2)).astype(np.float32))


def _decode_pq(signal: NDArray) -> NDArray:
    """Apply the EOTF of SMPTE ST 2084, in multiples of reference white."""
    power = signal ** (32 / 2523)
    ratio = (power - 107 / 128).clip(0) / (2413 / 128 - 2392 / 128 * power)
    return ratio ** (8192 / 1305) * 10_000 / HDR_REFERENCE_WHITE


def _decode_hlg(signal: NDArray) -> NDArray:
    """Apply the EOTF of ITU-R BT.2100 for a display of 1,000 cd/m^2, in multiples of reference white."""
    scene = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)
    return scene * (scene @ BT2020_LUMINANCE)[..., None] ** 0.2 * 1000 / HDR_REFERENCE_WHITE
