"""How the Trainer writes and reads checkpoint files."""

import io
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.plugins import TorchCheckpointIO

from anchordet.checkpoints.format import read_checkpoint
from anchordet.system.files import open_atomic


class CheckpointFiles(TorchCheckpointIO):
    """Writes atomically. On reading, it verifies the checksums and migrates older formats."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        torch.save(checkpoint, buffer := io.BytesIO())  # writing directly, a full disk would give an obscure error
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        with open_atomic(Path(path)) as file:
            file.write(buffer.getbuffer())

    def load_checkpoint(self, path: Any, *_: Any, **__: Any) -> dict[str, Any]:
        return read_checkpoint(Path(path))
