"""Config composition and validation, automatic configuration, and building a network from a config."""

from importlib.resources import files


def list_group_choices(group: str) -> list[str]:
    """Return the sorted names of the built-in configs in `group`, such as "model", without the defaults."""
    names = (file.name.removesuffix(".yaml") for file in (files("anchordet.conf") / group).iterdir())
    return sorted(name for name in names if not name.startswith("default"))
