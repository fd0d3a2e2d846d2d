"""`--help` and shell completion."""

import os
import re
import subprocess
import sys

import pytest
import typer

from forerun.cli.app import app, run

COMMANDS = typer.main.get_command(app).commands


@pytest.mark.parametrize("name", [*COMMANDS, "-h"])
def test_help_fits_80_columns_and_cuts_no_name(name, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    assert run([name, "--help"]) == 0
    text = capsys.readouterr().out
    assert max(map(len, text.splitlines())) <= 80
    assert not re.search(r"<bool>|<str>|…| [a-z]+\.\.\.\n|\w-\n", text)
    for parameter in COMMANDS[name].params if name in COMMANDS else ():
        assert all(flag in text for flag in parameter.opts if flag.startswith("--"))


@pytest.mark.parametrize(
    ("typed", "offered"), [("forerun ge", "generate"), ("forerun serve --disk", "--disk-cache")]
)
def test_bash_completes_commands_and_options(typed, offered):
    words = {"COMP_WORDS": typed, "COMP_CWORD": str(typed.count(" "))}
    environment = os.environ | words | {"_FORERUN_COMPLETE": "complete_bash"}
    out = subprocess.check_output([sys.executable, "-m", "forerun"], env=environment, text=True)
    assert out.split() == [offered]
