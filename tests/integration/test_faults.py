import multiprocessing
import os
import random
import resource
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest
import torch

from anchordet import Detector, UserError, run
from anchordet.checkpoints.format import FORMAT_KEY, Checkpoint
from anchordet.system.files import write_json
from anchordet.training.module import DetectionModule
from tests.helpers import QUICK, load_weights

LAST = Path("run/checkpoints/last.ckpt")
EVERY_STEP = "callbacks.last.every_seconds=0"


def patch_step(monkeypatch, step, action):
    original = DetectionModule.training_step
    pending = [action]

    def training_step(self, batch):
        loss = original(self, batch)
        return pending.pop()(self, loss) if self.global_step + 1 == step and pending else loss

    monkeypatch.setattr(DetectionModule, "training_step", training_step)


@pytest.mark.parametrize(
    ("recipe", "step"),
    [
        *(("model=ssd7x7", step) for step in (1, 3, 4, 9)),
        *(("trainer.val_check_interval=2", step) for step in (2, 3, 5)),
        ("model=rpn", 3),
        ("experiment=laptop", 3),
        ("trainer.accumulate_grad_batches=2", 3),
        ("trainer.workers=1", 4),
    ],
)
def test_ctrl_c_saves_and_resuming_gives_the_same_weights(recipe, step, shapes, monkeypatch, build_once):
    keys = (*QUICK, recipe, f"data.root={shapes}", "epochs=3", "augment.full_at_epochs=4", "logger=none")
    reference = build_once(f"uninterrupted-{recipe}", lambda directory: run("train", *keys, output_dir=directory))
    uninterrupted = load_weights(reference["ckpt"])
    handler = signal.getsignal(signal.SIGINT)
    with monkeypatch.context() as patch:
        patch_step(patch, step, lambda _, loss: signal.raise_signal(signal.SIGINT) or loss)
        with pytest.raises(KeyboardInterrupt):
            run("train", *keys, output_dir="run")
    assert Checkpoint.load(LAST, allow_untrained=True).step == step
    assert signal.getsignal(signal.SIGINT) is handler
    assert run("train", resume=LAST)["output_dir"] == "run"
    assert all(torch.equal(value, uninterrupted[name]) for name, value in load_weights(LAST).items())
    assert torch.load(LAST, weights_only=True)["optimizer_states"][0]["state"]


def test_ctrl_c_in_a_validation_loses_no_step(shapes, monkeypatch):
    keys = (*QUICK, f"data.root={shapes}", "epochs=3", "trainer.check_val_every_n_epoch=1")
    uninterrupted, validate = load_weights(run("train", *keys)["ckpt"]), DetectionModule.validation_step
    with monkeypatch.context() as patch:
        patch.setattr(DetectionModule, "validation_step", lambda s, batch: signal.raise_signal(2) or validate(s, batch))
        with pytest.raises(KeyboardInterrupt):
            run("train", *keys, output_dir="run")
    assert Checkpoint.load(LAST).step == 3
    torch.testing.assert_close(load_weights(run("train", resume=LAST)["ckpt"]), uninterrupted, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("keys", "stop"),
    [
        ("trainer.workers=2", lambda job: os.killpg(job.pid, signal.SIGTERM)),  # as a scheduler does
        ("devices=2", lambda job: job.send_signal(signal.SIGINT)),  # as a notebook does
    ],
)
def test_a_stop_signal_saves_with_workers_and_with_two_processes(keys, stop, shapes):
    line = [sys.executable, "-m", "anchordet.train", *QUICK, f"data.root={shapes}", keys, "minutes=3", "output_dir=run"]
    listen = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a shell's background jobs ignore Ctrl-C
    with subprocess.Popen(line, preexec_fn=listen, start_new_session=True, stdout=subprocess.PIPE, text=True) as job:
        while not LAST.with_name("best.ckpt").exists():
            assert job.poll() is None
            time.sleep(0.1)
        stop(job)
        output = job.communicate(timeout=50)[0]
    assert job.returncode == 130
    assert f"Saved at step {Checkpoint.load(LAST).step}." in output


def test_a_save_waits_while_another_program_holds_the_file(monkeypatch):
    replace = os.replace
    refusals = [PermissionError()] * 2

    def replace_or_refuse(source, target):
        if refusals:
            raise refusals.pop()
        return replace(source, target)

    monkeypatch.setattr(os, "replace", replace_or_refuse)
    write_json(Path("a.json"), 1)
    assert (Path("a.json").read_text(), refusals) == ("1\n", [])


def test_a_failed_process_does_not_wait_for_the_others_to_leave(shapes, monkeypatch):
    calls = []

    def raise_error(*_, **__):
        monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
        raise RuntimeError("out of memory")

    monkeypatch.setattr("lightning.pytorch.Trainer.fit", raise_error)
    monkeypatch.setattr(torch.distributed, "destroy_process_group", lambda: calls.append(1))
    with pytest.raises(RuntimeError, match="out of memory"):
        run("train", *QUICK, f"data.root={shapes}", epochs=1)
    assert not calls


def test_an_untrained_checkpoint_only_resumes(shapes, monkeypatch):
    with monkeypatch.context() as patch:
        patch_step(patch, 1, lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            run("train", *QUICK, f"data.root={shapes}", epochs=1, output_dir="run")
    for name, keys in (("predict", {"ckpt": LAST, "source": shapes}), ("train", {"init_from": LAST})):
        with pytest.raises(UserError, match="saved before training began"):
            run(name, **keys)
    assert Checkpoint.load(run("train", resume=LAST)["ckpt"]).step == 3


def test_one_changed_byte_in_the_weights_is_noticed(trained):
    content = bytearray(Path(trained["ckpt"]).read_bytes())
    content[content.index(load_weights(trained["ckpt"])["head.scores.0.bias"].numpy().tobytes())] ^= 1
    Path("changed.ckpt").write_bytes(content)
    with pytest.raises(UserError, match="damaged"):
        Detector.load("changed.ckpt")


def run_training_in(directory, arguments):
    os.chdir(directory)
    run("train", *arguments)


def test_twenty_kills_all_leave_a_run_that_resumes(shapes, tmp_path):
    context, rng = multiprocessing.get_context("forkserver"), random.Random(0)
    context.set_forkserver_preload(
        ["anchordet.training.trainer", "anchordet.cli.jobs", "timm", "torch.utils.tensorboard"]
    )
    arguments, step = (
        (*QUICK, f"data.root={shapes}", "model=ssd7x7", "logger=none", "epochs=10000", EVERY_STEP, "output_dir=run"),
        0,
    )
    for _ in range(20):
        process = context.Process(target=run_training_in, args=(tmp_path, arguments))
        process.start()
        while not LAST.exists() or Checkpoint.load(LAST, allow_untrained=True).step == step:
            assert process.is_alive()
            time.sleep(0.25)
        time.sleep(rng.uniform(0, 0.1))
        process.kill()
        process.join()
        arguments, step = (f"resume={LAST}",), Checkpoint.load(LAST, allow_untrained=True).step
    assert run("train", resume=LAST, epochs=(step + 1) / 3)["images"] == 5


def test_a_full_disk_keeps_the_last_checkpoint(shapes, monkeypatch):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    patch_step(monkeypatch, 2, lambda _, loss: resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, limits[1])) or loss)
    try:
        with pytest.raises(UserError, match=r"Could not write .*last\.ckpt"):
            run("train", *QUICK, f"data.root={shapes}", epochs=1, output_dir="run")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(LAST.parent.iterdir()) == [LAST]
    assert Checkpoint.load(LAST, allow_untrained=True).step == 0


def test_a_loss_that_is_not_finite_names_its_files_and_is_not_saved(shapes, monkeypatch):
    patch_step(monkeypatch, 2, lambda _, loss: loss * torch.nan)
    with pytest.raises(UserError, match="finite at step 2") as error:
        run("train", *QUICK, EVERY_STEP, f"data.root={shapes}", epochs=1, output_dir="run")
    assert str(error.value).count(".xml") == 4
    assert Checkpoint.load(LAST, allow_untrained=True).step == 1
    assert all(value.isfinite().all() for value in load_weights(LAST).values())


class DirectoryCreator:
    def __reduce__(self):
        return os.mkdir, ("ran",)


TAMPERING = {  # by the refusal that each should meet
    "is damaged": lambda c: c.update(classes=DirectoryCreator()),
    "would run os.mkdir": lambda c: c["hyper_parameters"]["model"]["network"].update(
        neck={"_target_": "os.mkdir", "path": "ran"}
    ),
    "would run lightning": lambda c: c["hyper_parameters"]["backbone"].update(_target_="lightning.pytorch.Trainer"),
    "only plain values": lambda c: c["hyper_parameters"]["model"].update(name="${oc.env:HOME}"),
    "any timm model's name": lambda c: c["hyper_parameters"]["backbone"].update(name="local-dir:ran"),
    "newer anchordet": lambda c: c.update({FORMAT_KEY: 99}),
    "not an anchordet checkpoint": lambda c: c.pop(FORMAT_KEY),
}


@pytest.mark.parametrize("refusal", TAMPERING)
def test_a_checkpoint_cannot_name_code(refusal, trained):
    content = torch.load(trained["ckpt"], weights_only=True)
    TAMPERING[refusal](content)
    torch.save(content, "changed.ckpt")
    with pytest.raises(UserError, match=refusal):
        Detector.load("changed.ckpt")
    assert not Path("ran").exists()


@pytest.mark.parametrize("name", ["notes.ckpt", "notes.onnx"])
def test_a_file_that_is_no_checkpoint(name):
    Path(name).write_text("hello")
    with pytest.raises(UserError, match=f"{name} is not a"):
        Detector.load(name)
