"""A command's keys, composed by Hydra and checked against the schema."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.singleton import Singleton
from hydra.errors import HydraException, MissingConfigException
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException
from pydantic import BaseModel, ValidationError

from anchordet.config.key_hints import reject_foreign_keys
from anchordet.system.errors import UserError, make_choice_error

CONFIG_PACKAGE = "anchordet.conf"
OUTPUT_DIR_PLACEHOLDER = "{output_dir}"  # the run directory is created only after the config is validated
OUTPUT_DIR_SECTIONS = ("trainer", "callbacks", "logger")


@dataclass(frozen=True)
class ConfigRequest:
    """A composed, unvalidated config, and the overrides from which it can be composed again."""

    name: str  # of the primary config
    overrides: Sequence[str]
    values: DictConfig
    choices: Mapping[str, str | None]  # by config group
    in_job: bool = False  # of our own `hydra.main`, whose search path then applies

    def has_choice(self, group: str) -> bool:
        """Return whether an override or an experiment file selects an option of `group`."""
        return not str(self.choices.get(group)).startswith("default")

    def inherit_groups(self, groups: Mapping[str, dict[str, Any]]) -> "ConfigRequest":
        """Compose again, with `groups` as the contents of those config groups. The overrides take precedence."""
        inherited = OmegaConf.merge({}, *groups.values())
        overrides = []
        for item in self.overrides:
            key = item.partition("=")[0]
            # The source run's overrides may be repeated, and Hydra refuses to delete a key twice.
            is_deleted = key[1:].partition(".")[0] in groups and OmegaConf.select(inherited, key[1:]) is None
            if key not in groups and not (key.startswith("~") and is_deleted):
                overrides.append(item)
        return compose_request(self.name, overrides, self.in_job, groups)

    def convert_to_training(self) -> "ConfigRequest":
        """Return `check`'s request without `ckpt`, the one key that `train` lacks."""
        values = deepcopy(self.values)
        with open_dict(values):
            values.pop("ckpt", None)
        overrides = [item for item in self.overrides if not item.lstrip("+").startswith("ckpt=")]
        return replace(self, name="train" if self.name == "check" else self.name, overrides=overrides, values=values)

    def validate_config[Config: BaseModel](self, schema: type[Config]) -> Config:
        """Return the values as `schema`, or raise a UserError that names the first invalid key."""
        with translate_hydra_errors(self.name):
            values = deepcopy(self.values)
            plain = {key: _convert_to_container(values[key]) for key in values if key not in OUTPUT_DIR_SECTIONS}
            values.output_dir = OUTPUT_DIR_PLACEHOLDER
            plain |= {key: _convert_to_container(values[key]) for key in values if key in OUTPUT_DIR_SECTIONS}
        try:
            return schema.model_validate(plain)
        except ValidationError as error:
            problem = error.errors()[0]
            # A union's error also names the member that was tried.
            key = ".".join(part for part in map(str, problem["loc"]) if re.fullmatch(r"(?!bool$)\w+", part))
            if problem["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
                raise _make_unknown_key_error(self.name, key) from error
            value = "" if problem["type"] == "missing" else f"={problem['input']}"
            raise UserError(f"{key}{value}: {problem['msg'].replace('Input', 'it')}.") from error


def _convert_to_container(value: Any) -> Any:
    return OmegaConf.to_object(value) if OmegaConf.is_config(value) else value


def escape_interpolations(node: Any, directory: object = OUTPUT_DIR_PLACEHOLDER) -> Any:
    """Return `node` with each `${` escaped for Hydra, and `OUTPUT_DIR_PLACEHOLDER` replaced by `directory`."""
    if isinstance(node, dict):
        return {key: escape_interpolations(value, directory) for key, value in node.items()}
    if isinstance(node, list):
        return [escape_interpolations(item, directory) for item in node]
    return node.replace(OUTPUT_DIR_PLACEHOLDER, str(directory)).replace("${", r"\${") if isinstance(node, str) else node


def compose_request(
    name: str, overrides: Sequence[str] = (), in_job: bool = False, groups: Mapping[str, dict[str, Any]] = {}
) -> ConfigRequest:
    """Compose the primary config `name`. For `in_job` and `groups`, see `ConfigRequest` and its `inherit_groups`."""
    reject_foreign_keys(name, overrides)
    with translate_hydra_errors(name), _isolate_hydra_state(in_job):
        for group, content in groups.items():
            ConfigStore.instance().store("inherited", content, group, package="_global_")
        values = hydra.compose(name, [*overrides, *(f"{group}=inherited" for group in groups)], True)
    with open_dict(values):
        choices = dict(values.pop("hydra").runtime.choices)
    return ConfigRequest(name, overrides, values, choices, in_job)


@contextmanager
def _isolate_hydra_state(in_job: bool) -> Iterator[None]:
    """Hydra's state is global, and the caller may be a Hydra program, so the block gets a copy."""
    state = Singleton.get_state()
    Singleton.set_state(deepcopy(state))
    try:
        if not in_job:
            GlobalHydra.instance().clear()
        with nullcontext() if in_job else hydra.initialize_config_module(CONFIG_PACKAGE, version_base="1.3"):
            yield
    finally:
        Singleton.set_state(state)


@contextmanager
def translate_hydra_errors(name: str) -> Iterator[None]:
    """Convert Hydra's errors for the primary config `name` to UserErrors that suggest a valid override."""
    try:
        yield
    except MissingConfigException as error:
        group, _, choice = (error.missing_cfg_file or "").partition("/")
        if group == "data" and re.search("[/.]", choice):
            raise UserError(f"data= picks a config. For a path, type data.root={choice}") from error
        options = set(error.options or ()) - {"default"}
        raise (make_choice_error(group, choice, options) if options else UserError(str(error))) from error
    except (HydraException, OmegaConfBaseException) as error:
        if match := re.search(r"Could not override '([^']+)'", str(error)):
            raise _make_unknown_key_error(name, match[1]) from error
        raise UserError(f"Cannot read the arguments, which are key=value: {str(error).split('See http')[0]}") from error


def _make_unknown_key_error(name: str, key: str) -> UserError:
    """Suggest a key of the same name in another section, else the siblings of the unknown part of `key`."""
    request = compose_request(name)
    node: Any = OmegaConf.to_container(request.values)
    for section, keys in node.items():
        if isinstance(keys, dict) and key in keys:
            return UserError(f"Unknown key '{key}'. Did you mean '{section}.{key}'?")
    prefix = ""
    for part in key.split("."):
        if not isinstance(node.get(part), dict):
            break
        node = node[part]
        prefix += f"{part}."
    groups = [] if prefix else [group for group in request.choices if "/" not in group and group != "checkpoint"]
    return make_choice_error("key", key, {*groups, *(prefix + part for part in node if not part.startswith("_"))})
