"""Runs the Ray Serve application in the foreground, for `tumorboard serve`."""

import socket
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from ray import serve

from tumorboard.cluster.session import open_ray_session
from tumorboard.errors import TumorboardError
from tumorboard.runs.run import ModelLocation
from tumorboard.serving.deployment import build_application, mark_server_storage, open_server_storage
from tumorboard.serving.server_config import ServerSettings
from tumorboard.storage.markers import remove_marker

APPLICATION_NAME = "tumorboard"


def serve_forever(
    location: ModelLocation,
    storage_location: str | None,
    settings: ServerSettings,
    host: str,
    port: int,
    on_ready: Callable[[Path], None],
) -> None:
    """Serve the model at `location` until the process is interrupted.

    `on_ready` is called with the path of Ray's log file once the server accepts requests.
    """
    storage = open_server_storage(storage_location, settings)
    _check_port_available(host, port)
    with (
        tempfile.NamedTemporaryFile(
            "w", buffering=1, prefix="tumorboard-serve-", suffix=".log", delete=False
        ) as log_file,
        open_ray_session(log_file.file),
    ):
        serve.start(http_options={"host": host, "port": port}, proxy_location="HeadOnly")
        storage = mark_server_storage(storage, location, settings)
        try:
            serve.run(build_application(location, storage, settings), name=APPLICATION_NAME)
            on_ready(Path(log_file.name))
            while True:
                time.sleep(3600)
        except RuntimeError as error:
            # Serve's message ends with the replica's traceback, whose last line has the cause.
            last_line = str(error).strip().rpartition("\n")[2]
            cause = last_line.rpartition("TumorboardError: ")[2]
            raise TumorboardError(f"The model could not be served: {cause}\nSee {log_file.name}.") from error
        finally:
            # A cluster that outlives this process must not keep the replicas.
            serve.delete(APPLICATION_NAME, _blocking=False)
            remove_marker(storage)


def _check_port_available(host: str, port: int) -> None:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        socket.create_server((host, port), family=family).close()
    except OSError as error:
        raise TumorboardError(
            f"Cannot listen on {host}:{port}: {error}. Choose another --host or --port."
        ) from None
