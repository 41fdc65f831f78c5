"""Check a GPU machine with the GPU tests, a benchmark and a short real training. Prints a table, and keeps the logs."""

import argparse
import re
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import psutil

from anchordet.data.demo import get_demo_root
from anchordet.system.console import log_info, print_table
from anchordet.system.devices import find_hardware
from anchordet.system.errors import UserError
from anchordet.system.files import create_output_directory

TESTS = Path(__file__).parents[1] / "tests"


class Step(NamedTuple):
    name: str
    timeout_seconds: int  # their sum is under 10 minutes
    arguments: list[str]  # of `python -m`
    result_pattern: str  # matches the parts of the output that the table shows


def list_steps(root: Path, trainer: str, directory: Path) -> list[Step]:
    # Without a GPU, only the mock GPU can be tested.
    tests = (
        [f"{TESTS}/system/test_devices.py", "-k", "one_gpu"]
        if trainer == "cpu"
        else [f"{TESTS}/integration/test_gpu.py"]
    )
    benchmark = ["benchmarks", f"root={root}", f"trainer={trainer}", "only=[ceiling]", "rounds=1"]
    train = ["anchordet.train", f"data.root={root}", f"trainer={trainer}", "minutes=0.5"]
    score_pattern = r"(?m)^(?:mAP|AP50-95) [\d.]+"
    evaluate = ["anchordet.evaluate", f"ckpt={directory}/fpn/checkpoints/last.ckpt", f"trainer={trainer}"]
    return [
        Step("tests", 180, ["pytest", "-q", *tests], r"\d+ (?:passed|failed|skipped)"),
        Step("ssd7x7, img/s", 180, benchmark, r"(?:from files|on resident tensors|convolution ceiling) +\S+"),
        Step("train ssd7x7", 90, [*train, "model=ssd7x7", f"output_dir={directory}/ssd7x7"], score_pattern),
        Step("train fpn", 90, [*train, "model=fpn", "backbone=resnet18", f"output_dir={directory}/fpn"], score_pattern),
        Step("evaluate fpn", 45, [*evaluate, f"output_dir={directory}/evaluation"], score_pattern),
    ]


def run_step(step: Step, log: Path) -> tuple[str, str, str, str]:
    start = time.monotonic()
    with open(log, "wb") as file:
        process = subprocess.Popen([sys.executable, "-m", *step.arguments], stdout=file, stderr=file)
        try:
            outcome = "failed" if process.wait(step.timeout_seconds) else "ok"
        except subprocess.TimeoutExpired:
            outcome = "timed out"
            for child in [*psutil.Process(process.pid).children(recursive=True), process]:
                child.kill()
    figures = (" ".join(match.split()) for match in re.findall(step.result_pattern, log.read_text(errors="replace")))
    return step.name, outcome, f"{time.monotonic() - start:.0f}", ", ".join(figures)


def main() -> None:
    parser = argparse.ArgumentParser("scripts/gpu-check", description=__doc__)
    parser.add_argument("root", nargs="?", type=Path, help="a dataset with train and val splits; else the demo set")
    parser.add_argument("--trainer", default="gpu", choices=("gpu", "cpu"), help="cpu is a dry run without a GPU")
    parser.add_argument("--output-dir")
    options = parser.parse_args()
    hardware = find_hardware(options.trainer)
    directory = create_output_directory(options.output_dir, "gpu-check").resolve()
    log_info(f"On {hardware.kind}, in {hardware.precision}. Logs: {directory}")
    rows = []
    for number, step in enumerate(
        list_steps((options.root or get_demo_root()).resolve(), options.trainer, directory), 1
    ):
        log_info(f"{step.name} ...")
        rows.append(run_step(step, directory / f"step-{number}.log"))
    print_table(("step", "outcome", "seconds", "figures"), rows)
    sys.exit(any(row[1] != "ok" for row in rows))


if __name__ == "__main__":
    try:
        main()
    except UserError as error:
        sys.exit(f"Error: {error} --trainer cpu is a dry run without one.")
