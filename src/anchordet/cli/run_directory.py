"""Exclusive access to a training run's directory."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from anchordet.cli.output_directory import acquire_lock
from anchordet.system.console import is_first_process
from anchordet.system.errors import UserError
from anchordet.system.files import create_output_directory, expand_path, format_argument

LAST_CHECKPOINT_PATH = Path("checkpoints/last.ckpt")


@contextmanager
def lock_run_directory(requested_path: object, name: str, resume_from: str | None) -> Iterator[Path]:
    """Yield the locked run directory. Raise UserError if it holds another run's trained checkpoints.

    If `requested_path` is None and `resume_from` is a run's last checkpoint, that run's directory is reused.
    Otherwise `create_output_directory(requested_path, name)` provides it. Ranks above 0 get a temporary directory.
    """
    if not is_first_process():
        with tempfile.TemporaryDirectory() as temporary_directory:
            yield Path(temporary_directory)
        return
    resume_path = expand_path(resume_from or "")
    resumed_directory = resume_path.parent.parent if resume_path.parts[-2:] == LAST_CHECKPOINT_PATH.parts else None
    directory = create_output_directory(resumed_directory if requested_path is None else requested_path, name)
    (checkpoint_directory := directory / LAST_CHECKPOINT_PATH.parent).mkdir(exist_ok=True)
    with acquire_lock(directory / ".lock", f"Another run is using {directory}"):
        if not (resumed_directory and resumed_directory.samefile(directory)) and _has_trained_weights(
            checkpoint_directory
        ):
            raise UserError(
                f"{directory} holds another run's checkpoints. Choose another output_dir=, "
                f"or continue with {format_argument('resume', directory / LAST_CHECKPOINT_PATH)}"
            )
        for path in checkpoint_directory.glob(".*.partial"):  # from a process that was killed while it saved
            path.unlink()
        yield directory


def _has_trained_weights(checkpoint_directory: Path) -> bool:
    """Return False if every checkpoint is at step 0, as after a failure in the first step."""
    from anchordet.checkpoints.format import read_checkpoint

    try:
        return any(read_checkpoint(path)["global_step"] for path in checkpoint_directory.glob("*.ckpt"))
    except UserError:
        return True  # a foreign file is not overwritten either
