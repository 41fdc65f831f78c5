"""Training throughput, in images per second."""

import itertools
import tempfile
import time

import torch
from lightning.fabric.utilities import move_data_to_device
from torch.nn import functional as F
from torch.optim.optimizer import register_optimizer_step_post_hook

from anchordet import run
from anchordet.system.memory import keep_freed_memory
from benchmarks import baselines
from benchmarks.baseline_training import BaselineTrainer
from benchmarks.harness import Round, create_timed_round
from benchmarks.setting import Setting, build_untrained_network

WARM_UP_STEPS = 2
SSD7X7_STEP_GFLOP = 92  # per image with all layers trained, counted as direct convolutions


def prepare_anchordet(model: str, setting: Setting, frozen: int | None = None) -> Round:
    """Run the `train` command, timed from the end of `WARM_UP_STEPS`, since the baseline is also warmed up."""
    keep_freed_memory()  # as the command does
    compiled = setting.compile and build_untrained_network(model, 1)[0].IS_SINGLE_GRAPH
    keys = {
        "model": model,
        "batch_size": setting.batch_size,
        "frozen": setting.frozen if frozen is None else frozen,
        "epochs": (WARM_UP_STEPS + setting.steps) * setting.batch_size / len(setting.records),
        "augment": {"full_at_epochs": 0, "flip": True},
        "trainer": {"accelerator": setting.config.trainer, "compile": compiled},
    }

    def run_round() -> float:
        step_end_times = []

        def record_time(*_: object) -> None:
            if setting.on_gpu and len(step_end_times) in (WARM_UP_STEPS - 1, WARM_UP_STEPS + setting.steps - 1):
                torch.cuda.synchronize()
            step_end_times.append(time.perf_counter())

        with (
            tempfile.TemporaryDirectory(dir=setting.temporary_directory) as directory,
            register_optimizer_step_post_hook(record_time),
        ):
            run("train", f"data.root={setting.sample_root}", **keys, output_dir=directory)
        return (
            (len(step_end_times) - WARM_UP_STEPS)
            * setting.batch_size
            / (step_end_times[-1] - step_end_times[WARM_UP_STEPS - 1])
        )

    return run_round


def prepare_baseline(model: str, optimised: bool, setting: Setting) -> Round:
    network, size = build_untrained_network(model, len(setting.classes), setting.frozen)
    network = baselines.build_baseline(model, network, size, len(setting.classes))
    trainer = BaselineTrainer(
        network, setting.records, setting.classes, setting.batch_size, size if optimised else None, setting
    )
    return create_timed_round(
        lambda: [trainer.run_step(1e-5) for _ in range(setting.steps)], setting.steps * setting.batch_size
    )


def prepare_resident_tensors(setting: Setting) -> Round:
    """ssd7x7's step with all layers trained, on one batch that is already on the device."""
    keep_freed_memory()
    torch.backends.cudnn.benchmark = True
    builder = setting.create_batch_builder(224)
    indices = list(range(setting.batch_size))
    network = build_untrained_network("ssd7x7", len(builder.class_ids))[0].to(setting.device)
    batch = builder.build_resized_batch(indices).pixels.permute(0, 3, 1, 2), builder.build_targets(indices)
    images, targets = move_data_to_device(batch, setting.device)
    optimiser = torch.optim.AdamW(network.parameters(), 1e-5, fused=True)
    compute_loss = torch.compile(lambda: network.compute_loss(images, targets), disable=not setting.compile)

    def run_step() -> None:
        with setting.use_mixed_precision():
            terms = compute_loss()
        optimiser.zero_grad()
        (terms["class_loss"] + terms["box_loss"]).backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 10, foreach=True)
        optimiser.step()

    return create_timed_round(lambda: [run_step() for _ in range(setting.steps)], setting.steps * len(indices))


def prepare_upper_bound(setting: Setting) -> Round:
    """The throughput of ssd7x7's step at the FLOP/s of the fastest of VGG16's 3 x 3 convolutions."""
    keep_freed_memory()
    torch.backends.cudnn.benchmark = True
    dtype = torch.float32 if setting.hardware.precision == "32-true" else torch.bfloat16

    def prepare_layer(channels: int, side: int) -> Round:
        x, weight = (
            torch.randn(shape).to(setting.device, dtype, memory_format=torch.channels_last)
            for shape in ((setting.batch_size, channels, side, side), (channels, channels, 3, 3))
        )
        image_count = setting.steps * 18 * channels * x.numel() / 1e9 / SSD7X7_STEP_GFLOP
        return create_timed_round(
            lambda: [F.conv2d(x, weight, padding=1).shape for _ in range(setting.steps)], image_count
        )

    layers = list(itertools.starmap(prepare_layer, ((64, 224), (128, 112), (256, 56), (512, 28), (512, 14))))
    return lambda: max(run_round() for run_round in layers)
