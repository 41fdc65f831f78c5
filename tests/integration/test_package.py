import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from tests.helpers import QUICK, write_file

PROJECT = Path(__file__).parents[2]


def test_the_wheel_from_the_sdist_runs_elsewhere(shapes, tmp_path):
    ignored = shutil.ignore_patterns(".*", "*.egg-info", "__pycache__", "build", "dist")
    for name in ("src", "conf"):
        shutil.copytree(PROJECT / name, f"project/{name}", ignore=ignored)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(PROJECT / name, "project")
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", "-o", "dist", "project"], check=True)
    shutil.unpack_archive(next(Path("dist").glob("*.whl")), "site", "zip")
    script = f"""
import anchordet, anchordet.conf
assert all(module.__file__.startswith({str(tmp_path / "site")!r}) for module in (anchordet, anchordet.conf))
ckpt = anchordet.run("train", *{QUICK}, "data.root={shapes}", epochs=0.3)["ckpt"]
anchordet.run("evaluate", ckpt=ckpt, output_dir="scored")
anchordet.run("predict", ckpt=ckpt, source="{shapes}", output_dir="predicted")
"""
    subprocess.run([sys.executable, "-c", script], env=os.environ | {"PYTHONPATH": str(tmp_path / "site")}, check=True)
    assert Path("scored/report.html").is_file()
    assert len(list(Path("predicted/drawn").iterdir())) == 17


def test_the_readmes_lightning_script_runs_with_data_workers(shapes):
    """The script has no `__main__` guard. A GPU gets workers by default, and here they are requested."""
    script = re.search(r"```python\n(.*?Trainer.*?)```", (PROJECT / "README.md").read_text(), re.DOTALL)[1]
    replacements = {
        '"ssd7x7"': '"ssd7x7", "backbone=test_resnet", "backbone.pretrained=false", image_size=64',
        '"my/photos"': f"{str(shapes)!r}, workers=1",
    }
    for original, replacement in replacements.items():
        assert original in script
        script = script.replace(original, replacement)
    Path("example.py").write_text(script)
    subprocess.run([sys.executable, "example.py"], check=True, timeout=300)
    assert [path.name for path in Path("lightning_logs").rglob("*.ckpt")] == ["epoch=2-step=9.ckpt"]


FAKE_UV = """#!/bin/sh
echo "$1" >> uv.log
if [ "$1" = venv ]; then mkdir -p .venv/bin && printf '#!/bin/sh\\necho 3.14\\n' > .venv/bin/python; fi
chmod +x .venv/bin/python
"""


def test_setup_replaces_a_stale_environment_and_keeps_a_current_one():
    write_file("clone/.python-version", "3.14\n")
    write_file("clone/pyproject.toml", "")
    write_file("clone/scripts/setup", (PROJECT / "scripts/setup").read_text())
    write_file("clone/.venv/bin/python", "#!/bin/sh\necho 3.11\n").chmod(0o755)
    leftover = write_file("clone/.venv/lib/python3.11/leftover", "")
    write_file("bin/uv", FAKE_UV).chmod(0o755)

    def run_setup(directory):
        log = write_file(f"{directory}/uv.log", "")
        environment = os.environ | {"PATH": f"{Path('bin').resolve()}:{os.environ['PATH']}"}
        subprocess.run(["bash", f"{directory}/scripts/setup"], env=environment, check=True)
        return log.read_text().split()

    assert run_setup("clone") == ["venv", "pip"]
    assert not leftover.exists()
    assert run_setup("clone") == []
    write_file("clone/pyproject.toml", "# changed")
    assert run_setup("clone") == ["pip"]
    assert run_setup(Path("clone").rename("moved")) == ["venv", "pip"]
