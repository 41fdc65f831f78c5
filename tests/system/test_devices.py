"""Everything about GPUs that a CPU can show, most of it on a mock device."""

import os
import re
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch import Callback

from anchordet import UserError, run
from anchordet.boxes import nms
from anchordet.config import list_group_choices
from anchordet.system.devices import Hardware, find_hardware
from anchordet.system.launch import find_job_hardware, launch_processes
from tests.helpers import QUICK, find_free_ports, load_weights, sample_boxes
from tests.mock_gpu import get_gpu_index, mock_gpus

ON_GPU = (
    *QUICK,
    "trainer=gpu",
    "trainer.precision=auto",
    "trainer.workers=0",
    "trainer.benchmark=false",
    "logger=none",
)
RECIPES = [*(f"model={name}" for name in list_group_choices("model")), "experiment=laptop"]
# bfloat16 is emulated on most CPUs, which makes the full-size second stage slow.
SMALL_PARTS = {"model=faster_rcnn": ("model.network.roi_head.channels=8", "model.network.roi_head.hidden=16")}
RECORD_STEP = "+callbacks.watch._target_=tests.system.test_devices.StepRecorder"
recorded = {}


class StepRecorder(Callback):
    """Records the synchronisations from the start of the second step to the start of the third, and the devices."""

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if trainer.global_step == 1:
            recorded["gpu"].waits.clear()
        if trainer.global_step == 2:
            recorded["waits"] = dict(recorded["gpu"].waits)

    def on_train_end(self, trainer, module):
        recorded["optimiser"] = trainer.optimizers[0].defaults
        recorded["devices"] = {get_gpu_index(weight) for weight in module.parameters()}
        recorded["weights"] = torch.cat([weight.detach().cpu().flatten() for weight in module.parameters()])


@pytest.fixture(autouse=True)
def _no_timed_progress(monkeypatch):
    monkeypatch.setattr("anchordet.training.callbacks.progress.UPDATE_INTERVAL_SECONDS", 1e9)


@pytest.mark.parametrize(
    "fault",
    [
        lambda x: x + torch.arange(3),
        lambda x: x.numpy(),
        lambda x: torch.ones(3)[x.long()],
        lambda x: x + torch.ones(3, device="cuda:1"),
        lambda x: torch.rand(3, device=x.device, generator=torch.Generator()),
    ],
)
def test_the_mock_device_catches_planted_faults(fault):
    with mock_gpus(), pytest.raises((RuntimeError, TypeError)):
        fault(torch.ones(3).to("cuda"))


@pytest.mark.slow
@pytest.mark.parametrize("recipe", RECIPES)
def test_one_gpu_trains_without_waiting_then_scores_predicts_and_resumes(recipe, shapes):
    with mock_gpus() as recorded["gpu"]:
        ckpt = run(
            "train", *ON_GPU, recipe, *SMALL_PARTS.get(recipe, ()), RECORD_STEP, f"data.root={shapes}", epochs=1.4
        )["ckpt"]
        assert recorded["devices"] == {0}
        # The second stage learns from proposals, and their NMS waits for a whole batch, not for each image.
        assert {Path(location.partition(":")[0]).name for location in recorded["waits"]} <= {"nms.py"}
        assert sum(recorded["waits"].values()) <= (3 if recipe == "model=faster_rcnn" else 0)
        on_gpu = run("evaluate", ckpt=ckpt, trainer="gpu")
        assert run("predict", ckpt=ckpt, trainer="gpu", source=shapes, draw=False)["images"] == 17
        run("train", resume=ckpt, epochs=1.7, trust="tests.system.test_devices")
    assert on_gpu["images"] == run("evaluate", ckpt=ckpt, trainer="cpu")["images"] == 5


def train_on_two_gpus(root, ports):
    from anchordet.models import TimmBackbone
    from anchordet.training.callbacks import progress

    progress.UPDATE_INTERVAL_SECONDS, results, maps = 1e9, [], TimmBackbone.maps
    for recipe, port in zip(RECIPES, ports, strict=True):
        os.environ["MASTER_PORT"], inputs = str(port), set()
        TimmBackbone.maps = lambda self, x, inputs=inputs: inputs.add(get_gpu_index(x)) or maps(self, x)
        with mock_gpus(2) as recorded["gpu"]:
            images = run(
                "train",
                *ON_GPU,
                recipe,
                *SMALL_PARTS.get(recipe, ()),
                RECORD_STEP,
                f"data.root={root}",
                epochs=1.4,
                devices=2,
            )["images"]
        results.append((images, inputs - {None}, recorded["weights"].numpy().tobytes(), recorded["waits"]))
    return results


@pytest.mark.slow
def test_two_gpus_train_every_model_to_equal_weights(shapes):
    ranks = launch_processes(train_on_two_gpus, (shapes, find_free_ports(len(RECIPES))), 2)
    for recipe, first, second in zip(RECIPES, *ranks, strict=True):
        assert (first[:2], second[:2]) == ((5, {0}), (5, {1})), recipe  # cached features too stay on their own GPU
        assert first[2] == second[2], recipe
        # Between steps, Lightning waits to share SIGTERM and its checkpoint clock. Nothing waits inside a step.
        assert all("/site-packages/lightning/" in location or "nms.py" in location for location in first[3]), first[3]
        assert sum(count for location, count in first[3].items() if "/site-packages/lightning/" in location) <= 4, (
            first[3]
        )
    assert len(list(Path("outputs").iterdir())) == len(RECIPES)


@pytest.mark.slow
@pytest.mark.parametrize("optimiser", ["adamw", "muon", "sgd"])
def test_float16_cards_get_the_foreach_optimiser_and_learn(optimiser, shapes):
    keys = (*ON_GPU, f"data.root={shapes}", f"optimiser.name={optimiser}", "model=fpn_lite")
    with mock_gpus(bf16=False) as recorded["gpu"]:
        one, two = (load_weights(run("train", *keys, RECORD_STEP, epochs=epochs)["ckpt"]) for epochs in (0.3, 5))
    assert (recorded["optimiser"]["fused"], recorded["optimiser"]["foreach"]) == (None, None)
    assert not torch.equal(one["head.scores.weight"], two["head.scores.weight"])
    assert all(value.isfinite().all() for value in two.values())


@given(st.integers(0, 99), st.integers(1, 300), st.integers(1, 4), st.integers(1, 60), st.sampled_from([0, 0.5, 2]))
def test_nms_on_a_gpu_equals_nms_on_a_cpu(seed, anchors, classes, keep, threshold):
    torch.manual_seed(seed)
    boxes, scores = sample_boxes(3, anchors), torch.rand(3, anchors, classes)
    expected = nms.apply_nms(boxes, scores, threshold, 0.3, keep)
    with mock_gpus(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(nms, "GPU_GROUP_SIZE", 50)
        patch.setattr(nms, "GPU_ROUNDS", 2)
        actual = [x.cpu() for x in nms.apply_nms(boxes.cuda(), scores.cuda(), threshold, 0.3, keep)]
    torch.testing.assert_close(actual, list(expected))


def test_nms_waits_for_a_batch_not_for_each_image():
    with mock_gpus() as gpu:
        boxes, scores = sample_boxes(32, 400).cuda(), torch.rand(32, 400, 3).cuda()
        gpu.waits.clear()
        nms.apply_nms(boxes, scores, 0.01, 0.45, 100)
    assert 1 <= gpu.waits.total() <= 3


def test_an_old_driver_falls_back_to_the_cpu(monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 1)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr("torch.backends.mps.is_available", lambda: False)
    assert find_hardware("auto").kind == "cpu"
    with pytest.raises(UserError, match="there are 0"):
        find_hardware("gpu")


def test_a_mac_uses_its_gpu(monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr("torch.backends.mps.is_available", lambda: True)
    assert {find_hardware(name) for name in ("auto", "gpu", "mps")} == {Hardware("mps")}
    assert (Hardware("mps").precision, Hardware("mps").pins_memory) == ("32-true", False)


def test_without_nccl_gpus_talk_through_gloo(monkeypatch):
    monkeypatch.setattr("torch.distributed.is_nccl_available", lambda: False)
    assert Hardware("cuda", 2).backend == "gloo"


def test_srun_decides_the_processes(monkeypatch):
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "8")
    monkeypatch.setenv("SLURM_NNODES", "2")
    assert find_job_hardware("cpu", 1, 1) == Hardware("cpu", 4, 2)
    assert launch_processes(os.getpid, (), 4, 2) == [os.getpid()]


def test_one_module_names_the_kinds_of_gpu():
    source = Path(__file__).parents[2] / "src/anchordet"
    naming = [path.name for path in source.rglob("*.py") if re.search(r"""["'.](cuda|mps)\b""", path.read_text())]
    assert sorted(naming) == ["devices.py", "key_hints.py", "sessions.py"]  # torch, an error message, ONNX Runtime
