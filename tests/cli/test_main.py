"""Help, hints for other tools' keys, and control characters on the console."""

import re
import shlex
import subprocess
import sys
import unicodedata
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from anchordet import UserError, run
from anchordet.cli import COMMANDS
from anchordet.cli.key_help import describe_keys
from anchordet.cli.main import main
from anchordet.config import schema
from anchordet.config.composition import compose_request
from anchordet.config.key_hints import HINTS, get_key_hint
from anchordet.config.overrides import quote_overrides
from anchordet.system import console
from anchordet.system.escaping import escape_controls
from tests.helpers import write_file, write_image, write_pair

HOSTILE_NAME = "a\x1b[2J\x9b31m\x07\u202eb"
ESCAPED_NAME = r"a\x1b[2J\x9b31m\x07\u202eb"


def get_schema(command):
    return getattr(schema, f"{command.title()}Config")


def get_exit_message(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["anchordet", *arguments])
    with pytest.raises(SystemExit) as exit_info:
        main()
    return exit_info.value.code


@pytest.mark.parametrize(
    ("command", "argument", "expected"),
    [
        ("predict", "device=cpu", "trainer=cpu"),
        ("predict", "devices=cpu", "trainer=cpu"),
        ("predict", "device=cuda:0", "trainer=gpu"),
        ("train", "device=0,1", "trainer=gpu 'devices=[0,1]'"),
        ("predict", "conf=0.25", "threshold=0.25"),
        ("train", "hours=1.5", "minutes=90"),
        ("check", "time=2", "minutes=120"),
        ("train", "imgsz=640", "image_size=640"),
        ("train", "batch=16", "batch_size=16"),
        ("train", "lr0=0.01", "optimiser.lr=0.01"),
        ("train", "optimizer=SGD", "optimiser.name=sgd"),
        ("train", "weights=my run/last.ckpt", "init_from='my run/last.ckpt'"),
        ("evaluate", "weights=a.ckpt", "ckpt=a.ckpt"),
        ("predict", "model=a.onnx", "ckpt=a.onnx"),
        ("export", "half=True", "fp16=True"),
    ],
)
def test_a_foreign_key_leads_to_arguments_that_validate(command, argument, expected, monkeypatch):
    assert get_exit_message(monkeypatch, command, argument).endswith(f"{argument}: use {expected}")
    with pytest.raises(UserError, match=re.escape(expected)):
        run(command, argument)
    assert compose_request(command, quote_overrides(shlex.split(expected))).validate_config(get_schema(command))


@pytest.mark.parametrize("command", ["train", "evaluate", "predict", "export"])
def test_hints_name_only_keys_that_exist_and_shadow_none(command):
    request = compose_request(command)
    keys = {argument.partition("=")[0] for argument, _ in describe_keys(command)} | set(request.choices)
    for key in (key for names, commands, _ in HINTS if command in commands for key in names.split()):
        hint = get_key_hint(command, key, "1") or ""
        assert not (hint and key in keys)
        if match := re.match(r"use ([\w.]+)=", hint):
            assert match[1] in {*keys, "trainer.deterministic"}


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["train", "imgsz=640", "batch=-1", "epochs=3"], r"(?s)image_size=640.*batch_size=null"),
        (["train", "model=yolo11n.pt"], "model=auto"),
        (["predict", "--conf", "0.3"], r"use threshold=0\.3"),
        (["train", "--batch-size=4"], "use batch_size=4"),
        (["predict", "devices=2"], "one device"),
        (["val"], "anchordet evaluate"),
    ],
)
def test_another_tools_command_line_is_translated(arguments, expected, monkeypatch):
    assert re.search(expected, get_exit_message(monkeypatch, *arguments))


@pytest.mark.parametrize("command", COMMANDS)
def test_help_explains_every_key(command):
    descriptions = {argument.partition("=")[0]: comment for argument, comment in describe_keys(command)}
    assert [key for key, comment in descriptions.items() if not comment] == []
    sections = {key.partition(".")[0] for key in descriptions} | {"model", "backbone", "callbacks", "logger"}
    assert set(compose_request(command).values) <= sections


@pytest.mark.slow
def test_command_help_imports_no_torch():
    arguments = [sys.executable, "-X", "importtime", "-m", "anchordet", "predict", "--help"]
    result = subprocess.run(arguments, capture_output=True, text=True)
    assert re.search(r"threshold=null +the minimum score", result.stdout)
    assert "epochs" not in result.stdout
    assert "torch" not in result.stderr


@given(st.text(st.characters(max_codepoint=0x2100)))
def test_escaping_removes_controls_and_is_idempotent(text):
    escaped = escape_controls(text)
    assert {character for character in escaped if unicodedata.category(character) == "Cc"} <= set("\t\n")
    assert escape_controls(escaped) == escaped
    assert escaped == text or not text.isprintable()


def test_messages_tables_and_progress_escape_controls(capsys, monkeypatch):
    monkeypatch.setattr(console, "LOG_INTERVAL_SECONDS", -1)
    console.log_info(HOSTILE_NAME)
    console.log_error(HOSTILE_NAME)
    console.print_table([HOSTILE_NAME], [[HOSTILE_NAME]])
    with console.show_progress(HOSTILE_NAME, 1) as advance:
        advance(1, HOSTILE_NAME)
    output = "".join(capsys.readouterr())
    assert output.count(ESCAPED_NAME) == 6
    assert "\x1b" not in output


def test_errors_escape_controls(monkeypatch):
    write_pair("data", "a")
    assert ESCAPED_NAME in get_exit_message(monkeypatch, HOSTILE_NAME)
    with pytest.raises(UserError, match=re.escape(ESCAPED_NAME)):
        run("check", "data.root=data", f"data.classes=[{HOSTILE_NAME}]")


@pytest.mark.slow
def test_check_shows_hostile_and_long_class_names_as_text(capsys):
    write_file("data/classes.txt", f"{HOSTILE_NAME}\n{'猫' * 90}")
    for index in range(4):
        write_image(f"data/{index}.jpg")
        write_file(f"data/{index}.txt", "0 0.3 0.3 0.2 0.2\n1 0.7 0.7 0.2 0.2")
    run("check", "data.root=data", output_dir="out")
    for text in (capsys.readouterr().out, Path("out/report.html").read_text("utf-8")):
        assert ESCAPED_NAME in text
        assert text.count("猫") >= 90
        assert "\x1b" not in text
