"""`UserError`, the exception that commands report without a traceback, and its common cases."""

from collections.abc import Iterable
from difflib import get_close_matches
from importlib.util import find_spec
from types import ModuleType

from anchordet.system.escaping import escape_controls
from anchordet.system.telemetry import import_without_telemetry


class UserError(Exception):
    """Invalid input or environment. The message states the cause and the remedy."""

    def __str__(self) -> str:
        return escape_controls(super().__str__())


def make_choice_error(kind: str, value: str, choices: Iterable[str]) -> UserError:
    """Return the error for a `value` that is not in `choices`. `kind` is a noun, such as "class"."""
    choices = sorted(choices)
    hint = "".join(f" Did you mean '{match}'?" for match in get_close_matches(value, choices, n=1))
    return UserError(f"Unknown {kind} '{value}'.{hint} Choices: {', '.join(choices)}")


def require_training_packages(feature: str) -> None:
    """Raise UserError in the ONNX-only install, which lacks torch and Hydra. `feature` starts the message."""
    if not all(map(find_spec, ("torch", "hydra"))):
        raise UserError(f"{feature} needs the full install. In the anchordet directory, run: pip install .")


def import_optional(module: str, extra: str) -> ModuleType:
    """Import `module`, or raise a UserError that names the pip `extra` that provides it."""
    try:
        return import_without_telemetry(module)
    except ImportError as error:
        raise UserError(
            f"This needs the package {module}. In the anchordet directory, run: pip install '.[{extra}]'"
        ) from error
