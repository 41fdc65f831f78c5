import json
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from anchordet import run
from tests.helpers import QUICK, find_free_ports


def test_two_processes_score_an_odd_split_as_one_does(trained, shapes):
    two = run("train", f"data.root={shapes}", init_from=trained["ckpt"], trainer="cpu", devices=2, minutes=0.01)
    assert len(list(Path("outputs").iterdir())) == 1
    assert two["images"] == 5
    assert two["map"] > 0
    for devices in (1, 2):
        assert run("evaluate", ckpt=two["ckpt"], trainer="cpu", devices=devices)["ap"] == pytest.approx(two["ap"])


def test_two_nodes_under_torchrun(trained, shapes):
    (port,) = find_free_ports(1)
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nnodes=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    job = [
        "-m",
        "anchordet.train",
        f"data.root={shapes}",
        f"init_from={trained['ckpt']}",
        "trainer=cpu",
        "trainer.num_nodes=2",
        "epochs=1",
    ]
    nodes = [subprocess.Popen([*torchrun, f"--node-rank={rank}", *job]) for rank in (0, 1)]
    try:
        assert [node.wait(200) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.terminate()
    (directory,) = Path("outputs").iterdir()
    scores = json.loads((directory / "metrics.json").read_text())
    assert run("evaluate", ckpt=directory / "checkpoints/last.ckpt", trainer="cpu")["ap"] == pytest.approx(scores["ap"])


def test_a_rank_that_dies_ends_the_job(shapes):
    line = [
        sys.executable,
        "-m",
        "anchordet.train",
        *QUICK,
        f"data.root={shapes}",
        "devices=2",
        "minutes=3",
        "output_dir=run",
    ]
    with subprocess.Popen(line, stderr=subprocess.PIPE, text=True) as job:
        while not Path("run/checkpoints/best.ckpt").exists():
            assert job.poll() is None
            time.sleep(0.2)
        ranks = [child for child in psutil.Process(job.pid).children() if "spawn_main" in " ".join(child.cmdline())]
        ranks[1].kill()
        errors = job.communicate(timeout=60)[1]
    assert job.returncode != 0
    assert "SIGKILL" in errors
    assert "Traceback" not in errors
    assert not ranks[0].is_running()
