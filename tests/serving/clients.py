"""HTTP clients for the serving tests, and an in-process API that needs no Ray."""

from types import SimpleNamespace

import httpx

from tests.processes import is_port_open, wait_until
from tumorboard.serving.messages import ErrorResponse, ModelStatus
from tumorboard.serving.routes import create_api
from tumorboard.serving.server_config import KeyHashes, ServerSettings

API_KEY = "the-key-of-the-apps"
REVIEW_KEY = "the-key-of-the-reviewers"
NO_KEYS = KeyHashes(api=None, review=None)


def connect_client(port, log_path, key=API_KEY):
    """Returns a client that sends `key`, once the server at `port` is ready."""
    headers = {"Authorization": f"Bearer {key}"}
    client = httpx.Client(base_url=f"http://127.0.0.1:{port}", headers=headers, timeout=120, trust_env=False)
    wait_until(lambda: is_port_open(port) and client.get("/ready").is_success, log_path)
    return client


async def reject_overlay(request):
    return ErrorResponse("This server has no model.")


def create_stub_api(prediction_log=None, key_hashes=NO_KEYS, settings=None, predict=None, **functions):
    """Returns the FastAPI app with a backend that has a status and the given functions, but no model."""
    status = ModelStatus("stub", model_info={}, card={}, reload_error=None)
    backend = SimpleNamespace(status=status, predict=predict, create_overlay=reject_overlay, **functions)
    return create_api(backend, prediction_log, key_hashes, settings or ServerSettings())
