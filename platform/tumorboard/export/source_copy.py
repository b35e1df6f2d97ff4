"""Copies the code that runs an export, with the modules that it imports, under another package name."""

import ast
import re
import sys
from collections.abc import Iterator, Mapping
from importlib import metadata
from pathlib import Path

from tumorboard.storage.cache import compute_digest

PACKAGE_DIRECTORY = Path(__file__).parents[1]
SCRIPT_PATH = Path(__file__).with_name("standalone_predict.py")
COPY_PACKAGE = "scan_reader"  # differs from `tumorboard`, so that the copy never shadows an installation
# The copied code imports these only to read a label table or a run's files.
UNUSED_LIBRARIES = {"filelock", "openpyxl", "pandas", "pyarrow"}


def copy_script(directory: Path) -> None:
    """Write predict.py, COPY_PACKAGE and requirements.txt, which pins the installed versions."""
    sources, requirements = _collect_sources(SCRIPT_PATH)
    (directory / "predict.py").write_text(_rename_package(sources.pop(SCRIPT_PATH), COPY_PACKAGE), "utf-8")
    _write_package(sources, directory / COPY_PACKAGE)
    (directory / "requirements.txt").write_text("".join(f"{line}\n" for line in requirements))


def copy_module(path: Path, directory: Path) -> tuple[str, list[str]]:
    """Copy the module at `path` and its imports into a package in `directory`.

    Returns:
        The package's name and its pinned requirements. The name depends on the source code, so that one
        process can load the exports of different versions.
    """
    sources, requirements = _collect_sources(path)
    package = f"{COPY_PACKAGE}_{compute_digest(sorted(sources.values()))[:12]}"
    _write_package(sources, directory / package)
    return package, requirements


def _collect_sources(root_path: Path) -> tuple[dict[Path, str], list[str]]:
    """Return the source of `root_path` and of the modules that it imports, and their pinned requirements."""
    sources: dict[Path, str] = {}
    pending, libraries = [root_path], set()
    while pending:
        if (path := pending.pop()) in sources:
            continue
        sources[path] = path.read_text("utf-8")
        for name in _iter_imported_names(ast.parse(sources[path])):
            top_level, *parts = name.split(".")
            if top_level == "tumorboard":
                pending += _iter_module_paths(parts)
            else:
                libraries.add(top_level)
    distributions = metadata.packages_distributions()
    names = {distributions[library][0] for library in libraries - sys.stdlib_module_names - UNUSED_LIBRARIES}
    return sources, sorted(f"{name}=={metadata.version(name)}".lower() for name in names)


def _write_package(sources: Mapping[Path, str], package_directory: Path) -> None:
    for path, source in sources.items():
        target = package_directory / path.relative_to(PACKAGE_DIRECTORY)
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_text(_rename_package(source, package_directory.name), "utf-8")
    (package_directory / "__init__.py").write_text('"""Reads and preprocesses scans as in training."""\n')


def _rename_package(source: str, package: str) -> str:
    return re.sub(r"\btumorboard(?=\.\w| import )", package, source)


def _iter_imported_names(node: ast.AST) -> Iterator[str]:
    """Yield the dotted name of everything that is imported at run time, also inside functions."""
    match node:
        case ast.Import(names):
            yield from (alias.name for alias in names)
        case ast.ImportFrom(module, names):
            yield from (f"{module}.{alias.name}" for alias in names)
        case ast.If(ast.Name("TYPE_CHECKING")):
            pass
        case _:
            for child in ast.iter_child_nodes(node):
                yield from _iter_imported_names(child)


def _iter_module_paths(parts: list[str]) -> Iterator[Path]:
    """Yield the file of each subpackage and module along a dotted name's `parts` below `tumorboard`."""
    for length in range(1, len(parts) + 1):
        stem = PACKAGE_DIRECTORY.joinpath(*parts[:length])
        yield from filter(Path.is_file, (stem / "__init__.py", stem.with_suffix(".py")))
