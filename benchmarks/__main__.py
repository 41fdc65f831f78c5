"""python -m benchmarks root=VOCdevkit/VOC2007 [key=value ...]; the keys are in benchmarks/setting.py."""

import sys
import tempfile
from pathlib import Path

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from anchordet.system.errors import UserError, make_choice_error
from benchmarks.registry import MEASUREMENTS
from benchmarks.samples import SAMPLE_WRITERS
from benchmarks.setting import BenchmarkConfig, Setting


def main() -> None:
    config = OmegaConf.to_object(OmegaConf.merge(BenchmarkConfig, OmegaConf.from_cli()))
    for kind, names, known in (("measurement", config.only, MEASUREMENTS), ("photos", [config.photos], SAMPLE_WRITERS)):
        if unknown_names := [name for name in names if name not in known]:
            raise make_choice_error(kind, unknown_names[0], known)
    sys.stdout.reconfigure(line_buffering=True)
    with tempfile.TemporaryDirectory() as temporary_directory:
        setting = Setting(config, Path(temporary_directory))
        print("Columns: median throughput, its range, peak memory, and the first case's throughput over this one's.")
        for name in config.only or MEASUREMENTS:
            title, measure, required_key = MEASUREMENTS[name]
            print(f"\n{name}: {title}")
            if getattr(config, required_key):
                measure(setting)
            else:
                print(f"  skipped without {required_key}=")


if __name__ == "__main__":
    try:
        main()
    except (UserError, OmegaConfBaseException) as error:
        sys.exit(f"Error: {error}\n{__doc__}")
