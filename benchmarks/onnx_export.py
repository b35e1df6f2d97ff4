"""Measures how far an exported model's probabilities are from those of `tumorboard predict`.

Usage: python benchmarks/onnx_export.py PYTHON IMAGE_DIRECTORY MODEL... [--format mlflow]

PYTHON is the interpreter of an environment with only an export's requirements.txt. MODEL is as in
`tumorboard export`. The models are compared on IMAGE_COUNT of the JPEG files below IMAGE_DIRECTORY.
"""

import argparse
import json
import random
import subprocess
import tempfile
from pathlib import Path

import tumorboard
from tumorboard.registry.model_reference import resolve_model_reference
from tumorboard.runs.loaded_model import Model
from tumorboard.storage.path import open_storage

IMAGE_COUNT = 200
# Prints the pyfunc model's predictions as predict.py does.
PYFUNC_SCRIPT = """
import json, sys
import mlflow, pandas

table = mlflow.pyfunc.load_model(sys.argv[1]).predict(pandas.DataFrame({"path": sys.argv[2:]}))
for row in table.to_dict("records"):
    probabilities = {key.partition(".")[2]: value for key, value in row.items() if "." in key}
    print(json.dumps({"label": row["label"], "probabilities": probabilities}))
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", type=Path)
    parser.add_argument("image_directory", type=Path)
    parser.add_argument("model_names", nargs="+")
    parser.add_argument("--format", choices=["onnx", "mlflow"], default="onnx")
    options = parser.parse_args()
    paths = random.Random(0).sample(sorted(map(str, options.image_directory.rglob("*.jpg"))), IMAGE_COUNT)
    for name in options.model_names:
        with tempfile.TemporaryDirectory() as directory:
            tumorboard.export_model(name, directory, format=options.format)
            script = (
                [f"{directory}/predict.py"] if options.format == "onnx" else ["-c", PYFUNC_SCRIPT, directory]
            )
            output = subprocess.check_output([options.python, "-E", *script, *paths])
        lines = [json.loads(line) for line in output.splitlines()]
        with resolve_model_reference(open_storage(), name).open_directory() as location:
            pairs = list(zip(lines, Model.load(location).predict(paths), strict=True))
        difference = max(
            abs(probability - prediction.probabilities[label])
            for line, prediction in pairs
            for label, probability in line["probabilities"].items()
        )
        label_count = sum(line["label"] != prediction.label for line, prediction in pairs)
        print(f"{name}: largest difference {difference:.6f}, {label_count} other labels", flush=True)


if __name__ == "__main__":
    main()
