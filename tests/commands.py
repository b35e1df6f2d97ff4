"""Runs the CLI in the test's own process, which has already imported the libraries."""

import io
from contextlib import chdir, redirect_stderr, redirect_stdout

import pytest

from tumorboard.cli.main import main


def run_cli(*arguments, cwd="."):
    """Runs `tumorboard` with `arguments`, and returns its stderr and stdout with normalized whitespace."""
    output = io.StringIO()
    with chdir(cwd), redirect_stdout(output), redirect_stderr(output), pytest.raises(SystemExit) as exit_info:
        main(list(map(str, arguments)))
    assert not exit_info.value.code, output.getvalue()
    return " ".join(output.getvalue().split())
