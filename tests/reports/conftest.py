import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pandas as pd
import pytest

from tests.reports.examples import INJECTION_CLASS_NAME


def replace_in_file(path, old, new):
    path.write_text(path.read_text().replace(old, new))


@pytest.fixture(scope="session")
def leaderboard_storage(searched, tmp_path_factory):
    """A storage with three copies of the shared search.

    `second` has the split of `first` and another seed. `other` has a different split, and
    INJECTION_CLASS_NAME instead of glioma.
    """
    storage = tmp_path_factory.mktemp("leaderboard")
    shutil.copytree(searched.storage / "@scored", storage / "@scored")
    for run_name in ("first", "second", "other"):
        shutil.copytree(searched.run_directory, storage / run_name)
    for path in storage.glob("*/members/*.json"):
        metadata = json.loads(path.read_text())
        # Ten seconds remain visible after rounding, however fast the machine is.
        metadata["embedding_seconds"] = dict.fromkeys(metadata["embedding_seconds"], 10)
        path.write_text(json.dumps(metadata))

    replace_in_file(storage / "second/run.json", '"seed": 0', '"seed": 7')
    (storage / "second/losses.safetensors").unlink()  # its losses must be recomputed from its predictions

    replace_in_file(storage / "other/leaderboard.json", '"split":"', '"split":"x')
    for filename in ("leaderboard.json", "run.json"):
        replace_in_file(storage / "other" / filename, "glioma", INJECTION_CLASS_NAME)
    split_path = storage / "other/split.parquet"
    pd.read_parquet(split_path).replace({"glioma": INJECTION_CLASS_NAME}).to_parquet(split_path)
    return storage


class StubLanguageModelServer(ThreadingHTTPServer):
    """Answers chat completions with `reply` and `status`. If `reply` is None, it never answers."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), StubCompletionHandler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.reply = ""
        self.status = 200
        self.rejected_parameters = set()  # a request with one of these gets the status 400
        self.requests = []  # each request's headers and body, as one string
        self.stopped = threading.Event()


class StubCompletionHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"])).decode()
        self.server.requests.append(f"{self.headers}{body}")
        if self.server.reply is None:
            self.server.stopped.wait()
            return
        is_rejected = self.server.rejected_parameters.intersection(json.loads(body))
        self.send_response(400 if is_rejected else self.server.status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [{"message": {"content": self.server.reply}}]}).encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def stub_server():
    with StubLanguageModelServer() as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        yield server
        server.stopped.set()
        server.shutdown()
