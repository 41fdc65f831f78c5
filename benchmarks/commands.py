"""Whole commands as subprocesses: the start-up time of `train`, and time and memory by dataset size."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.harness import run_command
from benchmarks.samples import write_split
from benchmarks.setting import Setting

# Exits at the start of the first training step.
_UNTIL_FIRST_STEP = """
import os
from anchordet.cli.main import main
from anchordet.training.module import DetectionModule
DetectionModule.training_step = lambda *_: os._exit(0)
main("train")
"""


def time_start_up(setting: Setting) -> None:
    for index in range(setting.config.rounds):
        keys = (f"data.root={setting.config.root}", f"trainer={setting.config.trainer}")
        start = time.perf_counter()
        command = [
            sys.executable,
            "-c",
            _UNTIL_FIRST_STEP,
            *keys,
            f"output_dir={setting.temporary_directory / f'start{index}'}",
        ]
        subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
        started = time.perf_counter()
        rejection = subprocess.run([sys.executable, "-m", "anchordet.train", *keys, "epoch=1"], capture_output=True)
        assert b"epochs" in rejection.stderr
        rejected = time.perf_counter()
        print(f"  first step after {started - start:.1f} s; a mistyped key rejected in {rejected - started:.2f} s")


def measure_scaling(setting: Setting) -> None:
    """For each of `sizes`, time one epoch of `train`, and the other commands on the same images."""
    trainer = f"trainer={setting.config.trainer}"
    for size in setting.config.sizes:
        with tempfile.TemporaryDirectory(dir=setting.temporary_directory) as temporary_directory:
            data = Path(temporary_directory, "data")
            ckpt = Path(temporary_directory, "train/checkpoints/last.ckpt")
            write_split(setting.dataset_index.read_records("train"), data / "train", size)
            write_split(setting.dataset_index.read_records("val"), data / "val", 20)
            for name, keys in {
                "check": [f"data.root={data}"],
                "train": [f"data.root={data}", "epochs=1", trainer, *setting.config.keys],
                "evaluate": [f"ckpt={ckpt}", "split=train", trainer],
                "predict": [f"ckpt={ckpt}", f"source={data / 'train'}", "draw=false", trainer],
            }.items():
                seconds, memory = run_command(f"anchordet.{name}", *keys, f"output_dir={temporary_directory}/{name}")
                print(f"  {name:<9}{size:>8,} images {seconds:7.1f} s {memory:5.2f} GB")
