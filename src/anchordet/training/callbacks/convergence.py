"""Summarise the validation curve at the end of a run."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from lightning.pytorch import Callback, Trainer

from anchordet.data.loading.datamodule import get_data_plan
from anchordet.system.console import log_info

AP_TOLERANCE = 0.02  # a change of AP50-95 within the noise of a small validation split
REFERENCE_FRACTION = 0.8  # the last validation before this fraction of the run is compared with the final one
MIN_BOXES_PER_CLASS = 20
SHORT_RUN_EPOCHS = 100


class ConvergenceSummary(Callback):
    def __init__(self) -> None:
        self.curve: list[tuple[int, float]] = []  # each validation's step and AP50-95

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self.curve.append((trainer.global_step, pl_module.scores["ap50_95"]))

    def on_fit_end(self, trainer: Trainer, pl_module: Any) -> None:
        box_counts: Counter[str] = Counter()
        if plan := get_data_plan(trainer):  # classes with no object in any split are omitted
            box_counts.update({name: 0 for record in plan.val.records for name in record.names})
            box_counts.update(name for record in plan.train.records for name in record.names)
        epochs = pl_module.run.progress.count_epochs(trainer)
        for line in describe_convergence(self.curve, epochs, dict(sorted(box_counts.items()))):
            log_info(line)

    def state_dict(self) -> dict[str, Any]:
        return {"curve": self.curve}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.curve = list(state_dict["curve"])


def describe_convergence(curve: Sequence[tuple[int, float]], epochs: float, box_counts: Mapping[str, int]) -> list[str]:
    """Return advice from the (step, AP50-95) `curve`, the run's `epochs` and each class's training `box_counts`."""
    lines = []
    if early_scores := [score for step, score in curve if step <= REFERENCE_FRACTION * curve[-1][0]]:
        reference = early_scores[-1]
        best = max(score for _, score in curve)
        last = curve[-1][1]
        if last < best - AP_TOLERANCE:
            lines.append(f"Past its peak: AP50-95 fell from {best:.3f} to {last:.3f}. Add images, or train for less.")
        elif last > reference + AP_TOLERANCE:
            lines.append(f"Still improving: AP50-95 rose from {reference:.3f} to {last:.3f}. Try a longer run.")
        else:
            lines.append(f"Converged: AP50-95 stayed near {last:.3f}. More images should help more than more time.")
    elif epochs < SHORT_RUN_EPOCHS:
        lines.append(f"Probably still improving: only {epochs:.3g} epochs, and no earlier validation. Try more.")
    else:
        lines.append("No trend is known: it validated only at the end. trainer.val_check_interval= adds more.")
    if rare_classes := [f"{name} ({count})" for name, count in box_counts.items() if count < MIN_BOXES_PER_CLASS]:
        names = ", ".join(rare_classes[:10]) + ", ..." * (len(rare_classes) > 10)
        lines.append(f"Too few examples: {names}. Label at least {MIN_BOXES_PER_CLASS} boxes of each class.")
    return lines
