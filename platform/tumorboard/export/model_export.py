"""Checks the arguments of `tumorboard export`, and creates its directory atomically."""

import shutil
import uuid
from pathlib import Path

from tumorboard.errors import TumorboardError
from tumorboard.export.extras import check_extras
from tumorboard.export.mlflow_export import write_mlflow_model
from tumorboard.export.onnx_export import write_onnx_model
from tumorboard.registry.model_reference import ModelReference

# Each format's name in messages, its writer and the extras that it needs.
EXPORT_FORMATS = {
    "onnx": ("ONNX", write_onnx_model, ("onnx",)),
    "mlflow": ("MLflow", write_mlflow_model, ("mlflow", "onnx")),
}


def export_model(model: ModelReference, output_directory: Path, export_format: str) -> None:
    """Export `model` to `output_directory`, which must be new or empty, and appears only when complete."""
    if export_format not in EXPORT_FORMATS:
        raise TumorboardError(
            f"{export_format} is not an export format. Use --format {' or '.join(EXPORT_FORMATS)}."
        )
    format_name, write_model, extras = EXPORT_FORMATS[export_format]
    check_extras(f"The {format_name} export", *extras)
    if output_directory.exists() and (not output_directory.is_dir() or any(output_directory.iterdir())):
        raise TumorboardError(
            f"{output_directory} exists and is not an empty directory. Choose another --out."
        )
    temporary_directory = output_directory.with_name(f".{output_directory.name}-{uuid.uuid4().hex}")
    temporary_directory.mkdir(parents=True)
    try:
        write_model(model, temporary_directory)
        temporary_directory.replace(output_directory)
    finally:
        shutil.rmtree(temporary_directory, ignore_errors=True)
