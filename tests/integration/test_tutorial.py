"""The tutorial's commands, run verbatim."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from anchordet.checkpoints.format import Checkpoint

TUTORIAL = (Path(__file__).parents[2] / "docs/tutorial.md").read_text()


def test_the_tutorial_runs():
    pytest.importorskip("onnxscript")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    output = ""
    for language, code in re.findall(r"```(sh|python)\n(?!pip )(.*?)```", TUTORIAL, re.DOTALL):
        command = [sys.executable if language == "python" else "bash", "-c", code]
        process = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PATH": path})
        assert process.returncode == 0, process.stdout + process.stderr
        output += process.stdout
    first, second = (Checkpoint.load(f"runs/{name}/checkpoints/last.ckpt") for name in ("first", "second"))
    assert second.step > first.step  # since the new images joined in
    assert all(model["ap50"] > 0.8 for model in json.loads(Path("runs/both/metrics.json").read_text())["models"])
    assert re.search(r"\.jpg [1-9] circles", output)
    assert all(Path(file).exists() for file in re.findall(r"`((?:runs|new)/[^`]+)`", TUTORIAL))
