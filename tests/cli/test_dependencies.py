"""pyproject.toml declares every library that the code imports, also those that another library installs."""

import ast
import re
import sys
import tomllib
from importlib import metadata
from itertools import chain

from packaging.requirements import Requirement

from tests.processes import REPOSITORY_ROOT

PROJECT = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())["project"]
BENCHMARK_PATHS = list(REPOSITORY_ROOT.glob("benchmarks/*.py"))  # `peers` runs in environments of its own


def normalize_requirement(requirement):
    return re.sub(r"[-_.]+", "-", re.match(r"[\w.-]+", requirement)[0]).lower()


def iter_imported_packages(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.partition(".")[0]


def get_extras(path):
    """Returns the extras whose libraries the file at `path` may import."""
    if path.relative_to(REPOSITORY_ROOT).parts[0] in ("tests", "benchmarks"):
        return list(PROJECT["optional-dependencies"])
    if path.name == "dicom_output.py":
        return ["dicom"]
    if path.name == "mlflow_tracking.py":
        return ["mlflow"]
    return ["mlflow", "onnx"] if path.parent.name == "export" else []


def test_every_imported_library_is_declared():
    distributions = metadata.packages_distributions()
    local_names = {"tumorboard", "tests", "benchmarks", *(path.stem for path in BENCHMARK_PATHS)}
    local_names |= {path.stem for path in (BENCHMARK_PATHS[0].parent / "peers").glob("*.py")}
    local_names |= sys.stdlib_module_names
    directories = [REPOSITORY_ROOT / name for name in ("platform", "jobs", "serve", "tests")]
    undeclared = {}
    for path in [*BENCHMARK_PATHS, *(path for directory in directories for path in directory.rglob("*.py"))]:
        extras = [PROJECT["optional-dependencies"][extra] for extra in get_extras(path)]
        declared = set(map(normalize_requirement, chain(PROJECT["dependencies"], *extras)))
        for package in set(iter_imported_packages(path)) - local_names:
            if declared.isdisjoint(map(normalize_requirement, distributions.get(package, [package]))):
                undeclared[package] = str(path.relative_to(REPOSITORY_ROOT))
    assert undeclared == {}


def test_constraints_pin_every_dependency_to_an_allowed_version():
    """If this fails, update constraints.txt as docs/development.md describes."""
    lines = (REPOSITORY_ROOT / "constraints.txt").read_text().splitlines()
    # A line has no URL, and no local version such as +cpu, so it matches every build of torch.
    assert [line for line in lines if not re.fullmatch(r"[a-z0-9-]+==[\w.]+", line)] == []
    versions = dict(line.split("==") for line in lines) | {"tumorboard": PROJECT["version"]}
    for text in chain(PROJECT["dependencies"], *PROJECT["optional-dependencies"].values()):
        assert versions[normalize_requirement(text)] in Requirement(text).specifier, text
