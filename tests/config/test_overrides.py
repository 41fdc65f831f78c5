"""Quoting shell arguments for Hydra."""

import pytest

from anchordet.config.overrides import quote_overrides
from tests.helpers import compose_config, write_file

PATHS = ["/数据/VOC", "my data", "data (1)/x", "a[0]", "epoch=3.ckpt", "2007", "~/x", "a,b", "it's", "C:\\d\\", "true"]


@pytest.mark.parametrize("path", PATHS)
def test_paths_as_typed_in_a_shell(path):
    assert compose_config(f"data.root={path}").data.root == path


def test_paths_quoted_for_hydra_and_interpolations_still_work():
    config = compose_config("data.root='a b'", "output_dir=runs/${seed}", "optimiser.drops=[0.5,0.9]")
    assert (config.data.root, config.output_dir, config.optimiser.drops) == ("a b", "runs/0", [0.5, 0.9])


@pytest.mark.parametrize(
    "search_arguments",
    [["--config-dir", "my conf"], ["-cd=my conf"], ["hydra.searchpath=[file://other,'file://my conf']"]],
)
def test_a_backbone_is_a_timm_name_unless_it_is_on_the_search_path(search_arguments):
    write_file("my conf/backbone/mine.yaml", "")
    assert quote_overrides([*search_arguments, "backbone=mine"]) == [*search_arguments, "backbone=mine"]
    assert quote_overrides([*search_arguments, "backbone=resnet34"])[-2:] == [
        "backbone=timm",
        "backbone.name='resnet34'",
    ]
