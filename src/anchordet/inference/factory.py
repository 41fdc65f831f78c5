"""Load the `Detector` that a command's config names."""

from anchordet.config.schema import InferenceConfig
from anchordet.inference.detector import Detector


def load_detector(config: InferenceConfig, device: str) -> Detector:
    """Load `config.ckpt` on `device`, with the config's `image_size`, `trust` and `batch_size`."""
    detector = Detector.load(str(config.ckpt), device, config.image_size, config.trust)
    detector.batch_size = config.batch_size or detector.batch_size
    return detector
