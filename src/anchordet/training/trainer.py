"""Build the Trainer that a config describes, and run the training of one process."""

import re
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from inspect import signature
from math import ceil
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Checkpoint, ProgressBar, Timer
from lightning.pytorch.plugins import CheckpointIO
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from anchordet.checkpoints.inheritance import compose_training_config
from anchordet.config.builder import instantiate_config
from anchordet.config.composition import ConfigRequest, escape_interpolations
from anchordet.config.schema import RunConfig, TrainConfig
from anchordet.data.dataset import TrainingData
from anchordet.data.loading.datamodule import DetectionData
from anchordet.system.console import suppress_library_logs
from anchordet.system.devices import Hardware, restore_backend_flags
from anchordet.system.errors import UserError, make_choice_error
from anchordet.system.files import expand_path
from anchordet.system.launch import find_job_hardware
from anchordet.training.callbacks import LastCheckpoint, SaveOnInterrupt
from anchordet.training.checkpoint_io import CheckpointFiles
from anchordet.training.loggers import disable_telemetry, finish_wandb_run
from anchordet.training.module import DetectionModule
from anchordet.training.run import TrainingRun

TRAIN_TO_VALIDATION_RATIO = 10  # images, which keeps validation to about a twentieth of the time
AUXILIARY_PIXEL_COST = 6  # the time of one auxiliary backbone pixel, in training pixels
UNLIMITED_INTERVAL = 10**9  # batches between validations
CUSTOM_TRAINER_KEYS = {"cache_images", "compile", "workers"}


def create_run(request: ConfigRequest) -> tuple[TrainingRun, Hardware]:
    """Return the unresolved run that `request` describes, and its devices. `train` and `check` both start here."""
    config, source = compose_training_config(request)
    _check_trainer_keys(config)
    hardware = find_job_hardware(config.trainer.accelerator, config.trainer.devices, config.trainer.num_nodes)
    return TrainingRun(config, source), hardware


def _check_trainer_keys(config: TrainConfig) -> None:
    known_keys = {*signature(Trainer).parameters, *CUSTOM_TRAINER_KEYS}
    for key in config.trainer.model_dump().keys() - known_keys - {"_target_"}:
        raise make_choice_error("key", f"trainer.{key}", (f"trainer.{name}" for name in known_keys))
    if re.search("spawn|fork|notebook", str(getattr(config.trainer, "strategy", ""))):
        raise UserError("train starts its own processes, also in a notebook. Use devices= with trainer.strategy=ddp")
    monitors = [f"val/{name}" for name in ("map", "ap50", "ap50_95")]
    is_recall = config.model.proposals and config.model.monitor.startswith("val/recall_")
    if config.model.monitor not in monitors and not is_recall:
        raise make_choice_error("model.monitor", config.model.monitor, monitors)
    for key, argument in (("epochs", "max_steps"), ("minutes", "max_time")):
        if getattr(config, key) and getattr(config.trainer, argument, None) is not None:
            raise UserError(f"{key}= sets trainer.{argument}, so give only one of them. {key}=null removes it.")


def build_trainer(config: RunConfig, dataset: TrainingData, hardware: Hardware, output_directory: Path) -> Trainer:
    """Return the Trainer of `config`. The `trainer` keys override the defaults that are computed here."""
    arguments = escape_interpolations(config.trainer.model_dump(exclude=CUSTOM_TRAINER_KEYS), output_directory)
    arguments |= {"accelerator": hardware.kind, "num_nodes": hardware.nodes}
    arguments["devices"] = arguments["devices"] if isinstance(arguments["devices"], list) else hardware.devices
    arguments["precision"] = hardware.precision if arguments["precision"] == "auto" else arguments["precision"]
    components = instantiate_config(
        escape_interpolations({"callbacks": config.callbacks, "logger": config.logger}, output_directory)
    )
    extras = instantiate_config({name: arguments.pop(name, None) or [] for name in ("callbacks", "plugins")})
    callbacks, plugins = ([x] if not isinstance(x, list) else x for x in extras.values())

    callbacks += filter(None, components["callbacks"].values())
    callbacks = [Timer(timedelta(minutes=config.minutes)), *callbacks] if config.minutes else callbacks
    for switch, kinds in (("enable_checkpointing", Checkpoint | SaveOnInterrupt), ("enable_progress_bar", ProgressBar)):
        if not arguments.get(switch, not arguments.get("barebones")):
            callbacks = [callback for callback in callbacks if not isinstance(callback, kinds)]
    defaults: dict[str, Any] = _get_schedule_arguments(config, dataset, arguments) | {
        "default_root_dir": output_directory,
        "callbacks": callbacks,
        "plugins": plugins if any(isinstance(x, CheckpointIO) for x in plugins) else [*plugins, CheckpointFiles()],
        "num_sanity_val_steps": 0,
        "enable_model_summary": False,
    }
    if not arguments.get("barebones"):
        defaults |= {"logger": list(filter(None, components["logger"].values())) or False}
        defaults |= {"log_every_n_steps": 50 if hardware.is_gpu else 10}
    if hardware.is_gpu and not arguments.get("deterministic"):
        defaults["benchmark"] = True
    if hardware.world_size > 1:
        defaults["strategy"] = DDPStrategy(process_group_backend=hardware.backend, gradient_as_bucket_view=True)
    try:
        return instantiate_config(arguments | {"_partial_": True})(
            **{key: defaults[key] for key in defaults.keys() - arguments.keys()}
        )
    except (ValueError, TypeError) as error:
        raise UserError(f"Lightning refuses the trainer's settings: {error}") from error


def _get_schedule_arguments(config: RunConfig, dataset: TrainingData, arguments: dict[str, Any]) -> dict[str, Any]:
    """Return the Trainer's limits and validation interval."""
    train_count = len(dataset.train)
    validation_cost = len(dataset.val)  # in training samples
    batch_count = ceil(train_count / config.batch_size)
    keys = {"max_epochs": -1}
    if config.epochs:
        steps_per_batch = ceil(batch_count / arguments.get("accumulate_grad_batches", 1)) / batch_count
        keys["max_steps"] = max(1, round(config.epochs * (train_count / config.batch_size) * steps_per_batch))
    if arguments.keys() & {"val_check_interval", "check_val_every_n_epoch"}:
        return keys
    if config.crop_size:  # a whole image costs as much as many crops
        auxiliary_size = (config.context and config.context.image_size) or 0
        pixel_count = 2 * config.image_size**2 + AUXILIARY_PIXEL_COST * auxiliary_size**2
        validation_cost = ceil(validation_cost * pixel_count / config.crop_size**2)
    epoch_count = ceil(TRAIN_TO_VALIDATION_RATIO * validation_cost / train_count)
    # With cached features, one validation image costs as much as 20 trained ones.
    interval = UNLIMITED_INTERVAL if config.cache_features else batch_count * epoch_count
    return keys | {"check_val_every_n_epoch": None, "val_check_interval": interval}


def run_training(run: TrainingRun, dataset: TrainingData, hardware: Hardware, output_directory: Path) -> dict[str, Any]:
    """Train the resolved `run`, and return the validation scores of the final weights."""
    module = DetectionModule(run)
    data = DetectionData(dataset, workers=run.config.trainer.workers)
    with disable_telemetry(), finish_wandb_run(), _isolate_lightning():
        trainer = build_trainer(run.config, dataset, hardware, output_directory)
        trainer.fit(module, data, ckpt_path=run.config.resume and expand_path(run.config.resume))
        if module.scored_step != trainer.global_step and trainer.limit_val_batches:
            trainer.validate(module, data, verbose=False)
            for callback in (x for x in trainer.checkpoint_callbacks if isinstance(x, LastCheckpoint)):
                callback.save_last_checkpoint(trainer)  # with the threshold from this validation
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()  # only after success: after one process's error it can hang
    return module.scores


@contextmanager
def _isolate_lightning() -> Iterator[None]:
    """Suppress Lightning's hints about deliberate settings, and restore the global state that it changes."""
    sigint_handler = signal.getsignal(signal.SIGINT)
    try:
        with (
            suppress_library_logs("lightning.pytorch", "lightning.fabric", warning_module="lightning"),
            restore_backend_flags(),
        ):
            yield
    except MisconfigurationException as error:
        raise UserError(str(error)) from error
    except SystemExit as error:  # on Ctrl-C, Lightning would end a notebook's interpreter
        raise error.__context__ if isinstance(error.__context__, KeyboardInterrupt) else error from None
    finally:
        with suppress(ValueError, TypeError):  # only the main thread may set a handler
            signal.signal(signal.SIGINT, sigint_handler)
