"""The baseline's input pipeline and plain training loop."""

from collections.abc import Sequence
from itertools import chain, repeat

import torch
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, RandomSampler
from torchvision import tv_tensors
from torchvision.transforms import v2

from anchordet.data.images.decoding import FILL_COLOUR
from anchordet.data.record import Record
from benchmarks.setting import Setting


class AugmentedDataset(Dataset):
    """The SSD preset of torchvision's reference scripts; with `size`, plus the resize that its models do."""

    def __init__(self, records: Sequence[Record], classes: list[str], size: int | None = None) -> None:
        self.records = records
        self.classes = classes
        self.transforms = v2.Compose(
            [
                v2.RandomPhotometricDistort(),
                v2.RandomZoomOut(fill={Image.Image: FILL_COLOUR, "others": 0}),
                v2.RandomIoUCrop(),
                v2.RandomHorizontalFlip(),
                *([v2.Resize((size, size))] if size else []),
                v2.ToImage(),
                v2.ToDtype(torch.float32, scale=True),
                v2.SanitizeBoundingBoxes(),
                v2.ToPureTensor(),
            ]
        )

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, index: int) -> tuple[Tensor, dict[str, Tensor]]:
        record = self.records[index]
        boxes = tv_tensors.BoundingBoxes(record.boxes.copy(), format="XYXY", canvas_size=(record.height, record.width))
        labels = torch.tensor([self.classes.index(name) + 1 for name in record.names], dtype=torch.long)
        return self.transforms(Image.open(record.image).convert("RGB"), {"boxes": boxes, "labels": labels})


class BaselineTrainer:
    """SGD, as in the reference scripts.

    A `size` selects the optimised variant: resizing in workers, channels-last, a fused step and native bfloat16.
    """

    def __init__(
        self,
        network: nn.Module,
        records: Sequence[Record],
        classes: list[str],
        batch_size: int,
        size: int | None,
        setting: Setting,
    ) -> None:
        torch.backends.cudnn.benchmark = optimised = size is not None
        self.optimised = optimised
        self.setting = setting
        self.network = network.to(
            setting.device, memory_format=torch.channels_last if optimised else torch.preserve_format
        )
        weights = [weight for weight in network.parameters() if weight.requires_grad]
        self.optimiser = torch.optim.SGD(weights, momentum=0.9, weight_decay=5e-4, fused=optimised or None)
        dataset = AugmentedDataset(records, classes, size)
        # On a CPU, prefetching across the short rounds would move the decoding out of the timed interval.
        sample_count = 10**8 if setting.on_gpu else setting.steps * batch_size
        loader = DataLoader(
            dataset,
            batch_size,
            sampler=RandomSampler(dataset, num_samples=sample_count),
            num_workers=setting.hardware.worker_count if optimised else 0,
            persistent_workers=optimised,
            collate_fn=list,
            pin_memory=optimised and setting.on_gpu,
        )
        self.batches = chain.from_iterable(repeat(loader))

    def run_step(self, learning_rate: float) -> None:
        batch = next(self.batches)
        device = self.setting.device
        images = [image.to(device, non_blocking=True) for image, _ in batch]
        targets = [{key: value.to(device, non_blocking=True) for key, value in target.items()} for _, target in batch]
        with self.setting.use_mixed_precision(self.optimised):
            loss = sum(self.network(images, targets).values())
        self.optimiser.param_groups[0]["lr"] = learning_rate
        self.optimiser.zero_grad()
        loss.backward()
        self.optimiser.step()
