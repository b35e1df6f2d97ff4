"""Pins the OpenAPI schema that clients depend on. Its descriptions are free to change.

After a deliberate change, update the snapshot with `python -m tests.serving.test_routes`.
"""

import json
from pathlib import Path

from tests.serving.clients import create_stub_api
from tumorboard.serving.prediction_log import PredictionLog
from tumorboard.storage.path import StoragePath

SNAPSHOT_PATH = Path(__file__).with_name("openapi.json")


def remove_descriptions(node):
    """Returns `node` without its prose. A field named `description` has a dict as its value, and stays."""
    if isinstance(node, list):
        return [remove_descriptions(item) for item in node]
    if isinstance(node, dict):
        return {
            key: remove_descriptions(value)
            for key, value in node.items()
            if not (key == "description" and isinstance(value, str))
        }
    return node


def generate_schema():
    prediction_log = PredictionLog(StoragePath.from_location("unused"))  # Enables the /review routes.
    return remove_descriptions(create_stub_api(prediction_log).openapi())


def test_openapi_schema_matches_the_snapshot():
    assert generate_schema() == json.loads(SNAPSHOT_PATH.read_text())


if __name__ == "__main__":
    SNAPSHOT_PATH.write_text(json.dumps(generate_schema(), indent=1) + "\n")
