"""The module and the data module in a plain Trainer, as a Lightning user writes it."""

import shutil
from pathlib import Path

import pytest
import torch
import yaml
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import EarlyStopping, LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from PIL import Image
from torch.utils.data import DataLoader
from torchvision.transforms.functional import pil_to_tensor

from anchordet import DetectionData, DetectionModule, Detector, UserError, run
from anchordet.data.batches import SourceBatch
from anchordet.training import callbacks
from tests.helpers import load_data, load_weights

SMALL = ("backbone=test_resnet", "backbone.pretrained=false", "image_size=64")
pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


def create_trainer(**arguments):
    return Trainer(**{"accelerator": "cpu", "logger": False, "enable_progress_bar": False} | arguments)


def test_the_readmes_example(shapes):
    best = ModelCheckpoint(monitor="val/map", mode="max")
    trainer = Trainer(accelerator="cpu", max_epochs=3, callbacks=[best, EarlyStopping("val/map", mode="max")])
    trainer.fit(DetectionModule("ssd7x7", *SMALL), DetectionData(shapes))
    assert trainer.global_step == 9

    prediction = Detector.load(best.best_model_path).predict(shapes / "JPEGImages/val_0000.jpg", 0)[0]
    circles = prediction[prediction.labels == "circle"]
    assert 0 < len(circles) == prediction.labels.count("circle") < len(prediction)
    assert circles.plot().size == (320, 240)
    assert circles.plot().tobytes() != Image.open(prediction.source).tobytes()
    sizes = [crop.size for crop in circles.crops()]
    assert abs(sizes - (circles.boxes[:, 2:] - circles.boxes[:, :2])).max() <= 2


def test_validate_test_and_predict_agree_with_the_commands(trained, shapes):
    shutil.copytree(shapes, "data")
    Path("data/ImageSets/Main/test.txt").write_text("val_0003\nval_0001\ntrain_0000\n")
    module, trainer = DetectionModule.load_from_checkpoint(trained["ckpt"]), create_trainer()
    assert trainer.validate(module, DetectionData(shapes))[0]["val/map"] == pytest.approx(trained["map"])
    scored = run("evaluate", "data.root=data", ckpt=trained["ckpt"], split="test")
    assert trainer.test(module, DetectionData("data"))[0]["test/map"] == pytest.approx(scored["map"])
    assert module.scores["images"] == 2  # without the image that it trained on

    prediction = [one for batch in trainer.predict(module, DetectionData(shapes)) for one in batch]
    expected = Detector.load(trained["ckpt"]).predict(sorted(shapes.glob("JPEGImages/val_*")))
    assert [one.labels for one in prediction] == [one.labels for one in expected]
    assert sum(map(len, prediction))


def test_logs_hyperparameters_and_a_real_scheduler(shapes):
    logger = CSVLogger("logs")
    trainer = create_trainer(max_epochs=10, logger=logger, log_every_n_steps=1, callbacks=[LearningRateMonitor("step")])
    trainer.fit(DetectionModule("fpn_lite", *SMALL, optimiser={"lr": 0.01}), DetectionData(shapes, batch_size=3))
    stored = yaml.safe_load(Path(logger.log_dir, "hparams.yaml").read_text())
    assert (stored["model"]["name"], stored["batch_size"], stored["optimiser"]["lr"]) == ("fpn_lite", 3, 0.01)
    header, *rows = (line.split(",") for line in Path(logger.log_dir, "metrics.csv").read_text().splitlines())
    assert {"train/loss", "train/box_loss", "train/gradient_norm", "val/map"} <= set(header)
    column = max(index for index, name in enumerate(header) if name.startswith("lr-"))
    learning_rates = [float(row[column]) for row in rows if row[column]]
    assert len(learning_rates) == 40
    assert max(learning_rates[0], learning_rates[-1]) < 0.02 * max(learning_rates) < max(learning_rates) <= 0.01


@pytest.mark.parametrize("recipe", ["model=auto", "model=ssd7x7", "cache_features=true"])
def test_ckpt_path_resumes_to_the_same_weights_from_every_step(recipe, shapes):
    def fit_model(directory, ckpt=None):
        every = ModelCheckpoint(directory, "{step}", every_n_train_steps=1, save_top_k=-1)
        module = DetectionModule("ssd7x7", recipe, *SMALL, "batch_size=4", "augment.full_at_epochs=0")
        create_trainer(max_epochs=2, callbacks=[every]).fit(module, DetectionData(shapes), ckpt_path=ckpt)
        return load_weights(f"{directory}/step=6.ckpt")

    uninterrupted = fit_model("whole")
    for step in range(1, 6):
        torch.testing.assert_close(fit_model(f"from{step}", f"whole/step={step}.ckpt"), uninterrupted, atol=0, rtol=0)


def test_the_trainers_own_time_limit_drives_the_schedule(shapes):
    module, trainer = (
        DetectionModule("ssd7x7", *SMALL),
        create_trainer(max_time={"seconds": 1}, enable_checkpointing=False),
    )
    trainer.fit(module, DetectionData(shapes))
    assert module.fraction_done > 0.5


def test_the_data_module_parses_in_setup_and_works_alone(shapes):
    data = DetectionData(shapes, batch_size=5)
    assert not hasattr(data, "plan")
    data.prepare_data()
    data.setup("fit")
    batches = list(data.train_dataloader())
    assert [type(batch) for batch in batches] == [SourceBatch] * 3
    assert {index for batch in batches for index in batch.indices} == set(range(12))


@pytest.mark.parametrize("key", ["epochs=3", "trainer.max_steps=3", "data.root=x", "logger=csv"])
def test_the_module_refuses_keys_that_it_would_ignore(key):
    with pytest.raises(UserError, match="pass it to the Trainer or to DetectionData"):
        DetectionModule("ssd7x7", key)


CLASSES = ["circle", "square", "triangle"]


def create_loader(records, **options):
    """Return a torchvision-style DataLoader of `records`."""
    samples = [
        (
            pil_to_tensor(Image.open(record.image)) / 255,
            {"boxes": torch.tensor(record.boxes), "labels": torch.tensor(list(map(CLASSES.index, record.names)))},
        )
        for record in records
    ]
    return DataLoader(samples, batch_size=4, collate_fn=lambda batch: tuple(zip(*batch, strict=True)), **options)


def test_a_plain_dataloader_trains_validates_and_saves_a_detector(shapes):
    dataset = load_data(shapes)
    module = DetectionModule("auto", image_size=160, classes=CLASSES)
    own_callbacks = [callbacks.FiniteGuard(), callbacks.RunProgress(), callbacks.ConvergenceSummary()]
    own_callbacks += [callbacks.ValidationImageLogger(), callbacks.LastCheckpoint("run")]
    trainer = Trainer(
        accelerator="cpu", logger=False, max_epochs=20, check_val_every_n_epoch=10, callbacks=own_callbacks
    )
    trainer.fit(module, create_loader(dataset.train, shuffle=True), create_loader(dataset.val))
    assert (trainer.global_step, module.scores["images"]) == (60, 5)
    assert module.scores["ap50"] > 0.7
    assert Detector.load("run/last.ckpt").classes == CLASSES
    scores = run("evaluate", f"data.root={shapes}", ckpt="run/last.ckpt", split="val")
    assert scores["ap50_95"] == pytest.approx(module.scores["ap50_95"], abs=0.01)


def test_a_plain_dataloader_validates_as_detection_data_does(trained, shapes):
    module = DetectionModule.load_from_checkpoint(trained["ckpt"])
    (scores,) = create_trainer().validate(module, create_loader(load_data(shapes).val), verbose=False)
    assert scores["val/ap50_95"] == pytest.approx(trained["ap50_95"], abs=1e-3)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({}, "name the labels"),
        ({"classes": CLASSES, "anchors": "fit"}, "omit anchors=fit"),
        ({"classes": "cat"}, "list"),
    ],
)
def test_a_plain_dataloader_needs_classes_and_no_dataset_option(keys, message, shapes):
    with pytest.raises(UserError, match=message):
        create_trainer(max_steps=1).fit(DetectionModule("ssd7x7", *SMALL, **keys), create_loader(load_data(shapes).val))
