"""Choose the auxiliary backbone (`context`): which DINOv2, if any, and its input size."""

from collections.abc import Iterator, Sequence
from math import inf
from typing import NamedTuple

from anchordet.config.autoconfig.scale import measure_box_sizes
from anchordet.config.schema import AuxiliaryBackboneConfig
from anchordet.data.record import Record

PATCH_SIZE = 14  # pixels
MIN_PATCH_COUNT = 16  # along an image's side
MAX_PATCH_COUNT = 32
MAX_BUDGET_FRACTION = 0.3  # of the run's budget, for feature extraction
MAX_CACHE_BYTES = 1 << 31
MAX_CPU_FLOPS_PER_IMAGE = 100e9  # over 0.5 s on one core, which also adds to every prediction's latency


class TransformerSpec(NamedTuple):
    name: str
    width: int
    efficiency: float  # relative matrix multiplication throughput, which grows with `width`

    def estimate_flops(self, patch_count: int) -> float:
        """Return the cost of 12 blocks for an image with `patch_count` patches along a side."""
        return 12 * patch_count**2 * self.width * (24 * self.width + 4 * patch_count**2) / self.efficiency

    def fits_in_cache(self, patch_count: int, image_count: int) -> bool:
        """Return whether two blocks' float16 features of `image_count` images fit in `MAX_CACHE_BYTES`."""
        return image_count * patch_count**2 * self.width * 4 <= MAX_CACHE_BYTES


DINOV2_SMALL = TransformerSpec("vit_small_patch14_dinov2.lvd142m", 384, 1.0)
DINOV2_BASE = TransformerSpec("vit_base_patch14_dinov2.lvd142m", 768, 1.35)
# In descending order of accuracy: a transformer, and the number of patches that the median box spans.
CANDIDATES = ((DINOV2_BASE, 2.6), (DINOV2_BASE, 2), (DINOV2_SMALL, 2), (DINOV2_SMALL, 1.5))


def choose_auxiliary_backbone(
    requested: AuxiliaryBackboneConfig, records: Sequence[Record], flop_budget: float, is_gpu: bool, has_colour: bool
) -> AuxiliaryBackboneConfig | None:
    """Fill the nulls of `requested`, or return None if it names nothing and no transformer is worth its cost.

    Args:
        requested: The `context` section.
        records: The training records.
        flop_budget: The floating-point operations that one process has time for in the whole run.
        is_gpu: Whether the run uses GPUs.
        has_colour: Whether the images are in colour. DINOv2 does not improve accuracy on greyscale scans.
    """
    name = requested.backbone
    candidates = list(_list_feasible_candidates(records, flop_budget, is_gpu))
    if not (name or requested.image_size):
        if not (candidates and has_colour):
            return None
        name = candidates[0][0].name
    image_sizes = (PATCH_SIZE * patch_count for transformer, patch_count in candidates if transformer.name == name)
    image_size = requested.image_size or next(image_sizes, PATCH_SIZE * MIN_PATCH_COUNT)
    transformer = DINOV2_SMALL if name in (None, DINOV2_SMALL.name) else DINOV2_BASE
    should_cache = not is_gpu and transformer.fits_in_cache(image_size // PATCH_SIZE, len(records))
    cached = should_cache if requested.cached is None else requested.cached
    return AuxiliaryBackboneConfig(backbone=name or DINOV2_SMALL.name, image_size=image_size, cached=cached)


def get_minimum_budget(records: Sequence[Record], is_gpu: bool) -> float:
    """Return the lowest `flop_budget` that gets a transformer; inf if the boxes are too small for any."""
    candidates = _list_feasible_candidates(records, inf, is_gpu)
    flops = min((transformer.estimate_flops(patch_count) for transformer, patch_count in candidates), default=inf)
    return len(records) * flops / MAX_BUDGET_FRACTION


def _list_feasible_candidates(
    records: Sequence[Record], flop_budget: float, is_gpu: bool
) -> Iterator[tuple[TransformerSpec, int]]:
    median_side = measure_box_sizes(records).median
    for transformer, patches_per_box in CANDIDATES:
        patch_count = max(MIN_PATCH_COUNT, round(patches_per_box / median_side))
        flops = transformer.estimate_flops(patch_count)
        # Uncached features are computed for every crop, for which DINOV2_BASE is too slow on a CPU.
        is_fast_on_cpu = flops <= MAX_CPU_FLOPS_PER_IMAGE and (
            transformer is DINOV2_SMALL or transformer.fits_in_cache(patch_count, len(records))
        )
        is_affordable = len(records) * flops <= MAX_BUDGET_FRACTION * flop_budget and (is_gpu or is_fast_on_cpu)
        if patch_count <= MAX_PATCH_COUNT and is_affordable:
            yield transformer, patch_count
