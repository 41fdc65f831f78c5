"""These need a real GPU. `scripts/gpu-check` runs them."""

import pytest
import torch
from lightning.fabric.utilities import move_data_to_device
from lightning.pytorch import Callback

from anchordet import Detector, run
from anchordet.boxes.nms import apply_nms
from anchordet.config import list_group_choices
from anchordet.data.classes import collect_class_names
from anchordet.data.loading.batch_builder import CropBatchBuilder
from anchordet.data.transforms.device_renderer import ImageCache, render_cached_crops
from anchordet.data.transforms.resizing import Resize
from anchordet.system.devices import count_cuda_devices, find_device, find_hardware
from tests.helpers import QUICK, read_records, sample_boxes
from tests.training.weight_check import CHECK_SYNCHRONISATION

pytestmark = pytest.mark.skipif(not find_hardware().is_gpu, reason="needs a GPU")
needs_cuda = pytest.mark.skipif(not count_cuda_devices(), reason="needs a CUDA GPU")
ON_GPU = (*QUICK, "trainer=gpu", "trainer.precision=auto", "trainer.workers=1", "epochs=2")


class ForbidWaits(Callback):
    """In the third step. The first ones send constants to the device."""

    def on_train_batch_start(self, trainer, *_):
        torch.cuda.set_sync_debug_mode("error" if trainer.global_step == 2 else "default")

    def on_before_zero_grad(self, trainer, *_):
        assert (torch.cuda.get_sync_debug_mode() == 2) == (trainer.global_step == 2)

    def on_validation_start(self, *_, **__):
        torch.cuda.set_sync_debug_mode("default")

    on_exception = on_validation_start


@pytest.mark.parametrize(
    "recipe",
    [
        *(f"model={name}" for name in list_group_choices("model")),
        "experiment=laptop",
        *(pytest.param(key, marks=needs_cuda) for key in ("trainer.compile=true", "trainer.precision=16-mixed")),
    ],
)
def test_a_gpu_run_resumes_and_loads_on_a_cpu(recipe, shapes):
    ckpt = run("train", *ON_GPU, recipe, f"data.root={shapes}")["ckpt"]
    assert run("train", resume=ckpt, epochs=3)["images"] == 5
    assert len(Detector.load(ckpt, "cpu").predict(next(shapes.glob("JPEGImages/*")), 0)[0])


def test_gpu_and_cpu_score_alike(trained):
    gpu, cpu = (run("evaluate", ckpt=trained["ckpt"], split="train", trainer=name)["map"] for name in ("gpu", "cpu"))
    assert gpu == pytest.approx(cpu, abs=0.02)


def test_nms_equals_the_cpus():
    boxes, scores, gpu = sample_boxes(4, 2000), torch.rand(4, 2000, 3), find_device("gpu")
    actual = [x.cpu() for x in apply_nms(boxes.to(gpu), scores.to(gpu), 0.01, 0.45, 200)]
    torch.testing.assert_close(actual, list(apply_nms(boxes, scores, 0.01, 0.45, 200)))


@needs_cuda
@pytest.mark.parametrize("model", ["ssd7x7", "rpn", "ssd300", "fpn", "auto", "nano"])
def test_a_step_never_waits_for_the_device(model, shapes, monkeypatch):
    monkeypatch.setattr("anchordet.training.callbacks.progress.UPDATE_INTERVAL_SECONDS", 1e9)
    keys = (
        f"model={model}",
        "+callbacks.forbid._target_=tests.integration.test_gpu.ForbidWaits",
        "callbacks.last.every_seconds=1e6",
    )
    assert run("train", *ON_GPU, *keys, f"data.root={shapes}")["images"] == 5


@pytest.mark.skipif(count_cuda_devices() < 2, reason="needs two GPUs")
def test_two_gpus_synchronise_their_gradients(shapes):
    assert run("train", *ON_GPU, CHECK_SYNCHRONISATION, f"data.root={shapes}", devices=2)["images"] == 5


@needs_cuda
def test_crops_rendered_on_the_gpu_equal_the_cpus(shapes):
    records = read_records(shapes)
    class_ids = dict.fromkeys(collect_class_names(records), 0)
    options = {"crop_size": 96, "mosaic": 0.5}
    builder = CropBatchBuilder(records, class_ids, Resize(140, True), options, render_on_device=True)
    chunks = [builder.renderer.load_flat_pixels(list(range(len(records))))]
    crops = builder.build_training_batch(list(range(8)), [0]).crops
    expected, actual = (
        render_cached_crops(
            ImageCache.from_chunks(builder.renderer.get_cached_sizes(), chunks, device, 1),
            move_data_to_device(crops, device),
        )
        for device in (torch.device("cpu"), find_device("gpu"))
    )
    torch.testing.assert_close(actual.cpu(), expected, atol=0.1, rtol=0)
