"""Checks that the libraries of an optional extra are installed, and imports MLflow."""

import os
from importlib.util import find_spec
from typing import Any

from tumorboard.errors import TumorboardError

LIBRARIES_BY_EXTRA = {"mlflow": ("mlflow",), "onnx": ("onnx", "onnxruntime", "onnxscript")}


def check_extras(feature: str, *extras: str) -> None:
    """Raise TumorboardError with the install command if `feature` lacks a library of `extras`."""
    if missing := [name for extra in extras for name in LIBRARIES_BY_EXTRA[extra] if find_spec(name) is None]:
        raise TumorboardError(
            f"{feature} needs {', '.join(missing)}. "
            f"Install the extra: pip install 'tumorboard[{','.join(extras)}]'"
        )


def import_mlflow() -> Any:
    """Return the `mlflow` module. Its usage telemetry is off unless the user has chosen otherwise."""
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    import mlflow

    return mlflow
