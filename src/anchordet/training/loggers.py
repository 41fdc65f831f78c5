"""The lifetime of experiment trackers: one tracker run for each training run, and no telemetry."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

# Each library reads its variable when it is imported or started, and again for each event.
TELEMETRY_OPT_OUTS = {"MLFLOW_DISABLE_TELEMETRY": "true", "WANDB_ERROR_REPORTING": "false"}


@contextmanager
def disable_telemetry() -> Iterator[None]:
    """Set each variable of `TELEMETRY_OPT_OUTS` that the user has not set, and unset it on exit."""
    # Lightning's WandbLogger sets WANDB_MODE for offline=True, which would also apply to every later run.
    unset_names = [name for name in (*TELEMETRY_OPT_OUTS, "WANDB_MODE") if name not in os.environ]
    os.environ.update({name: value for name, value in TELEMETRY_OPT_OUTS.items() if name in unset_names})
    try:
        yield
    finally:
        for name in unset_names:
            os.environ.pop(name, None)


@contextmanager
def finish_wandb_run() -> Iterator[None]:
    """Finish a W&B run that starts inside this block. Lightning leaves it for the next logger to reuse."""
    outer_run = _get_wandb_run()
    exit_code = 1
    try:
        yield
        exit_code = 0
    finally:
        if (run := _get_wandb_run()) is not None and run is not outer_run:
            run.finish(exit_code)


def _get_wandb_run() -> Any:
    return getattr(sys.modules.get("wandb"), "run", None)
