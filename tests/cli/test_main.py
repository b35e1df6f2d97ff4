"""Pins the commands, arguments and flags that users depend on. Help sentences are free to change.

After a deliberate change, update the snapshot with `python -m tests.cli.test_main`.
"""

import json
import sys
from annotationlib import type_repr
from pathlib import Path
from typing import get_type_hints

import pytest
import typer

from tests.processes import run_command
from tumorboard.cli.main import app

SNAPSHOT_PATH = Path(__file__).with_name("commands.json")
COMMANDS = typer.main.get_command(app).commands


def describe_parameters(command):
    """Returns what `--help` shows of each argument and option, apart from its help sentence."""
    type_hints = get_type_hints(command.callback)
    descriptions = []
    for parameter in command.params:
        is_option = parameter.param_type_name == "option"
        default = parameter.default
        description = {
            "flags": [*parameter.opts, *parameter.secondary_opts] if is_option else None,
            "metavar": parameter.metavar,
            "type": type_repr(type_hints[parameter.name]),
            "required": parameter.required,
            "default": str(default) if isinstance(default, Path) else default,
            "min": parameter.min,
            "max": parameter.max,
        }
        descriptions.append({key: value for key, value in description.items() if value is not None})
    return descriptions


def read_snapshot():
    return json.loads(SNAPSHOT_PATH.read_text())


def test_command_names_match_the_snapshot():
    assert list(COMMANDS) == list(read_snapshot())


@pytest.mark.parametrize("name", COMMANDS)
def test_parameters_match_the_snapshot(name):
    assert describe_parameters(COMMANDS[name]) == read_snapshot()[name]


@pytest.mark.parametrize("name", COMMANDS)
def test_help_describes_every_parameter(name, command):
    help_text = command(name, "--help")
    for parameter in COMMANDS[name].params:
        assert parameter.help, parameter.name
        assert (
            parameter.opts[0] if parameter.param_type_name == "option" else parameter.metavar
        ) in help_text


def test_help_imports_no_large_library():
    script = (
        "import sys; from tumorboard.cli.main import app; app(['search', '--help'], standalone_mode=False); "
        "print(sorted({'numpy', 'pandas', 'ray', 'torch'} & sys.modules.keys()))"
    )
    assert run_command(sys.executable, "-c", script).stdout.splitlines()[-1] == "[]"


if __name__ == "__main__":
    snapshot = {name: describe_parameters(command) for name, command in COMMANDS.items()}
    SNAPSHOT_PATH.write_text(json.dumps(snapshot, indent=1) + "\n")
