"""The `anchordet` command. Slow imports are deferred until the arguments are validated."""

import sys

from anchordet.cli import COMMANDS
from anchordet.config import list_group_choices
from anchordet.config.key_hints import get_key_hint, reject_foreign_keys
from anchordet.system.errors import UserError, make_choice_error, require_training_packages
from anchordet.system.escaping import escape_controls

GROUPS = ("model", "backbone", "data", "trainer", "callbacks", "logger", "experiment", "search")
COMMAND_HINTS = {  # for the commands of other tools
    "val": "`anchordet evaluate`",
    "test": "`anchordet evaluate split=test`",
    "detect": "`anchordet train` or `anchordet predict`",
    "track": "`anchordet predict track=true`",
}


def format_usage() -> str:
    lines = ["usage: anchordet COMMAND key=value ...", ""]
    for name, (summary, example) in COMMANDS.items():
        lines += [f"  {name:<10}{summary}", f"{'':<14}anchordet {name} {example}"]
    return "\n".join([*lines, "", *_format_choices(GROUPS), "", "`anchordet COMMAND --help` explains each key."])


def format_command_help(command: str) -> str:
    from anchordet.cli.key_help import format_keys
    from anchordet.config.composition import compose_request

    summary, example = COMMANDS[command]
    groups = compose_request(command).choices
    paragraphs = [
        [f"usage: anchordet {command} key=value ..."],
        [summary, f"  anchordet {command} {example}"],
        ["keys, with their defaults:", *format_keys(command)],
        _format_choices(tuple(group for group in GROUPS if group in groups)),
        ["`--cfg job` prints the whole config. `-m` sweeps, as in `-m batch_size=8,16`."],
    ]
    return "\n\n".join(map("\n".join, paragraphs))


def _format_choices(groups: tuple[str, ...]) -> list[str]:
    suffixes = {"backbone": ", or any timm model's name"}
    return [
        "choices:",
        *(f"  {group + '=':<13}{' '.join(list_group_choices(group))}{suffixes.get(group, '')}" for group in groups),
    ]


def _reject_flags(command: str, arguments: list[str]) -> None:
    """Name the `key=value` form of `--key value`, which Hydra would answer with its own usage text."""
    from anchordet.config.composition import compose_request

    for argument, next_argument in zip(arguments, [*arguments[1:], "-"], strict=False):
        if argument.startswith("--"):
            key, separator, value = argument[2:].partition("=")
            key = key.replace("-", "_")
            value = (
                value
                if separator
                else "true"
                if next_argument.startswith("-") or "=" in next_argument
                else next_argument
            )
            hint = get_key_hint(command, key, value)
            if hint or key in {*(defaults := compose_request(command)).values, *defaults.choices}:
                raise UserError(f"{argument}: arguments are key=value, so {hint or f'use {key}={value}'}")


def main(command: str | None = None) -> None:
    """Run `command`, or else the one that `sys.argv` names. A UserError or OSError exits without a traceback."""
    arguments = sys.argv[1:]
    if command is None and arguments and not arguments[0].startswith("-"):
        command, *arguments = arguments
    try:
        if command is None:
            print(format_usage())
            return
        if command in COMMAND_HINTS:
            raise UserError(f"Unknown command '{command}'. Use {COMMAND_HINTS[command]}.")
        if command not in COMMANDS:
            raise make_choice_error("command", command, COMMANDS)
        require_training_packages(f"`anchordet {command}`")
        if {"-h", "--help"} & set(arguments):
            print(format_command_help(command))
            return
        reject_foreign_keys(command, arguments)
        _reject_flags(command, arguments)
        from anchordet.cli.jobs import run_command_line

        run_command_line(command, arguments)
    except (UserError, OSError) as error:
        sys.exit(escape_controls(f"Error: {error}"))
    except KeyboardInterrupt:
        print("Stopped.", file=sys.stderr)
        sys.exit(130)
