import io
import subprocess
import sys
from pathlib import Path

import pytest

from anchordet import UserError, run
from anchordet.cli import COMMANDS
from anchordet.config import list_group_choices
from tests.helpers import QUICK, run_command, write_pair


def test_a_sweep_over_paths_that_need_quoting(shapes, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("数据 (1)", "2007"):
        Path(name).symlink_to(shapes)
    result = run_command("train", "-m", *QUICK, "epochs=0.3", "data.root=~/数据 (1),2007", "seed=1,2")
    assert result.returncode == 0, result.stderr
    assert len(list(Path("outputs").glob("sweep-*/*/checkpoints/last.ckpt"))) == 4


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("epoch=3", "Did you mean 'epochs'"),
        ("data.rot=x", "Did you mean 'data.root'"),
        ("model=sdd7x7", "Choices: " + ", ".join(list_group_choices("model"))),
        ("epochs=many", "epochs=many: it should be a valid number"),
        ("batch_size=0", "batch_size=0: it should be greater than or equal to 1"),
        ("data.root=", "is empty"),
        ("epochs", "key=value"),
    ],
)
def test_invalid_arguments_are_rejected_before_torch_loads(argument, message, monkeypatch):
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    result = run_command("train", argument)
    assert result.returncode == 1
    assert message in result.stderr
    assert "Traceback" not in result.stderr
    assert "torch" not in result.stderr


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["data.val_split=vall"], "Choices: all, train, val"),
        (["backbone=vg16"], "vgg16"),
        (["data=my/data.yaml"], "type data.root=my/data.yaml"),
        (["trainer=gpu", "devices=64"], "needs 64 CUDA GPU"),
        (["data.train_split=val"], "no objects in the 0 training images"),
        (["model.network.criterion.box_loss.kind=l3"], "Choices: l1, smooth_l1, squared"),
    ],
)
def test_invalid_arguments_that_need_the_data_or_the_hardware(overrides, message, shapes):
    with pytest.raises(UserError, match=message):
        run("train", "model=ssd7x7", "backbone.pretrained=false", f"data.root={shapes}", *overrides)
    assert not Path("outputs").exists()


@pytest.mark.parametrize("name", ["evaluate", "predict"])
def test_a_key_that_only_training_reads_is_rejected(name):
    with pytest.raises(UserError, match=r"Unknown key 'trainer\.precision'"):
        run(name, "trainer.precision=16-mixed", ckpt="model.ckpt")


def test_help_lists_commands_and_choices_without_heavy_imports():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "anchordet", "--help"], capture_output=True, text=True
    )
    assert all(
        word in result.stdout for word in [*COMMANDS, *list_group_choices("model"), *list_group_choices("experiment")]
    )
    assert "torch" not in result.stderr


@pytest.mark.parametrize(
    ("module", "arguments", "extra"),
    [("onnxruntime", ["export"], "onnx"), ("faster_coco_eval", ["evaluate", "protocol=coco"], "coco")],
)
def test_a_missing_extra_is_named(module, arguments, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(UserError, match=rf"pip install '\.\[{extra}\]'"):
        run(*arguments, ckpt="model.ckpt")


@pytest.mark.parametrize("encoding", ["ascii", "cp1252"])
def test_a_console_that_lacks_a_class_name_shows_it_escaped(encoding, monkeypatch):
    for split in ("train", "val"):
        write_pair(f"данные/{split}", "a", ("猫", 11, 21, 30, 40))
    monkeypatch.setattr(sys, "stdout", stdout := io.TextIOWrapper(io.BytesIO(), encoding, write_through=True))
    run("train", *QUICK, "data.root=данные", "epochs=1")
    assert stdout.buffer.getvalue().count(rb"\u732b") == 3  # in the list of classes, the scores and the verdict
