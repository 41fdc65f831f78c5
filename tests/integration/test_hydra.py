"""Config groups, the Trainer's arguments, the user's own parts and files, and sweeps."""

import json
import logging
import os
import re
import signal
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from anchordet import Detector, UserError, run
from anchordet.checkpoints.format import Checkpoint
from anchordet.checkpoints.inheritance import compose_training_config
from anchordet.config import list_group_choices
from anchordet.config.composition import compose_request
from anchordet.config.overrides import quote_overrides
from tests.helpers import QUICK, TINY, load_weights, run_command, write_file

MANUAL = Path(__file__).parents[2] / "docs/code.md"
OWN_CONFIGS = "hydra.searchpath=[file://my_conf]"


@pytest.fixture
def train(shapes):
    return lambda *overrides, **keys: run("train", *QUICK, f"data.root={shapes}", *overrides, **keys)


def compose_requested(*overrides):
    return compose_training_config(compose_request("train", quote_overrides(list(overrides))))[0]


def get_step_count(result):
    return Checkpoint.load(result["ckpt"]).step


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ("trainer.max_steps=4", 4),
        ("+trainer.max_epochs=2", 6),
        ("epochs=2 trainer.accumulate_grad_batches=3", 2),
        ("trainer.max_epochs=2 trainer.limit_train_batches=1", 2),
        ("trainer.max_epochs=2 trainer.overfit_batches=2", 4),
        ("epochs=1 trainer.val_check_interval=2 trainer.num_sanity_val_steps=1", 3),
        ("epochs=1 trainer.check_val_every_n_epoch=5 trainer.deterministic=true", 3),
        ("epochs=1 trainer.detect_anomaly=true trainer.enable_progress_bar=false trainer.profiler=simple", 3),
    ],
)
def test_trainer_arguments_take_effect(keys, expected, train):
    result = train(*keys.split())
    assert (get_step_count(result), result["images"]) == (expected, 5)


@pytest.mark.parametrize("key", ["fast_dev_run=true", "enable_checkpointing=false", "barebones=true"])
def test_trainer_arguments_that_save_nothing(key, train):
    assert "ckpt" not in train(f"trainer.{key}", epochs=1, output_dir="run")
    assert not list(Path("run").rglob("*.ckpt"))


def test_the_trainers_clipping_overrides_the_configs(train):
    keys = ("optimiser.name=sgd", "optimiser.weight_decay=0", "epochs=0.7")
    still, clipped, free = (
        load_weights(train(*keys, key)["ckpt"])["head.scores.0.weight"]
        for key in ("optimiser.lr=0", "trainer.gradient_clip_val=1e-12", "trainer.gradient_clip_val=100")
    )
    assert (clipped - still).abs().max() < 1e-10 < (free - still).abs().max()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("trainer.max_step=3", "Did you mean 'trainer.max_steps'"),
        ("+nonsense=3", "Unknown key 'nonsense'"),
        ("+optimiser.momentum=3", "Unknown key 'optimiser.momentum'"),
        ("lr=0.01", "use optimiser.lr=0.01"),
        ("data=path/data.yaml", "data.root=path/data.yaml"),
        ("optimiser.drops=[150,190]", "optimiser.drops.*less than or equal to 1"),
        ("optimiser.drops=often", "optimiser.drops=often"),
        ("epochs=1 trainer.max_steps=3", "only one of them"),
        ("model=ssd7x7 cache_features=true frozen=1", "cannot go with frozen=1"),
        ("augment.crop=false", "rules out augment.crop=false"),
        ("trainer.strategy=ddp_spawn", "starts its own processes"),
        ("trainer.precision=bf16-true", "should be 'auto', '32-true'"),
        ("trainer.strategy=nonsense", "nonsense"),
        ("+callbacks.mine._target_=no.Such", "no.Such"),
    ],
)
def test_no_key_is_accepted_and_ignored(keys, message, train):
    with pytest.raises(UserError, match=message):
        train(*keys.split())


def test_early_stopping(train):
    frozen = ("optimiser.lr=0", "optimiser.backbone_lr=0", "train_batch_norm=false")
    assert (
        get_step_count(train("callbacks=early_stopping", "callbacks.early_stopping.patience=2", *frozen, epochs=20))
        == 9
    )


def test_mlflow_on_a_local_store(train, monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    result = train("logger=mlflow", epochs=1)
    with sqlite3.connect("mlflow.db") as store:
        metrics, params = (dict(store.execute(f"select key, value from {table}")) for table in ("metrics", "params"))
    assert metrics["val/map"] == pytest.approx(result["map"])
    assert params["model/name"] == "auto"
    assert len(list(Path().rglob("*-step-3.png"))) == 4
    assert b"mlflow.db" not in Path(result["ckpt"]).read_bytes()  # such an address may hold a password


def test_each_job_of_a_sweep_gets_its_own_wandb_run(shapes, monkeypatch, tmp_path):
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path))
    keys = ("logger=wandb", "logger.wandb.offline=true", "epochs=0.3", "seed=1,2", "output_dir=run")
    result = run_command("train", "-m", *QUICK, f"data.root={shapes}", *keys)
    assert result.returncode == 0, result.stderr
    for job in (0, 1):
        (log,) = Path(f"run/{job}/wandb").glob("offline-run-*/*.wandb")
        assert b"val/map" in log.read_bytes()


def test_telemetry_is_off_while_the_loggers_exist_and_the_environment_is_restored(train, monkeypatch):
    def record_environment(*_):
        environments.append(dict(os.environ))
        raise UserError("stopped")

    environments, names = [], ("MLFLOW_DISABLE_TELEMETRY", "WANDB_ERROR_REPORTING")
    for name in names:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("anchordet.training.trainer.build_trainer", record_environment)
    with pytest.raises(UserError, match="stopped"):
        train()
    assert [environments[0][name] for name in names] == ["true", "false"]
    assert os.environ.keys().isdisjoint(names)


@pytest.mark.parametrize(
    ("key", "expected"),
    [("model=auto", "val/ap50_95"), ("model=fpn", "val/map"), ("model.monitor=val/ap50", "val/ap50")],
)
def test_best_checkpoint_and_early_stopping_monitor_one_metric(key, expected):
    callbacks = compose_requested(key, "callbacks=early_stopping").callbacks
    assert callbacks["best"]["monitor"] == callbacks["early_stopping"]["monitor"] == expected


def test_an_unknown_monitor_is_refused(train):
    with pytest.raises(UserError, match="val/ap50_95"):
        train("model.monitor=ap50_95")


@pytest.mark.parametrize(
    "choice", [f"{g}={name}" for g in ("trainer", "callbacks", "logger") for name in list_group_choices(g)]
)
def test_every_choice_fits_the_schema(choice):
    config = compose_requested(choice)
    assert all("_target_" in part for part in (*config.callbacks.values(), *config.logger.values()))


def test_the_manuals_own_parts_train_and_need_trust_to_load(shapes, monkeypatch, tmp_path, capsys):
    for name, content in re.findall(r"`(my_\S+)`\n\n```\w+\n(.*?)```", MANUAL.read_text(), re.DOTALL):
        write_file(name, content)
    monkeypatch.syspath_prepend(tmp_path)
    keys = ("model=mine", "backbone=mine", "+callbacks.mine._target_=my_parts.PrintScore", "trainer=cpu", "epochs=1")
    ckpt = run("train", OWN_CONFIGS, f"data.root={shapes}", *keys)["ckpt"]
    assert re.search(r"(?s)My score: 0\.\d.*trust=my_parts", capsys.readouterr().out)

    keys = (OWN_CONFIGS, *QUICK, f"data.root={shapes}", "model=my_fpn")  # with a timm backbone by its name
    assert isinstance(
        Checkpoint.load(run("train", *keys, epochs=0.3)["ckpt"], "my_parts").build_network().head.scores[2],
        torch.nn.Conv2d,
    )

    del sys.modules["my_parts"]
    for attempt in (lambda: Detector.load(ckpt), lambda: run("train", resume=ckpt), lambda: run("export", ckpt=ckpt)):
        with pytest.raises(UserError, match="add trust=my_parts"):
            attempt()
    with pytest.raises(UserError, match="add trust=my_parts"):
        Detector.load(ckpt, trust=["my_par"])
    assert "my_parts" not in sys.modules
    assert run("evaluate", ckpt=ckpt, trust="my_parts")["images"] == 5
    assert Checkpoint.load(run("train", resume=ckpt, trust="my_parts", epochs=2)["ckpt"], "my_parts").step == 6


class Tower(torch.nn.Module):
    def __init__(self, levels, per_cell, prior, keep, **_):
        super().__init__()
        assert keep == 0.9
        self.scores = torch.nn.Sequential(torch.nn.Conv2d(128, 16, 1), torch.nn.Conv2d(16, len(prior), 1))
        self.offsets = torch.nn.Conv2d(128, 4, 1)

    def forward(self, maps):
        return self.scores(maps[0]).flatten(2).mT, self.offsets(maps[0]).flatten(2).mT


def test_an_own_head_fine_tunes_by_class_name_and_resumes_with_its_first_keys(train):
    head = (
        "model.network.head._target_=tests.integration.test_hydra.Tower",
        "+model.network.head.keep=0.9",
        "trust=tests.integration.test_hydra",
    )
    keys = ("model=fpn_lite", *head, "~model.network.head.dilations", "~callbacks.pictures")
    first = train(*keys, epochs=0.3)["ckpt"]
    assert Checkpoint.load(train(*keys, resume=first, epochs=0.7)["ckpt"], "tests.integration.test_hydra").step == 2
    still = ("optimiser.lr=0", "model.name=renamed", "data.classes=[triangle,circle]", "epochs=0.3")
    old, new = (
        Checkpoint.load(path, "tests.integration.test_hydra").weights
        for path in (first, train(*keys, *still, init_from=first)["ckpt"])
    )
    assert torch.equal(new["head.scores.0.weight"], old["head.scores.0.weight"])
    assert torch.equal(new["head.scores.1.weight"], old["head.scores.1.weight"][[2, 0]])


def test_a_run_that_failed_in_its_first_step_can_be_started_again(train, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(UserError, match=r"should be \(4, 36, 4\) and \(4, 36, 4\)"):
        patch.setattr("anchordet.models.ConvHead.forward", lambda *_: torch.zeros(2, 4, 4, 36))
        train("model=ssd7x7", epochs=0.3, output_dir="run")
    assert get_step_count(train("model=ssd7x7", epochs=0.3, output_dir="run")) == 1


def test_a_resumed_run_builds_no_callback_or_logger_that_a_untrusted_file_names(train):
    ckpt = train(epochs=0.3, output_dir="run")["ckpt"]
    write_file("run/config.yaml", "logger: {x: {_target_: os.mkdir, path: ran}}")
    with pytest.raises(UserError, match=r"would run os\.mkdir"):
        run("train", resume=ckpt)
    content = torch.load(ckpt, weights_only=True)
    content["hyper_parameters"]["callbacks"]["x"] = {"_target_": "os.mkdir", "path": "ran"}
    content["hyper_parameters"]["trust"] = ["os"]
    torch.save(content, ckpt)
    with pytest.raises(UserError, match=r"would run os\.mkdir"):
        run("train", resume=ckpt, logger="csv")
    assert not Path("ran").exists()


@pytest.fixture(scope="module")
def laptop(shapes, build_once):
    keys = ("experiment=laptop", "backbone.pretrained=false", "image_size=56", "epochs=0.3", "trainer=cpu")
    return build_once("laptop", lambda directory: run("train", f"data.root={shapes}", *keys, output_dir=directory))[
        "ckpt"
    ]


def test_what_the_user_sets_overrides_the_checkpoint_that_a_run_starts_from(laptop, shapes):
    config = compose_requested(f"init_from={laptop}", "model=fpn")
    assert (config.model.name, config.optimiser.backbone_lr, config.cache_features) == ("fpn", 1e-5, False)
    assert compose_requested(f"init_from={laptop}", "model=ssd7x7").model.name == "ssd7x7"
    assert compose_requested(f"init_from={laptop}", "model.network.neck.width=64").model.network["neck"]["width"] == 64
    tuned = Checkpoint.load(run("train", f"data.root={shapes}", init_from=laptop, frozen=1, epochs=0.3)["ckpt"]).config
    assert (tuned.frozen, tuned.cache_features, tuned.model.name, tuned.image_size) == (1, False, "fpn_lite", 56)


def test_an_experiments_backbone_is_not_silently_replaced(trained, shapes):
    with pytest.raises(UserError, match=r"has the backbone mobilenet.*, but this run asks for vit_small"):
        run("train", f"data.root={shapes}", init_from=trained["ckpt"], experiment="laptop")


def test_an_outside_experiment_overrides_our_choices_also_on_resume(shapes):
    text = "# @package _global_\ndefaults: [laptop, _self_]\nimage_size: 64\nepochs: {}\n"
    write_file("my_conf/experiment/mine.yaml", text.format(1))
    keys = (OWN_CONFIGS, "experiment=mine", *TINY[1:], "backbone=timm", "backbone.name=test_resnet")
    first = run("train", *keys, f"data.root={shapes}")
    assert Checkpoint.load(first["ckpt"]).config.image_size == 64
    write_file("my_conf/experiment/mine.yaml", text.format(2))
    assert get_step_count(run("train", *keys, resume=first["ckpt"])) == 6


def test_a_resumed_run_keeps_its_settings_unless_they_are_typed(train):
    keys = ("trainer.accumulate_grad_batches=3", "augment.colour=false", "seed=7", "logger=csv", "~callbacks.pictures")
    ckpt = train(*keys, epochs=1)["ckpt"]
    config = compose_requested(f"resume={ckpt}")
    assert (config.trainer.accumulate_grad_batches, config.augment.colour, config.seed) == (3, False, 7)
    assert (list(config.logger), "pictures" in config.callbacks) == (["csv"], False)
    config = compose_requested(
        f"resume={ckpt}", "augment.colour=true", "seed=0", "minutes=2", "trainer=auto", "devices=2"
    )
    assert (config.augment.colour, config.seed, config.epochs, config.minutes) == (True, 0, None, 2)
    assert (config.trainer.accelerator, config.trainer.devices, config.trainer.accumulate_grad_batches) == (
        "auto",
        2,
        3,
    )


def test_check_takes_an_experiment(shapes):
    summary = run("check", f"data.root={shapes}", "experiment=laptop", "backbone=test_resnet")
    assert summary["model"] == "fpn_lite"


def test_a_sweep_gets_a_directory_for_each_run_and_a_closing_table(shapes):
    result = run_command("train", "-m", *QUICK, f"data.root={shapes}", "epochs=0.3", "seed=0,1", "output_dir=X")
    assert result.returncode == 0, result.stderr
    assert [Checkpoint.load(f"X/{number}/checkpoints/last.ckpt").config.seed for number in (0, 1)] == [0, 1]
    scores = [json.loads(Path(f"X/{number}/metrics.json").read_text())["ap50_95"] for number in (0, 1)]
    rows = sorted(line.split() for line in result.stdout.splitlines()[-2:])
    assert rows == [[f"seed={number}", f"{scores[number]:.4f}", f"X/{number}"] for number in (0, 1)]


def test_an_optuna_sweep_finds_the_best_run(shapes):
    keys = ("search=optuna", "hydra.sweeper.n_trials=3", "model=fpn_lite", "+model.monitor=val/ap50", "epochs=3")
    result = run_command("train", "-m", *QUICK, f"data.root={shapes}", *keys)
    assert result.returncode == 0, result.stderr
    (sweep,) = Path("outputs").iterdir()
    scores = [json.loads(path.read_text())["ap50"] for path in sweep.glob("*/metrics.json")]
    assert len(set(scores)) == 3
    assert f"best_value: {max(scores)}" in (sweep / "optimization_results.yaml").read_text()


def test_run_inside_a_hydra_program(shapes):
    write_file("conf/config.yaml", "mine: 1")
    program = f"""
import argparse
from unittest import mock

import hydra
from hydra.core.hydra_config import HydraConfig
from anchordet import run

@hydra.main("conf", "config", version_base="1.3")
def main(cfg):
    print("images", run("train", *{QUICK}, "data.root={shapes}", epochs=0.3, devices=cfg.mine)["images"])
    print(hydra.compose("config").mine, HydraConfig.get().job.name)

if __name__ == "__main__":
    with mock.patch.object(argparse.ArgumentParser, "_check_help"):  # Python 3.14 rejects Hydra 1.3's help object
        main()
"""
    lines = subprocess.check_output(
        [sys.executable, write_file("program.py", program), "mine=2"], text=True
    ).splitlines()
    assert lines[-2:] == ["images 5", "1 program"]


def test_run_and_detector_leave_the_process_as_it_was(train, monkeypatch):
    def get_process_state():
        levels = [logging.getLogger(name).level for name in ("lightning", "lightning.pytorch", "torch.onnx")]
        handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
        flags = torch.backends.cudnn.benchmark, torch.are_deterministic_algorithms_enabled()
        return levels, handlers, flags, torch.get_rng_state().tolist()

    monkeypatch.setattr("anchordet.system.memory.ctypes", None)  # any retuning of the allocator would raise
    import anchordet.training.trainer  # noqa: F401  (importing Lightning sets its loggers' levels)

    before = get_process_state()
    ckpt = train("trainer.deterministic=true", epochs=0.3)["ckpt"]
    Detector.load(ckpt)
    assert get_process_state() == before
