import json
import shutil
from pathlib import Path

import pytest
import timm
import torch
from lightning.pytorch import Trainer
from PIL import Image

from anchordet import DetectionData, DetectionModule, Detector, UserError, run
from anchordet.boxes import Level
from anchordet.checkpoints.format import Checkpoint
from anchordet.config import list_group_choices
from anchordet.config.autoconfig.scale import collect_object_boxes
from anchordet.models import SingleStage, TimmBackbone
from anchordet.training.optimisers import Muon
from tests.helpers import QUICK, TINY, compose_config, load_data, load_weights, make_voc_xml, write_file


def train_ssd(root, *overrides, **keys):
    return run("train", "model=ssd7x7", *QUICK, f"data.root={root}", "logger=none", *overrides, **keys)


RECIPES = [f"model={name}" for name in list_group_choices("model")] + [
    f"experiment={name}" for name in list_group_choices("experiment")
]


@pytest.mark.parametrize("choice", RECIPES)
def test_every_recipe_steps_saves_and_loads(choice, shapes):
    # Each model and experiment=laptop use their own backbone. The other experiments reuse those models.
    is_overlay = choice.startswith("experiment=") and choice != "experiment=laptop"
    overrides = ["logger=none", *["backbone=test_resnet"] * is_overlay]
    if compose_config(choice).distillation:
        overrides += ["distillation.backbone=test_vit", "+distillation.pretrained=false"]
    keys = ("data=folder", f"data.root={shapes}", "trainer=cpu", "backbone.pretrained=false", "image_size=48")
    result = run("train", choice, *keys, *overrides, batch_size=2, epochs=0.2)
    directory = Path(result["output_dir"])
    assert json.loads((directory / "metrics.json").read_text())["images"] == 5
    assert Checkpoint.load(directory / "checkpoints/last.ckpt").step == 1
    (prediction,) = Detector.load(directory / "checkpoints/best.ckpt").predict(next(shapes.glob("JPEGImages/*")), 0)
    assert len(prediction.scores)
    shutil.rmtree(directory)


def test_a_run_learns_and_logs(trained):
    directory = Path(trained["output_dir"])
    assert run("evaluate", ckpt=trained["ckpt"], split="train")["map"] > 0.6
    header = next(directory.glob("logs/csv/*/metrics.csv")).read_text().splitlines()[0]
    assert {"train/loss", "train/images_per_second", "val/map"} <= set(header.split(","))
    assert b"\x89PNG" in b"".join(path.read_bytes() for path in directory.glob("logs/tensorboard/*/events*"))


def test_evaluate_and_result_files_give_the_runs_own_score(trained):
    scores = run("evaluate", ckpt=trained["ckpt"], trainer="cpu")
    assert scores["map"] == pytest.approx(trained["map"], abs=1e-6)
    assert scores["map"] > 0
    root = Checkpoint.load(Path(trained["ckpt"])).config.data.root
    again = run("evaluate", f"data.root={root}", detections=f"{scores['output_dir']}/detections", split="val")
    assert again["ap"] == scores["ap"]


def test_proposals_are_scored_by_recall(shapes):
    result = train_ssd(shapes, model="rpn", image_size=200, epochs=1)
    scores = run("evaluate", ckpt=result["ckpt"])
    assert list(scores["recall"]) == ["10", "50", "100", "300", "1000"]
    again = run("evaluate", f"data.root={shapes}", detections=f"{scores['output_dir']}/detections")
    assert (again["recall"], again["map"]) == (scores["recall"], scores["map"])
    assert len(Detector.load(result["ckpt"]).predict(next(shapes.glob("JPEGImages/*")), 0)[0].scores) == 300


def test_classes_are_matched_by_name(trained, shapes):
    shutil.copytree(shapes, "other")
    for path in Path("other/Annotations").iterdir():
        path.write_text(path.read_text().replace("circle", "zeppelin").replace("square", "Square"))
    before, after = (run("evaluate", f"data.root={r}", ckpt=trained["ckpt"], split="train") for r in (shapes, "other"))
    assert after["ap"] == before["ap"] | {"circle": None}


def test_moved_data_is_scored_on_the_runs_own_split(shapes):
    ckpt = train_ssd(shapes, "data.train_split=val", "data.val_split=train", epochs=1)["ckpt"]
    shutil.copytree(shapes, "moved")
    assert run("evaluate", "data.root=moved", ckpt=ckpt)["split"] == "train"
    with pytest.raises(UserError, match="A resumed run keeps"):
        run("train", "model.network.postprocessor.iou=0.3", resume=ckpt)


def test_few_images_get_more_pixels_unless_a_size_is_given(shapes):
    keys = (*TINY, f"data.root={shapes}", "experiment=laptop", "few_images_size=80", "epochs=0.3")
    sizes = [Detector.load(run("train", *keys, *size)["ckpt"]).config["image_size"] for size in ([], ["image_size=64"])]
    assert sizes == [80, 64]


def test_a_fine_tuned_pyramid_follows_the_size_for_few_images(shapes):
    keys = (*TINY, f"data.root={shapes}", "experiment=laptop", "few_images_size=80", "epochs=0.3")
    first = run("train", *keys)["ckpt"]
    assert Checkpoint.load(run("train", *keys, init_from=first)["ckpt"]).build_network().backbone.image_size == 80


def test_fitted_anchors_are_stored(shapes):
    fitted, default = (
        Checkpoint.load(Path(train_ssd(shapes, anchors=a, epochs=0.3)["ckpt"])) for a in ("fit", "default")
    )
    boxes = collect_object_boxes(load_data(shapes).train)
    default_coverage = default.build_network().compute_anchor_coverage(boxes)
    assert fitted.build_network().compute_anchor_coverage(boxes) > default_coverage + 0.05


def test_faster_rcnn_starts_from_an_rpn(shapes):
    first = train_ssd(shapes, model="rpn", epochs=1, seed=1)["ckpt"]
    still = ("optimiser.lr=0", "optimiser.backbone_lr=0")
    second = load_weights(train_ssd(shapes, *still, model="faster_rcnn", init_from=first, epochs=0.3)["ckpt"])
    assert all(torch.equal(value, second[name]) for name, value in load_weights(first).items())


def test_fine_tuning_keeps_the_model_and_shared_classes_by_name(trained, shapes):
    keys = (f"data.root={shapes}", "data.classes=[triangle,circle]", "optimiser.lr=0", "optimiser.backbone_lr=0")
    tuned = run("train", *keys, init_from=trained["ckpt"], epochs=0.3)["ckpt"]
    assert torch.equal(
        load_weights(tuned)["head.scores.0.weight"], load_weights(trained["ckpt"])["head.scores.0.weight"][[2, 0]]
    )


def test_cached_features_train_as_a_frozen_backbone_does(shapes):
    plain = (
        "augment.flip=false",
        "augment.colour=false",
        "augment.crop=false",
        "augment.zoom_out=false",
        "augment.feature_dropout=0",
    )
    keys = (*plain, "batch_size=12", "frozen=5", "epochs=4", "optimiser.name=sgd", "optimiser.lr=0.1")
    cached, direct = (
        load_weights(train_ssd(shapes, *keys, cache_features=c)["ckpt"])["head.scores.0.bias"] for c in (True, False)
    )
    start = torch.tensor([3.0, 0, 0, 0]).repeat(9)
    assert torch.cosine_similarity(cached - start, direct - start, 0) > 0.95


def test_cached_views_come_with_their_own_boxes(monkeypatch):
    for number in range(6):
        write_file(f"data/{'train' if number else 'val'}/{number}.xml", make_voc_xml(("dot", 11, 9, 30, 24)))
        image = Image.new("RGB", (64, 48), (number, 0, 0 if number else 200))
        image.paste("black", (40, 0, 64, 48))  # the validation image must not be a copy of the others
        image.paste("white", (10, 8, 30, 24))
        image.save(f"data/{'train' if number else 'val'}/{number}.png")
    batches = []
    compute_loss = SingleStage.compute_loss
    monkeypatch.setattr(
        TimmBackbone, "_extract_maps", lambda _, x: [x.mean(1, keepdim=True)]
    )  # features are the pixels
    monkeypatch.setattr(
        "anchordet.models.backbones.timm_backbone.Level", lambda channels, _, *cells: Level(channels, 1, *cells)
    )
    monkeypatch.setattr(
        SingleStage, "compute_loss", lambda self, *batch: batches.append(batch) or compute_loss(self, *batch)
    )
    train_ssd("data", "augment.feature_dropout=0", "augment.colour=false", "frozen=5", cache_features=True, epochs=45)
    boxes = torch.cat([targets.boxes[:, 0] for _, targets, *_ in batches]) * 64
    assert len((boxes[:, 3] - boxes[:, 1]).round(decimals=2).unique()) == 1 + 2 * 5
    for x, box in zip(torch.cat([features.maps[0] for features, *_ in batches]), boxes, strict=True):
        rows, columns = (x[0] > 0.2).nonzero().T
        assert (torch.stack([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]) - box).abs().max() < 1.5


def read_elapsed_seconds(path):
    return torch.load(path, weights_only=True)["callbacks"]["Timer"]["time_elapsed"]["train"]


def test_a_time_budget_ends_the_run_and_carries_on(shapes):
    path = train_ssd(shapes, minutes=0.01)["ckpt"]
    steps, fingerprints = Checkpoint.load(path).step, Checkpoint.load(path).fingerprints
    assert read_elapsed_seconds(path) >= 0.6
    assert run("train", resume=path)["images"] == 5
    assert (Checkpoint.load(path).step, Checkpoint.load(path).fingerprints) == (steps, fingerprints)
    run("train", resume=path, minutes=(read_elapsed_seconds(path) + 0.001) / 60)
    assert Checkpoint.load(path).step == steps + 1


def test_a_resumed_run_caches_as_many_features_as_it_had(shapes, capsys):
    path = train_ssd(shapes, "augment.feature_views=2", cache_features=True, minutes=10, epochs=30)["ckpt"]
    assert "1.0 distorted views" in capsys.readouterr().out
    run("train", resume=path, minutes=(read_elapsed_seconds(path) + 0.001) / 60)
    assert "1.0 distorted views" in capsys.readouterr().out
    train_ssd(shapes, cache_features=True, minutes=1e-5)
    assert "leaves time for 4 of" in capsys.readouterr().out


def test_batch_norm_learns_from_random_weights_and_stays_when_told(shapes):
    learnt, kept = (load_weights(train_ssd(shapes, *key, epochs=1)["ckpt"]) for key in ([], ["train_batch_norm=false"]))
    assert not kept["backbone.body.bn1.running_mean"].any()
    assert learnt["backbone.body.bn1.running_mean"].all()


def test_muon_steps_hidden_layers_by_an_orthogonal_matrix():
    torch.manual_seed(0)
    hidden, unused, other = (torch.nn.Parameter(torch.zeros(8, 4, 3, 3)) for _ in range(3))
    optimiser = Muon([{"params": [hidden, unused], "hidden": True}, {"params": [other], "hidden": False}], lr=1)
    hidden.grad = torch.randn_like(hidden) * torch.logspace(0, -1, 8)[:, None, None, None]
    other.grad, gradient = hidden.grad.clone(), hidden.grad.clone()
    optimiser.step()
    spread = torch.linalg.svdvals(hidden.detach().flatten(1)) / (0.2 * 6)
    assert 0.6 < spread.min() < spread.max() < 1.3
    assert (hidden * gradient).sum() < 0
    torch.testing.assert_close(other.detach(), -gradient.sign(), atol=1e-3, rtol=0)


@pytest.mark.parametrize("frozen", [0, 5])
def test_a_fine_tuned_transformer_keeps_its_positions_at_another_size(frozen, shapes, monkeypatch):
    create = timm.create_model

    def create_known_model(name, pretrained=False, **options):
        model = create(name, **options)
        if pretrained:
            model.pos_embed.data.fill_(7)
        return model

    monkeypatch.setattr(timm, "create_model", create_known_model)
    keys = (f"data.root={shapes}", "trainer=cpu", "epochs=0.3", f"frozen={frozen}")
    first = run("train", *keys, model="fpn_lite", backbone="test_vit", image_size=64)["ckpt"]
    positions = load_weights(run("train", *keys, init_from=first, image_size=96)["ckpt"])["backbone.body.pos_embed"]
    assert positions.shape[1] == 1 + 6 * 6
    assert (positions - 7).abs().max() < 0.01


def test_workers_give_the_same_weights_also_with_no_shared_memory(shapes, monkeypatch):
    def raise_no_space(_):
        raise RuntimeError("No space left on device")

    expected, actual = (
        load_weights(train_ssd(shapes, f"trainer.workers={count}", epochs=2)["ckpt"]) for count in (0, 2)
    )
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)
    monkeypatch.setattr(torch.UntypedStorage, "_share_fd_cpu_", raise_no_space)
    torch.testing.assert_close(
        load_weights(train_ssd(shapes, "trainer.workers=1", epochs=2)["ckpt"]), expected, atol=0, rtol=0
    )


def test_a_moved_run_keeps_its_better_best_checkpoint(trained):
    shutil.copytree(trained["output_dir"], "moved")
    best = Path("moved/checkpoints/best.ckpt").read_bytes()
    worse = run("train", "optimiser.lr=3", resume="moved/checkpoints/last.ckpt", epochs=23)
    assert worse["map"] < trained["map"]
    assert Path("moved/checkpoints/best.ckpt").read_bytes() == best


def test_a_new_run_never_overwrites_another(shapes):
    path = Path(train_ssd(shapes, epochs=0.3, output_dir="run")["ckpt"])
    before = path.read_bytes()
    with pytest.raises(UserError, match="another run's checkpoints"):
        train_ssd(shapes, epochs=0.3, output_dir="run")
    assert run("train", resume="run/checkpoints/best.ckpt", epochs=0.7)["output_dir"] != "run"
    assert path.read_bytes() == before


@pytest.mark.filterwarnings("ignore:::lightning")
def test_only_the_frozen_blocks_keep_their_weights(shapes):
    module = DetectionModule("ssd7x7", "backbone.pretrained=false", "image_size=32", "frozen=3", "augment.flip=true")
    options = {"accelerator": "cpu", "barebones": True, "max_steps": 1, "limit_val_batches": 0}
    Trainer(**options).validate(module, DetectionData(shapes), verbose=False)  # only builds the network
    before = {name: weight.clone() for name, weight in module.network.named_parameters() if name.endswith(".weight")}
    Trainer(**options).fit(module, DetectionData(shapes))
    unchanged = [name for name, weight in before.items() if torch.equal(weight, module.network.get_parameter(name))]
    assert unchanged == [f"backbone.features.{index}.weight" for index in (0, 2, 5, 7, 10, 12, 14)]


def test_mixed_precision_updates_the_weights_as_float32_does(shapes):
    keys = ("optimiser.name=sgd", "optimiser.weight_decay=0", "optimiser.backbone_lr=0", "epochs=0.7")
    initial, full, mixed = (
        load_weights(train_ssd(shapes, *keys, f"optimiser.lr={lr}", f"trainer.precision={precision}")["ckpt"])
        for lr, precision in ((0, "32-true"), (0.1, "32-true"), (0.1, "bf16-mixed"))
    )
    assert all(value.isfinite().all() for value in mixed.values())
    for name in ("head.scores.0.weight", "head.offsets.0.weight"):
        expected, actual = (weights[name] - initial[name] for weights in (full, mixed))
        assert 1e-4 < (actual - expected).norm() / expected.norm() < 0.3, name
