"""Plain torchvision prediction: python -m benchmarks.baseline_predict MODEL DIRECTORY OUTPUT DEVICE"""

import json
import sys
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor, nn
from torchvision.transforms.v2.functional import pil_to_tensor


@torch.inference_mode()
def predict_image(model: nn.Module, path: str | Path, device: str) -> dict[str, Tensor]:
    (detections,) = model([pil_to_tensor(Image.open(path).convert("RGB")).to(device) / 255])
    return {key: value.cpu() for key, value in detections.items()}


def main(model_path: str, directory: str, output: str, device: str) -> None:
    model = torch.load(model_path, weights_only=False).to(device)
    entries = []
    for path in (path for path in Path(directory).iterdir() if path.suffix != ".xml"):
        detections = predict_image(model, path, device)
        entries.append({key: value[detections["scores"] > 0.5].tolist() for key, value in detections.items()})
    Path(output).write_text(json.dumps(entries))


if __name__ == "__main__":
    main(*sys.argv[1:])
