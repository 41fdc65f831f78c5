"""Run a command once from Python, or as Hydra jobs from a shell."""

import os
import sys
from argparse import ArgumentParser
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest.mock import patch

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from anchordet.cli import COMMANDS
from anchordet.config.composition import CONFIG_PACKAGE, ConfigRequest, compose_request, translate_hydra_errors
from anchordet.config.overrides import SWEEP_FLAGS, convert_to_overrides, quote_overrides
from anchordet.system.console import print_table
from anchordet.system.errors import UserError, make_choice_error
from anchordet.system.memory import keep_freed_memory

type _Job = tuple[list[str], dict[str, Any]]  # the overrides, and the result, which is empty after a failure


def run(command: str, *overrides: str, **keys: Any) -> dict[str, Any]:
    """Run `command` with the command line's arguments, as `key=value` strings or as keywords.

        result = run("train", "data.root=my/photos", experiment="laptop", minutes=5)
        run("evaluate", ckpt=result["ckpt"])

    Returns the command's results and its `output_dir`. Invalid input raises `UserError`.
    """
    if command not in COMMANDS:
        raise make_choice_error("command", command, COMMANDS)
    request = compose_request(command, quote_overrides([*overrides, *convert_to_overrides(keys)]))
    return import_module(f"anchordet.{command}").run(request)


def run_command_line(command: str, arguments: list[str]) -> None:
    """Run `command` under `hydra.main` with the shell's `arguments`. Exits with status 1 if `check` finds problems."""
    # argparse accepts no flag between positional arguments, so the sweep flag goes first.
    sys.argv[1:] = sorted(quote_overrides(arguments), key=lambda argument: argument not in SWEEP_FLAGS)
    is_output_dir_swept = any(argument.startswith("output_dir=") and "','" in argument for argument in sys.argv)
    jobs: list[_Job] = []

    @hydra.main(config_path=f"pkg://{CONFIG_PACKAGE}", config_name=command, version_base="1.3")
    def run_job(values: DictConfig) -> float | None:
        """Return the monitored metric, which a sweeper maximises."""
        keep_freed_memory()
        state = HydraConfig.get()
        is_sweep = state.mode == RunMode.MULTIRUN
        overrides = [*state.overrides.task, *(key for key in state.overrides.hydra if "hydra.searchpath" in key)]
        request = ConfigRequest(str(state.job.config_name), overrides, values, state.runtime.choices, in_job=True)
        if is_sweep and not (is_output_dir_swept or OmegaConf.is_interpolation(values, "output_dir")):
            overrides += quote_overrides(
                [f"output_dir={Path(values.output_dir or state.sweep.dir, str(state.job.num))}"]
            )
            request = compose_request(request.name, overrides, in_job=True)
        jobs.append((list(state.overrides.task), {}))
        try:
            jobs[-1][1].update(import_module(f"anchordet.{command}").run(request))
        except UserError as error:
            if is_sweep:
                raise  # Hydra continues with the remaining jobs
            sys.exit(f"Error: {error}")  # bypasses Hydra's handler, which prints every override
        return _get_monitored_score(jobs[-1][1])

    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra re-raises errors instead of printing them
    try:
        # Hydra 1.3 passes argparse a help object that is not a string, which Python 3.14 rejects.
        with translate_hydra_errors(command), patch.object(ArgumentParser, "_check_help", create=True):
            run_job()
    finally:
        if len(jobs) > 1:
            _print_sweep(jobs)
    if any(result.get("problems") for _, result in jobs):
        sys.exit(1)


def _get_monitored_score(result: dict[str, Any]) -> float | None:
    """Return the metric that `result["monitor"]` names, such as `val/ap50_95`. The default is mAP."""
    recalls = {f"recall_{count}": recall for count, recall in result.get("recall", {}).items()}
    return (result | recalls).get(result.get("monitor", "val/map").removeprefix("val/"))


def _print_sweep(jobs: list[_Job]) -> None:
    """Print the jobs by descending score, each with the overrides that differ between jobs."""
    common_overrides = set.intersection(*(set(overrides) for overrides, _ in jobs))
    monitors = {result["monitor"] for _, result in jobs if "monitor" in result}
    monitor = monitors.pop() if len(monitors) == 1 else "val/map"  # different metrics are not comparable
    scored_jobs = [(*job, _get_monitored_score(job[1] | {"monitor": monitor})) for job in jobs]
    rows = [
        (
            " ".join(override.lstrip("+") for override in overrides if override not in common_overrides),
            "-" if score is None else f"{score:.4f}",
            result.get("output_dir", "failed"),
        )
        for overrides, result, score in sorted(scored_jobs, key=lambda job: 1 if job[2] is None else -job[2])
    ]
    print_table(("keys", "mAP" if monitor == "val/map" else monitor, "output_dir"), rows)
