"""Pretrained weights: every timm model is created here, from timm's registry and no other source."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any
from urllib.parse import urlsplit

from torch import Tensor, nn

from anchordet.system.console import is_first_process, log_error
from anchordet.system.errors import UserError, make_choice_error

VGG16_REPOSITORY = "timm/vgg16.tv_in1k"
VGG16_CONVOLUTIONS = (0, 2, 5, 7, 10, 12, 14, 17, 19, 21, 24, 26, 28)
MAX_TIMEOUT_SECONDS = 86_400  # the hub's client overflows on a timeout of over 24 days
PERMISSIVE_LICENCES = ("apache-2.0", "mit", "bsd-3-clause", "cc-by-4.0")
NON_COMMERCIAL_MARKERS = ("-nc-", "noncommercial", "apple-amlr", "seer-license")  # substrings of timm's licence ids


class MissingWeightsError(UserError):
    """Pretrained weights are unavailable. The caller appends the config key that avoids them."""


def is_timm_name(name: object) -> bool:
    """False for addresses such as `hf-hub:...` and `local-dir:...`, which a checkpoint must not choose."""
    import timm

    return isinstance(name, str) and set(name).isdisjoint(":/\\") and timm.is_model(name)


def get_timm_config(name: str) -> Any:
    """Return the registry's `PretrainedCfg` for `name`. Raise UserError if the architecture or tag is unknown."""
    from timm.models import PretrainedCfg, get_arch_pretrained_cfgs, get_pretrained_cfg

    if not is_timm_name(name):
        raise UserError(f"Unknown backbone '{name}'. Use any timm model's name, not a hub or directory address.")
    if "." in name and name not in (tagged_names := get_arch_pretrained_cfgs(name)):
        raise make_choice_error("timm weights", name, tagged_names or [name.partition(".")[0]])
    return get_pretrained_cfg(name) or PretrainedCfg()


def check_weights_exist(name: str) -> None:
    """Consults timm's registry only, without network access."""
    if not get_timm_config(name).has_weights:
        raise MissingWeightsError(f"timm has no pretrained weights for {name}. Choose another timm model.")


def create_timm_model(name: str, pretrained: bool = False, **options: Any) -> nn.Module:
    """`timm.create_model`, restricted to registry names. `options` must not come from a config."""
    import timm

    config = get_timm_config(name)
    if not pretrained:
        return timm.create_model(name, **options)
    check_weights_exist(name)
    log_licence_restriction(name)
    with translate_download_errors(name, None if config.hf_hub_id else config.url):
        return timm.create_model(name, pretrained=True, **options)


@cache
def log_licence_restriction(name: str) -> None:
    """Write to stderr, once per process, if the pretrained weights of `name` have a restrictive licence."""
    licence = get_timm_config(name).license
    if licence and licence not in PERMISSIVE_LICENCES and is_first_process():
        non_commercial = any(marker in licence for marker in NON_COMMERCIAL_MARKERS)
        terms = "are for non-commercial use only" if non_commercial else "have terms of their own"
        log_error(
            f"Licence: the pretrained weights of {name} {terms} (timm lists '{licence}'). "
            "Read the licence before you deploy a model trained from them."
        )


@contextmanager
def translate_download_errors(name: str, url: str | None = None) -> Iterator[None]:
    """`url` is given for weights that are not on the Hugging Face hub."""
    from huggingface_hub import constants

    timeout = constants.HF_HUB_ETAG_TIMEOUT
    constants.HF_HUB_ETAG_TIMEOUT = min(timeout, MAX_TIMEOUT_SECONDS)
    try:
        yield
    except Exception as error:  # the hub's clients share no base class
        host, cache_name = (urlsplit(url).hostname, "torch") if url else ("huggingface.co", "huggingface")
        raise MissingWeightsError(
            f"Could not get the pretrained weights of {name}: {str(error).partition(chr(10))[0]}\n"
            f"Connect to {host} once, or copy another machine's ~/.cache/{cache_name} here."
        ) from error
    finally:
        constants.HF_HUB_ETAG_TIMEOUT = timeout


def load_vgg16_weights() -> Iterator[dict[str, Tensor]]:
    """The 13 convolutions, then fc6 and fc7 subsampled into convolutions as SSD has them.

    Read lazily from the file: building the whole classifier would take seconds and half a gigabyte.
    """
    from huggingface_hub import hf_hub_download
    from safetensors import safe_open

    with translate_download_errors(VGG16_REPOSITORY):
        file = safe_open(hf_hub_download(VGG16_REPOSITORY, "model.safetensors"), "pt")

    def read_layer(name: str) -> dict[str, Tensor]:
        return {key: file.get_tensor(f"{name}.{key}") for key in ("weight", "bias")}

    for index in VGG16_CONVOLUTIONS:
        yield read_layer(f"features.{index}")
    fc6, fc7 = read_layer("pre_logits.fc1"), read_layer("pre_logits.fc2")
    yield {"weight": fc6["weight"][::4, :, ::3, ::3], "bias": fc6["bias"][::4]}
    yield {"weight": fc7["weight"][::4, ::4], "bias": fc7["bias"][::4]}
