"""Validate an untrusted checkpoint's config: Hydra calls any `_target_`, and resolves any `${...}`."""

from collections.abc import Collection, Iterator
from typing import Any

from anchordet.config.builder import BUILTIN_CLASSES
from anchordet.system.errors import UserError

_CALLBACKS = (
    "BestCheckpoint ConvergenceSummary FiniteGuard LastCheckpoint RunProgress SaveOnInterrupt ValidationImageLogger"
)
_LIGHTNING = "Trainer callbacks.EarlyStopping callbacks.LearningRateMonitor loggers.CSVLogger loggers.TensorBoardLogger"
TRUSTED_MODEL_TARGETS = set(BUILTIN_CLASSES)
TRUSTED_RUN_TARGETS = {  # also allowed in a run that is resumed
    *TRUSTED_MODEL_TARGETS,
    *(f"anchordet.training.callbacks.{name}" for name in _CALLBACKS.split()),
    *(f"lightning.pytorch.{name}" for name in _LIGHTNING.split()),
}


def find_untrusted_targets(node: Any, allowed: Collection[str] = TRUSTED_RUN_TARGETS) -> Iterator[str]:
    """Yield each `_target_` under `node` that is not in `allowed`."""
    if isinstance(node, dict):
        if "_target_" in node and str(node["_target_"]) not in allowed:
            yield str(node["_target_"])
        node = list(node.values())
    for item in node if isinstance(node, list) else ():
        yield from find_untrusted_targets(item, allowed)


def format_trust_argument(*components: Any) -> str:
    """Return the ` trust=...` argument that a command needs to load `components`, or an empty string."""
    packages = sorted({target.partition(".")[0] for target in find_untrusted_targets(list(components))})
    return f" trust={','.join(packages)}" if packages else ""


def check_trusted_targets(node: Any, allowed: Collection[str], trust: Collection[str], source: object) -> None:
    """`trust` holds the names of packages, modules or classes."""
    for target in find_untrusted_targets(node, allowed):
        if not any(f"{target}.".startswith(f"{name}.") for name in trust):
            raise UserError(
                f"{source} would run {target}, which is not part of anchordet. "
                f"If you trust the file and that code, add trust={target.partition('.')[0]}"
            )


def check_no_interpolation(node: Any) -> None:
    if isinstance(node, dict | list):
        for item in node.values() if isinstance(node, dict) else node:
            check_no_interpolation(item)
    elif not isinstance(node, str | int | float | None) or "${" in str(node):
        raise UserError(f"A checkpoint's config holds only plain values, not {node!r}.")
