"""The keys that the recipe resolves."""

from dataclasses import replace

import pytest

from anchordet.config.autoconfig.recipe import apply_recipe
from anchordet.system.devices import Hardware
from tests.helpers import compose_config, load_data


@pytest.mark.parametrize(
    ("keys", "images", "hardware", "expected"),
    [
        ("", 200, Hardware("cpu"), {"batch_size": 4, "frozen": 3, "epochs": 15, "image_size": 224}),
        ("", 5000, Hardware("cuda", 4), {"batch_size": 128, "frozen": 2, "epochs": 50, "train_batch_norm": False}),
        ("batch_size=10 minutes=1", 9, Hardware("cpu", 2, 2), {"batch_size": 12, "epochs": None}),
        ("trainer.max_steps=5", 9, Hardware("cpu"), {"epochs": None}),
        ("backbone.pretrained=false", 9, Hardware("cpu"), {"frozen": 0, "train_batch_norm": True}),
        ("experiment=laptop", 499, Hardware("cpu"), {"image_size": 448, "frozen": 5, "cache_features": True}),
        ("experiment=laptop", 500, Hardware("cpu"), {"image_size": 308, "epochs": 20}),
        ("experiment=laptop frozen=4 image_size=308", 9, Hardware("cpu"), {"image_size": 308, "cache_features": False}),
    ],
)
def test_the_recipe_fills_only_what_is_open(keys, images, hardware, expected, shapes):
    crowded = replace(load_data(shapes).train[0], names=("circle",) * 150)
    requested = compose_config("data.root=x", *["model=ssd7x7"] * ("experiment" not in keys), *keys.split())
    config = apply_recipe(requested, [crowded] * images, hardware)
    assert {key: getattr(config, key) for key in expected} == expected
    assert (config.model.network["postprocessor"]["keep"], requested.model.network["postprocessor"]["keep"]) == (
        300,
        200,
    )
