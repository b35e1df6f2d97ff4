"""The files in deploy/ agree with the code and with each other. Nothing here starts Slurm or Kubernetes."""

import re
import shlex
from pkgutil import resolve_name

import pytest
import yaml
from ray.serve.schema import ServeDeploySchema
from typer.main import get_command

from tests.processes import REPOSITORY_ROOT, run_command
from tumorboard.cli.main import app
from tumorboard.serving.server_config import ServerSettings

DEPLOY_DIRECTORY = REPOSITORY_ROOT / "deploy"
DOCKERFILE = (DEPLOY_DIRECTORY / "Dockerfile").read_text()
JOB, SERVICE = (
    yaml.safe_load((DEPLOY_DIRECTORY / f"ray-{kind}.yaml").read_text())["spec"] for kind in ("job", "service")
)


def test_image_and_aws_nodes_have_one_python_patch_version():
    version = re.search(r"FROM python:(\d+\.\d+\.\d+)-", DOCKERFILE)[1]
    assert version.startswith((REPOSITORY_ROOT / ".python-version").read_text().strip() + ".")
    assert f"--python {version} " in (REPOSITORY_ROOT / "cluster.yaml").read_text()


def test_dockerignore_admits_exactly_what_the_image_copies():
    sources = {name for line in re.findall(r"^COPY (.+)", DOCKERFILE, re.M) for name in line.split()[:-1]}
    assert sources == set(re.findall(r"^!(.+)", (REPOSITORY_ROOT / ".dockerignore").read_text(), re.M))
    assert all((REPOSITORY_ROOT / name).exists() for name in sources)


@pytest.mark.parametrize("cluster", [JOB["rayClusterSpec"], SERVICE["rayClusterConfig"]])
def test_manifest_names_the_pinned_ray_version_and_requires_a_token(cluster):
    assert f"ray=={cluster['rayVersion']}" in (REPOSITORY_ROOT / "constraints.txt").read_text().split()
    assert cluster["authOptions"] == {"mode": "token"}


def test_job_entrypoint_is_a_valid_search_command():
    _, command_name, *arguments = shlex.split(JOB["entrypoint"])
    context = get_command(app).commands[command_name].make_context(command_name, arguments)
    assert context.params["name"]  # a retry resumes only a named run


def test_service_has_a_valid_serve_config():
    (application,) = ServeDeploySchema.model_validate(yaml.safe_load(SERVICE["serveConfigV2"])).applications
    assert callable(resolve_name(application.import_path))
    settings = {key: value for key, value in application.args.items() if key not in ("model", "storage")}
    worker_count = SERVICE["rayClusterConfig"]["workerGroupSpecs"][0]["replicas"]
    assert ServerSettings.from_mapping(settings).max_replicas == worker_count


def test_slurm_script_has_valid_syntax():
    run_command("bash", "-n", DEPLOY_DIRECTORY / "search.sbatch")
