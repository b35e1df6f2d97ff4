"""Writes the directory of `tumorboard export --format mlflow`: a pyfunc model that runs the ONNX graph."""

import tempfile
import warnings
from importlib import metadata
from pathlib import Path

from tumorboard.export.extras import import_mlflow
from tumorboard.export.onnx_export import write_model_files
from tumorboard.export.source_copy import PACKAGE_DIRECTORY, copy_module
from tumorboard.registry.model_reference import ModelReference


def write_mlflow_model(model: ModelReference, directory: Path) -> None:
    """Write `model` to the empty `directory`."""
    mlflow = import_mlflow()
    from mlflow.models import ModelSignature
    from mlflow.types import ColSpec, Schema

    from tumorboard.export import pyfunc_model

    with tempfile.TemporaryDirectory() as temporary_directory:
        data_directory, code_directory = Path(temporary_directory, "model"), Path(temporary_directory, "code")
        data_directory.mkdir()
        info = write_model_files(model, data_directory)
        package, requirements = copy_module(PACKAGE_DIRECTORY / "export/pyfunc_model.py", code_directory)
        inputs = [ColSpec(kind, name, required=False) for name, kind in pyfunc_model.INPUT_TYPES.items()]
        outputs = [
            ColSpec(kind, name, required=name not in pyfunc_model.NULLABLE_OUTPUTS)
            for name, kind in pyfunc_model.get_output_types(info.classes).items()
        ]
        requirements += [f"mlflow-skinny=={mlflow.__version__}", f"pandas=={metadata.version('pandas')}"]
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*input example")  # it would have to be a scan
            mlflow.pyfunc.save_model(
                str(directory),
                loader_module=f"{package}.export.pyfunc_model",
                data_path=str(data_directory),
                code_paths=[str(code_directory / package)],
                signature=ModelSignature(Schema([*inputs]), Schema([*outputs])),
                pip_requirements=requirements,
                metadata={"model": info.name, "classes": list(info.classes)},
            )
