"""`anchordet train`. Slow imports are inside `run`, so that an invalid key is refused at once."""

from typing import Any

from omegaconf import OmegaConf

from anchordet.cli.main import main
from anchordet.cli.run_directory import LAST_CHECKPOINT_PATH, lock_run_directory
from anchordet.config.composition import ConfigRequest
from anchordet.config.schema import TrainConfig
from anchordet.system.console import is_first_process, log_info
from anchordet.system.files import format_argument, write_json


def run(request: ConfigRequest) -> dict[str, Any]:
    """Train, and return the final validation scores with `output_dir` and `ckpt`."""
    request.validate_config(TrainConfig)

    from anchordet.checkpoints.trust import format_trust_argument
    from anchordet.reports.console import print_run_summary, print_scores
    from anchordet.system.launch import launch_processes
    from anchordet.training.trainer import create_run, run_training

    training_run, hardware = create_run(request)
    requested = training_run.requested
    # The Trainer would do this in every process. Here it is done once, and before any directory is created.
    dataset = training_run.plan_data(requested.data, "fit", hardware).dataset
    config = training_run.config
    print_run_summary(config, hardware, dataset.train, requested)

    with lock_run_directory(config.output_dir, config.model.name, config.resume) as output_directory:
        log_info(f"Output: {output_directory}")
        OmegaConf.save(config.model_dump(exclude={"label_map"}), output_directory / "config.yaml")
        arguments = training_run, dataset, hardware, output_directory
        scores = launch_processes(run_training, arguments, hardware.devices, hardware.nodes)[0]
        if not is_first_process():
            return scores
        scores = scores and scores | {"monitor": config.model.monitor}
        write_json(output_directory / "metrics.json", scores)
    if scores:
        print_scores(scores)
    if not (checkpoint_path := output_directory / LAST_CHECKPOINT_PATH).exists():
        return scores | {"output_dir": str(output_directory)}
    keys = format_argument("ckpt", checkpoint_path) + format_trust_argument(config.model.network, config.backbone)
    log_info(f"To evaluate: python -m anchordet.evaluate {keys}")
    log_info(f"To predict: python -m anchordet.predict {keys} {format_argument('source', dataset.val[0].image)}")
    return scores | {"output_dir": str(output_directory), "ckpt": str(checkpoint_path)}


if __name__ == "__main__":
    main("train")
