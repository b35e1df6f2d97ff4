"""A signal that arrives while temporary scans are being deleted leaves none of them on disk."""

import shutil
import signal
import sys

import pytest

from tests.processes import build_environment, run_command
from tests.scans import encode_zip
from tumorboard.data.sources.workspace import Workspace
from tumorboard.storage import local_copies

EXIT_SCRIPT = """
import shutil, signal
from tumorboard.cli.main import main
from tumorboard.storage.local_copies import get_copy_directory

(get_copy_directory("") / "scan.png").touch()
remove_tree = shutil.rmtree
shutil.rmtree = lambda *args, **kwargs: (signal.raise_signal(signal.SIGTERM), remove_tree(*args, **kwargs))
main(["--help"])
"""


@pytest.fixture(params=[signal.SIGINT, signal.SIGTERM], ids=lambda signal_number: signal_number.name)
def interrupt_deletion(request, monkeypatch):
    """Raises a signal at the start of the next `shutil.rmtree`, with the command line's handler."""
    remove_tree = shutil.rmtree

    def raise_signal_and_remove_tree(*args, **kwargs):
        monkeypatch.setattr(shutil, "rmtree", remove_tree)
        signal.raise_signal(request.param)
        remove_tree(*args, **kwargs)

    previous_handler = signal.signal(request.param, signal.default_int_handler)
    monkeypatch.setattr(shutil, "rmtree", raise_signal_and_remove_tree)
    yield
    signal.signal(request.param, previous_handler)


def test_workspace_is_deleted_before_the_signal_is_delivered(tmp_path, interrupt_deletion):
    (tmp_path / "scans.zip").write_bytes(encode_zip({"scan.png": b""}))
    with pytest.raises(KeyboardInterrupt), Workspace() as workspace:
        workspace.materialize_source(tmp_path / "scans.zip")
    assert not workspace.directory.exists()


def test_local_copies_are_deleted_before_the_signal_is_delivered(tmp_path, monkeypatch, interrupt_deletion):
    monkeypatch.setenv("TUMORBOARD_SCRATCH", str(tmp_path))
    directory = local_copies.get_copy_directory("run-driver")
    with pytest.raises(KeyboardInterrupt):
        local_copies.delete_copies("run-driver")
    assert not directory.exists()


def test_sigterm_during_the_exit_handlers_of_a_command_leaves_no_file(tmp_path):
    run_command(sys.executable, "-c", EXIT_SCRIPT, env=build_environment(TMPDIR=tmp_path))
    assert list(tmp_path.iterdir()) == []
