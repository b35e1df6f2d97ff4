"""The `export` command."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import tumorboard
from tumorboard.cli.options import StorageOption

USAGE_HINTS = {"onnx": "run: python predict.py IMAGE...", "mlflow": "load it with mlflow.pyfunc.load_model."}


def export_model(
    model_name: Annotated[
        str,
        Argument(metavar="MODEL", help="A run, a leaderboard row as RUN/ROW, an alias or a model directory."),
    ],
    output_directory: Annotated[Path, Option("--out", metavar="DIR", help="A new or empty directory.")],
    export_format: Annotated[
        str, Option("--format", metavar="onnx|mlflow", help="The format to write.")
    ] = "onnx",
    storage_location: StorageOption = None,
) -> None:
    """Export a model that runs without torch or tumorboard."""
    print(f"Exporting {model_name}...", file=sys.stderr)
    tumorboard.export_model(model_name, output_directory, format=export_format, storage=storage_location)
    print(f"Wrote {output_directory}. Install its requirements.txt, and {USAGE_HINTS[export_format]}")
