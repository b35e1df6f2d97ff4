"""The built wheel works outside the repository."""

import json
import sys

import pytest

from tests.processes import REPOSITORY_ROOT, build_environment, build_job_variables, run_command

pytestmark = pytest.mark.system


@pytest.fixture(scope="module")
def site_directory(tmp_path_factory):
    """The directory into which the wheel is installed, without its dependencies."""
    directory = tmp_path_factory.mktemp("wheel")
    run_command(
        sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", directory, REPOSITORY_ROOT
    )
    (wheel_path,) = directory.glob("*.whl")
    target = directory / "site"
    run_command(
        sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--target", target, wheel_path
    )
    return target


@pytest.fixture
def run_installed(site_directory, forking_runtime_env, tmp_path):
    """`run_installed(*command)` runs a command in `tmp_path` with the installed package on the path."""

    def run_with_wheel(*command):
        env = build_environment(PYTHONPATH=site_directory, TUMORBOARD_RUNTIME="float32")
        return run_command(*command, env=env | build_job_variables(forking_runtime_env), cwd=tmp_path)

    return run_with_wheel


def test_wheel_contains_the_search_spaces(run_installed, site_directory):
    script = "from tumorboard.config.loading import SHIPPED_SPACES_DIRECTORY as path; print(path)"
    assert run_installed(sys.executable, "-c", script).stdout.startswith(str(site_directory))


def test_wheel_searches_and_predicts(run_installed, site_directory, cache):
    executable = site_directory / "bin/tumorboard"
    search_command = [executable, "search", "--space=quick", "--name=wheel", "--set=fusions=[]"]
    search_command += ["--set=members.mobilenet-attention=null", "--set=members.mobilenet-knn=null"]
    search_command += ["--set=members.mobilenet-linear.sizes=64"]
    assert "synthetic" in run_installed(*search_command, "--set=time_budget=null").stdout
    prediction = run_installed(executable, "predict", "wheel", "runs/wheel/example.png", "--json")
    assert json.loads(prediction.stdout)["model"].startswith("wheel@")
