"""A shareable file is scored on its run's own hold-out, and says nothing about the images."""

import base64
import json
import shutil
from dataclasses import replace

import pytest

from anchordet import UserError
from anchordet.checkpoints.format import Checkpoint
from anchordet.checkpoints.sharing import write_shareable_checkpoint
from anchordet.data.evaluation_data import load_evaluation_data
from anchordet.data.splits.fingerprints import UNRECORDED, complete_fingerprints, seal_fingerprints
from anchordet.data.splits.format_1 import FORMAT_1_FINGERPRINTS
from anchordet.evaluation.provenance import get_provenance
from tests.helpers import draw_scene, get_ids, load_data, make_data_settings, write_labelled_image


def write_scenes(directory, seeds):
    for seed in seeds:
        write_labelled_image(f"{directory}/n{seed}.jpg", draw_scene(seed))


def seal_run(run):
    return json.loads(json.dumps(seal_fingerprints(complete_fingerprints(run.fingerprints, run.settings.roots))))


def load_scored_data(history, split=None, root="data"):
    origin = get_provenance({"data": {"classes": None}}, history)
    return load_evaluation_data(make_data_settings(f"data.root={root}"), split, [], *origin)


@pytest.mark.parametrize("has_sealed_split", [True, False], ids=["today's run", "format 2's run"])
def test_the_runs_hold_out_is_scored(has_sealed_split):
    write_scenes("data", range(40))
    run = load_data("data")
    if not has_sealed_split:
        del run.fingerprints["sealed_split"]
    shutil.move("data", "moved")
    data = load_scored_data(seal_run(run), root="moved")
    assert (get_ids(data.records), data.trained_count) == (get_ids(run.val), 0)
    data = load_scored_data(seal_run(run), "all", "moved")
    assert (get_ids(data.records), data.excluded_count) == (get_ids(run.val), len(run.train))


def test_a_hold_out_that_no_rule_reproduces_is_scored_and_inherited():
    write_scenes("first/train", range(20))
    write_scenes("first/val", [99])
    write_scenes("data", range(50))
    run = load_data("data", history=load_data("first").fingerprints)
    assert get_ids(run.val) != get_ids(load_data("data").val)
    assert (
        get_ids(load_scored_data(seal_run(run)).records)
        == get_ids(load_data("data", history=seal_run(run)).val)
        == get_ids(run.val)
    )


def test_a_declared_validation_split_is_confirmed_without_the_training_images():
    write_scenes("data/train", range(4))
    write_scenes("data/val", range(4, 7))
    history = seal_run(load_data("data"))
    shutil.rmtree("data/train")
    assert load_scored_data(history).trained_count == 0


@pytest.mark.parametrize("history", [None, UNRECORDED], ids=["ONNX file", "checkpoint"])
def test_a_format_2_file_gets_the_hold_out_of_its_time_and_no_claim(history, capsys):
    write_scenes("data", range(40))
    data = load_scored_data(history)
    assert (get_ids(data.records), data.trained_count) == (get_ids(load_data("data").val), None)
    assert "cannot be confirmed as this run's own hold-out" in capsys.readouterr().out


def test_a_format_1_checkpoint_keeps_its_hold_out_when_it_is_shared():
    write_scenes("data", range(40))
    run = load_data("data", history=FORMAT_1_FINGERPRINTS)
    assert (
        get_ids(load_scored_data(seal_run(replace(run, fingerprints=FORMAT_1_FINGERPRINTS))).records)
        == get_ids(run.val)
        != get_ids(load_data("data").val)
    )


def test_changed_data_gets_no_claim(capsys):
    write_scenes("data", range(30))
    history = seal_run(load_data("data"))
    write_scenes("data", range(30, 60))
    assert load_scored_data(history).trained_count is None
    assert "cannot be confirmed" in capsys.readouterr().out


def test_the_sealed_split_reveals_neither_images_nor_their_count():
    sealed = []
    for count in (20, 21):
        write_scenes("data", range(count))
        run = load_data("data")
        sealed.append(seal_run(run))
        assert sealed[-1].keys() == {"version", "hold_out_rule", "sealed_split"}
    first, second = (base64.b64decode(history["sealed_split"]["assignment"]) for history in sealed)
    assert len(first) == len(second)
    assert sum(a == b for a, b in zip(first, second, strict=True)) < len(first) / 20


def test_a_damaged_sealed_split_is_reported():
    write_scenes("data", range(10))
    with pytest.raises(UserError, match="damaged"):
        load_scored_data(UNRECORDED | {"sealed_split": []})


def test_a_shareable_checkpoint_holds_the_sealed_split(trained, shapes, tmp_path):
    write_shareable_checkpoint(Checkpoint.load(trained["ckpt"]), path := tmp_path / "shareable.ckpt")
    assert str(shapes).encode() not in path.read_bytes()
    data = load_scored_data(Checkpoint.load(path).fingerprints, "all", shapes)
    assert (len(data.records), data.excluded_count) == (5, 12)
