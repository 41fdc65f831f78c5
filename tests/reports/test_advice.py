import pytest

from anchordet.reports.advice import suggest_remedies
from tests.helpers import compose_config


@pytest.mark.parametrize(
    ("keys", "expected_keys"),
    [
        (["model=auto", "context=null"], {"context.image_size"}),
        (["model=auto", "context=null", "windows.wide=0.25"], set()),
        (["model=auto", "context.backbone=test_vit"], set()),
        (["model=fpn"], {"experiment=laptop", "anchors=fit"}),
        (["model=ssd7x7", "anchors=fit"], {"experiment=laptop", "model=fpn"}),
        (["experiment=laptop"], {"anchors=fit", "model=fpn"}),
    ],
)
def test_advice_names_only_applicable_keys(keys, expected_keys):
    text = " ".join(suggest_remedies(compose_config(*keys, "image_size=320").model_dump()).values())
    assert {
        key for key in ("experiment=laptop", "context.image_size", "anchors=fit", "model=fpn") if key in text
    } == expected_keys
    assert "=" not in " ".join(suggest_remedies(None).values())
